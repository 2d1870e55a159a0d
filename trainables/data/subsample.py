"""The subsample that `max_images_per_class` selects.

Rule: each class keeps its first images in digest order. That order does not depend on seeds, paths or file names, and
a larger limit gives a superset. The select part is also the first images of each class, so the select part of a
subsample is within the select part of the complete domain.
"""

from collections import Counter
from dataclasses import replace

from trainables.data.domain import Domain


def subsample_domain(domain: Domain, max_images_per_class: int, class_count: int) -> Domain:
    """Return a domain of only the selected images, or `domain` itself if it is within the limit.

    An unlabeled domain keeps as many images as `class_count` classes would.
    """
    max_count = max_images_per_class * (1 if domain.classes else class_count)
    counts: Counter[str] = Counter()
    rows = []
    for row, label in enumerate(domain.labels.tolist()):
        counts[label] += 1
        if counts[label] <= max_count:
            rows.append(row)
    if len(rows) == len(domain.labels):
        return domain
    return replace(domain.select_rows(rows), parts=())  # caching the parts would decode all their images
