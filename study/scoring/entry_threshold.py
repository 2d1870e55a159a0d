"""The threshold rules at which a manifest entry is displayed, if they differ from the rule that it was ranked by."""

from dataclasses import replace

from study.storage.manifest import ManifestEntry, ScoringConfig


def apply_consensus_threshold(entry: ManifestEntry) -> ManifestEntry:
    """Replace the rule `consensus` with its number, or with the method's threshold while the entry has none."""
    if entry.scoring.threshold != "consensus":
        return entry
    if entry.consensus_threshold is None:
        return _remove_threshold(entry)
    return replace(entry, scoring=replace(entry.scoring, threshold=entry.consensus_threshold))


def apply_method_threshold(entry: ManifestEntry) -> ManifestEntry:
    """Replace a fitted threshold with the method's. A trial retains the scores by which it was ranked."""
    is_replaced = entry.phase != "search" and entry.values.get("reject_threshold") == "fitted"
    return _remove_threshold(entry) if is_replaced else entry


def _remove_threshold(entry: ManifestEntry) -> ManifestEntry:
    scoring = ScoringConfig(entry.scoring.ground_truth_digest)
    return replace(entry, scoring=scoring, values=entry.values | {"reject_threshold": "method"})
