"""`StudySnapshot`, which loads a study directory into the data frames that `analysis` takes."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.metadata import ReportOptions, find_proposer
from analysis.metrics import BOOKKEEPING_COLUMNS, ID_COLUMNS, SCORE_COLUMNS, add_score_columns
from analysis.ranking import PHASE_ORDER
from analysis.results import RunDetail, StudyResults
from study.config.published_table import read_published_scores
from study.config.recipes import list_published_paths
from study.config.report_options import check_metric, read_stored_style, resolve_report_options
from study.config.schema import ReportConfig
from study.config.yaml_io import read_yaml
from study.reporting.curve_table import build_curve_frame
from study.reporting.garbage_collection import pause_garbage_collection
from study.scoring.curve_scorer import CurveScorer
from study.scoring.entry_threshold import apply_consensus_threshold, apply_method_threshold
from study.scoring.ranking import Ranker, get_identity
from study.scoring.scorer import StoreScorer
from study.storage.manifest import ManifestEntry
from study.storage.path_settings import expand_home, is_absolute_path
from study.storage.relocation import relocate_settings
from study.storage.store import StoreReader
from trainables.errors import prefix_errors
from trainables.storage.run_directory import RunResult


class StudySnapshot:
    """A study directory's manifest and run results, as they were when this object was created."""

    @pause_garbage_collection()
    def __init__(self, store: StoreReader) -> None:
        self.store, self.manifest = store, store.read_manifest()
        self.metadata = self.manifest.metadata
        # Sorted, so that the order is independent of which runs finished first. An index is a `configuration`.
        self.entries: list[ManifestEntry] = sorted(
            map(apply_consensus_threshold, self.manifest.entries),
            key=lambda entry: (entry.cell, PHASE_ORDER.index(entry.phase), entry.trial or 0),
        )
        self.run_results: dict[str, RunResult] = {}
        self._scorer = StoreScorer(store)
        self._curve_scorer = CurveScorer(self._scorer)
        ranker = Ranker(self.metadata, self._scorer.read_scored_run)
        # The candidates are read before the runs. Otherwise a run that ends in between is a candidate with no scores.
        candidates = ranker.list_candidates(self.entries, self.manifest.searches)
        self._report_config, options = self._load_report_block()
        self.results = StudyResults(
            metadata=self.metadata,
            options=options,
            planned_runs=self._build_planned_runs(self.entries),
            searches=self.manifest.searches,
            raw_settings=[entry.raw_settings for entry in self.entries],
            identities=[get_identity(entry) for entry in self.entries],
            candidates=candidates,
            load_run_detail=self.load_run_detail,
            load_curves=partial(build_curve_frame, self._curve_scorer, self.entries),
        )

    def get_results(self, metric: str | None) -> StudyResults:
        """Return the results to display, with `report.reject_threshold` applied, and `metric` as their score.

        If `metric` is None, the score is the study's metric. Neither changes which configurations are selected.
        """
        results = self.results
        if self._report_config.reject_threshold == "method":
            entries = [apply_method_threshold(entry) for entry in self.entries]
            results = replace(
                results,
                planned_runs=self._build_planned_runs(entries),
                load_run_detail=partial(self._load_run_detail, entries),
                load_curves=partial(build_curve_frame, self._curve_scorer, entries),
            )
        if metric is None:
            return results
        check_metric(metric, self.metadata, "--metric")
        return results.override_metric(metric)

    def load_run_detail(self, configuration: int, seed: int) -> RunDetail:
        """Load the outputs of a complete run."""
        return self._load_run_detail(self.entries, configuration, seed)

    def get_threshold(self, entry: ManifestEntry, seed: int) -> float:
        """Return the rejection threshold at which a complete run is scored."""
        scored_run = self._scorer.read_scored_run(entry.runs[seed], entry.scoring)
        assert scored_run is not None
        assert scored_run.threshold is not None
        return scored_run.threshold

    def _load_run_detail(self, entries: list[ManifestEntry], configuration: int, seed: int) -> RunDetail:
        entry = entries[configuration]
        outputs = self.store.get_run_directory(entry.runs[seed]).read_outputs()
        digest = entry.scoring.ground_truth_digest
        return RunDetail(
            classes=self.metadata.get_cell_task(entry.cell).classes,
            logits=outputs.logits,
            unknown_scores=outputs.unknown_scores,
            threshold=self.get_threshold(entry, seed),
            losses=outputs.losses,
            ground_truth=self.store.read_ground_truth(digest) if digest else None,
        )

    def _load_report_block(self) -> tuple[ReportConfig, ReportOptions]:
        """Read the `report` block of the current study.yaml, so that an edit of it takes effect with no new run."""
        directory = self.store.directory
        with prefix_errors(path := directory / "study.yaml"):
            block = ReportConfig.from_mapping(relocate_settings(directory, read_yaml(path)).get("report") or {})
            source = block.published
            if source and source not in list_published_paths() and not is_absolute_path(source):
                source = str(directory / expand_home(source))
            if source and source == self.manifest.published_from and not Path(source).exists():
                published_scores = self.manifest.published  # the copy that was stored when the study was run
            else:
                published_scores = read_published_scores(source)
            is_fitted = any(entry.scoring.threshold == "fitted" for entry in self.entries)
            style = read_stored_style(block.style, directory, self.manifest)
            return block, resolve_report_options(
                block, self.metadata, published_scores, is_fitted=is_fitted, style=style
            )

    def _build_planned_runs(self, entries: list[ManifestEntry]) -> pd.DataFrame:
        """Return a row per entry and seed, whether or not its run has a result."""
        metadata = self.metadata
        preset_axes = [axis.name for axis in metadata.axes if axis.settings != [axis.name]]
        rows = []
        for configuration, entry in enumerate(entries):
            labels = metadata.cells[entry.cell].labels
            entry_columns = labels | {name: value for name, value in entry.values.items() if value is not None}
            entry_columns |= {name: labels[name] for name in preset_axes}  # such an axis can have a setting's name
            entry_columns |= {
                "cell": entry.cell,
                "configuration": configuration,
                "phase": entry.phase,
                "metric": entry.metric,
                "trial": entry.trial,
                "proposer": find_proposer(metadata, self.manifest.searches, entry.cell, entry.trial),
                "first_rung_score": entry.first_rung_score,
                "varied": entry.varied,
            }
            rows += [entry_columns | self._load_run_columns(entry, seed) for seed in entry.seeds]
        axis_names = [axis.name for axis in metadata.axes]
        columns = dict.fromkeys([*ID_COLUMNS, *axis_names, *metadata.settings, *BOOKKEEPING_COLUMNS, *SCORE_COLUMNS])
        dtypes = dict.fromkeys([*SCORE_COLUMNS, "train_seconds", "first_rung_score", "run_threshold"], "float64")
        dtypes |= dict.fromkeys(["trial", "steps_done"], "Int64")
        return pd.DataFrame(rows, columns=list(columns)).astype(dtypes)

    def _load_run_columns(self, entry: ManifestEntry, seed: int) -> dict[str, Any]:
        """Return the columns that differ between an entry's seeds, and add the run's result to `run_results`."""
        run_hash = entry.runs.get(seed)
        columns: dict[str, Any] = {"run": run_hash, "seed": seed, "status": "skipped" if entry.stopped else "pending"}
        # `rung_step` selects the result at which a trial was pruned, even if another search has finished that run.
        if not run_hash or not (scored_run := self._scorer.read_scored_run(run_hash, entry.scoring, entry.rung_step)):
            return columns
        result = self.run_results[run_hash] = scored_run.result
        # A run that stopped at a rung remains pending if its trial continues.
        if result.status != "stopped" or entry.stopped:
            columns["status"] = result.status
        columns["steps_done"] = result.steps_done
        columns["train_seconds"] = result.train_seconds
        columns["run_threshold"] = scored_run.threshold
        columns["run_precision"] = result.environment.get("precision")
        return columns | add_score_columns(scored_run.scores, entry.metric, entry.label_free.get(seed, math.nan))
