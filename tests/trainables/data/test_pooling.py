"""Pooling more than two sources."""

from trainables.data.domain import build_domain
from trainables.data.pooling import pool_domains


def test_class_is_matched_across_all_earlier_parts():
    labels_by_part = {"a": ["cat", "dog"], "b": ["Dog", "owl"], "c": ["OWL", "Cat"], "d": ["Owl", "rat"]}
    parts = []
    for name, labels in labels_by_part.items():
        digests = [f"{label.lower()}/{name}" for label in labels]
        parts.append(build_domain(name, digests, digests, labels))
    pool, warnings = pool_domains("pool", parts, "auto")
    assert (len(pool.classes), warnings) == (4, [])
    assert pool.images == pool.digests == sorted(digest for part in parts for digest in part.digests)
    assert [label.lower() for label in pool.labels] == [digest.split("/")[0] for digest in pool.digests]
