"""The runs that have had a job, and their summaries in a study's status."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from analysis.metadata import StudyMetadata
from study.scheduling.trial import Trial
from study.storage.manifest import ManifestEntry
from trainables.storage.run_directory import RunResult


class ScheduledRun(NamedTuple):
    """One seed of an entry. Several entries can have the same run."""

    entry: ManifestEntry
    seed: int
    run: str  # its hash


def list_scheduled_runs(entries: Sequence[ManifestEntry], trials: Sequence[Trial]) -> list[ScheduledRun]:
    """Return the runs of `entries`, followed by those of the speculative jobs of `trials`."""
    return [ScheduledRun(entry, seed, run) for entry in entries for seed, run in entry.runs.items()] + [
        ScheduledRun(trial.entries[index % len(trial.entries)], job.spec.seed, job.run)
        for trial in trials
        for index, job in enumerate(trial.speculative_jobs)
    ]


def count_runs_by_phase(runs: Sequence[ScheduledRun], results: Mapping[str, RunResult]) -> dict[str, dict[str, int]]:
    """A run that serves several phases is counted once: under `confirm`, or else under its first phase."""
    counts: dict[str, Counter[str]] = {phase: Counter() for phase in dict.fromkeys(run.entry.phase for run in runs)}
    counted_runs = set()
    for entry, _, run in sorted(runs, key=lambda run: run.entry.phase != "confirm"):
        if run not in counted_runs:
            counted_runs.add(run)
            counts[entry.phase][results[run].status if run in results else "pending"] += 1
    return {phase: dict(status_counts) for phase, status_counts in counts.items()}


def describe_running_runs(
    runs: Sequence[ScheduledRun], running_runs: Container[str], metadata: StudyMetadata
) -> dict[str, str]:
    """Return the cell, phase and seed of each of `running_runs`, by run hash."""
    descriptions = {}
    for entry, seed, run in runs:
        if run in running_runs:
            phase = entry.phase if entry.trial is None else f"trial {entry.trial}"
            descriptions[run] = f"{metadata.format_full_name(entry.cell)} ({phase}, seed {seed})"
    return descriptions
