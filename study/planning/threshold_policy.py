"""Resolves `reject_threshold`: its default in a study, and the cases in which no labels can fit it."""

from dataclasses import dataclass
from typing import Literal

from study.config.schema import StudySettings
from study.planning.tasks import StudyTask
from study.storage.manifest import ThresholdRule
from study.storage.store import StoreReader
from trainables.errors import InputError


@dataclass(frozen=True)
class ThresholdPolicy:
    """The properties of a study that determine the threshold rule of its configurations."""

    default: Literal["fitted", "method"] | None = "method"  # None is `method`, as release 0.1.0 recorded it
    is_label_free_search: bool = False

    def resolve_rule(self, settings: StudySettings, task: StudyTask) -> ThresholdRule | Literal["method"] | None:
        """Return the value of `reject_threshold` that applies. Raise `InputError` if it cannot be fitted."""
        rule = self.default if settings.reject_threshold is None else settings.reject_threshold
        if rule != "fitted":
            return rule
        if self.is_label_free_search and task.label_free_metric == "consensus":
            return "consensus"
        if self.is_label_free_search:  # a closed set, where `cluster_agreement` by default also ranks the rejections
            return "method" if settings.reject_threshold is None else "none"
        if task.ground_truth is None:
            if settings.unlabeled_threshold is not None:
                return settings.unlabeled_threshold
            if task.label_free_metric == "cluster_agreement":
                return "none"
            raise InputError(
                f"reject_threshold is fitted, but {task.name} has no target labels; "
                "set `target_labels`, or set reject_threshold to method or to a number"
            )
        if not task.has_test_part:
            raise InputError(
                f"reject_threshold is fitted, but {task.name} has no test part on which to report the scores; "
                "lower select_fraction, label more images, or set reject_threshold to method"
            )
        return rule


def has_released_search(store: StoreReader) -> bool:
    """Return whether the store has a search that release 0.1.0 scored at the methods' thresholds.

    Such a directory retains that default. Only its entries have no `reject_threshold` in their resolved values.
    """
    try:
        manifest = store.read_manifest()
    except InputError:
        return False
    has_unresolved_rule = any(entry.values.get("reject_threshold") is None for entry in manifest.entries)
    return manifest.metadata.has_search and has_unresolved_rule
