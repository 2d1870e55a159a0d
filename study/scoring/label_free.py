"""Label-free scores for a pool of configurations on one task, from their stored outputs."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from analysis.label_free import (
    MAX_IMAGES,
    FeatureNeighborhoods,
    RunPredictions,
    compute_cluster_agreement,
    compute_consensus,
    compute_neighborhoods,
    compute_pseudo_labels,
)
from analysis.metrics import UNKNOWN
from study.planning.configuration import Configuration
from study.scoring.scorer import StoreScorer
from study.scoring.threshold import fit_threshold
from study.storage.manifest import ManifestEntry, ScoringConfig
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from trainables.preparation.feature_cache import load_untrained_features
from trainables.storage.digests import compute_digest
from trainables.storage.run_directory import RunOutputs

_RunKey = tuple[str, ScoringConfig]


@dataclass(frozen=True, eq=False)
class LabelFreePool:
    """Entries of one task that are scored together."""

    configuration: Configuration  # any of the task; its backbone gives the untrained features
    entries: list[ManifestEntry]


def compute_label_free_scores(
    scorer: StoreScorer, pool: LabelFreePool, neighborhoods: FeatureNeighborhoods
) -> list[dict[int, float]]:
    """Return, for each entry of `pool`, the label-free score of each complete run by seed.

    This also sets the `consensus_threshold` of the entries that are scored with one.
    """
    image_count = len(neighborhoods.clusters)
    thresholds: dict[_RunKey, float] = {}
    for entry in pool.entries:
        for run in entry.runs.values():
            scored_run = scorer.read_scored_run(run, entry.scoring)
            if scored_run and scored_run.result.status == "complete" and scored_run.threshold is not None:
                thresholds[run, entry.scoring] = scored_run.threshold

    def read_outputs(run: str) -> RunOutputs:
        stored = scorer.store.find_result(run)
        assert stored
        outputs = stored.directory.read_outputs()
        return RunOutputs(outputs.logits[:image_count], outputs.unknown_scores[:image_count], {})

    def read_vote(key: _RunKey) -> tuple[NDArray[np.float32], RunPredictions]:
        outputs = read_outputs(key[0])
        return outputs.logits, build_predictions(outputs, thresholds[key])

    # If there are trials, only they vote on the pseudo-labels, so every phase is on the scale that selected the best.
    trial_entries = [entry for entry in pool.entries if entry.phase == "search"]
    voters = trial_entries if len(trial_entries) > 1 else pool.entries
    voter_keys = {(run, entry.scoring) for entry in voters for run in entry.runs.values()} & thresholds.keys()
    pseudo_labels = None
    if pool.configuration.task.label_free_metric == "consensus":
        # A single configuration would be compared with its own predictions.
        if len({(*entry.runs.values(), entry.scoring) for entry in voters}) < 2 or not voter_keys:
            return [{} for _ in pool.entries]
        pseudo_labels = compute_pseudo_labels(
            (read_vote(key) for key in thresholds if key in voter_keys), neighborhoods
        )

    def score_entry(entry: ManifestEntry) -> dict[int, float]:
        runs = {seed: read_outputs(run) for seed, run in entry.runs.items() if (run, entry.scoring) in thresholds}
        if pseudo_labels is not None and entry.scoring.threshold == "consensus":
            entry.consensus_threshold = fit_consensus_threshold(list(runs.values()), pseudo_labels)
        scores = {}
        for seed, outputs in runs.items():
            threshold = entry.consensus_threshold
            if threshold is None:
                threshold = thresholds[entry.runs[seed], entry.scoring]
            predictions = build_predictions(outputs, threshold)
            if pseudo_labels is None:
                scores[seed] = compute_cluster_agreement(predictions, neighborhoods)
            else:
                scores[seed] = compute_consensus(predictions, pseudo_labels)
        return scores

    return [score_entry(entry) for entry in pool.entries]


def fit_consensus_threshold(runs: Sequence[RunOutputs], pseudo_labels: NDArray[np.int64]) -> float | None:
    """Return the mean of the runs' fitted thresholds, or None if `pseudo_labels` are all known or all unknown.

    The seeds of a configuration share it, so that an exported study file, which has no pool, reproduces their scores.
    """
    is_unknown = pseudo_labels == UNKNOWN
    if not runs or is_unknown.all() or not is_unknown.any():
        return None
    return statistics.fmean(fit_threshold(run.logits, run.unknown_scores, pseudo_labels, "h_score") for run in runs)


def build_predictions(outputs: RunOutputs, threshold: float) -> RunPredictions:
    return RunPredictions(outputs.logits.argmax(1), outputs.unknown_scores > threshold)


def load_neighborhoods(store: StoreReader, configuration: Configuration) -> FeatureNeighborhoods | None:
    """Return the stored neighborhoods of the configuration's target, or None if they are missing or damaged."""
    arrays = store.read_arrays(_get_neighborhoods_name(configuration))
    return FeatureNeighborhoods(arrays["neighbours"], arrays["clusters"]) if arrays else None


def ensure_neighborhoods(writer: StoreWriter, configuration: Configuration) -> FeatureNeighborhoods:
    """Return the neighborhoods of the configuration's target. Compute and store them if they are not stored."""
    if neighborhoods := load_neighborhoods(writer.reader, configuration):
        return neighborhoods
    spec = configuration.build_run_spec(0)
    features = load_untrained_features(configuration.task.task.target, spec.settings, spec.initial_weights, MAX_IMAGES)
    neighborhoods = compute_neighborhoods(features, spec.data.class_count)
    arrays = {"neighbours": neighborhoods.neighbors, "clusters": neighborhoods.clusters}
    writer.save_arrays(_get_neighborhoods_name(configuration), arrays)
    return neighborhoods


def _get_neighborhoods_name(configuration: Configuration) -> str:
    spec = configuration.build_run_spec(0)
    settings, weights = spec.settings, spec.initial_weights
    network = [settings.backbone, weights and weights.name, settings.image_size, settings.crop]
    return f"geometry/{compute_digest([spec.data.target.digest, spec.data.class_count, network])}"
