"""The conversion of a configuration to its manifest entry and to its jobs."""

from collections.abc import Sequence

from study.config.yaml_io import format_inline_yaml
from study.planning.configuration import Configuration
from study.planning.plan import Cell
from study.scheduling.job_queue import Job
from study.storage.manifest import ManifestEntry, Phase


def create_entry(cell: Cell, phase: Phase, configuration: Configuration, seeds: Sequence[int]) -> ManifestEntry:
    values = configuration.values
    if isinstance(values["source"], tuple):  # a cell of runs.csv is one value
        values = values | {"source": format_inline_yaml(values["source"])}
    return ManifestEntry(
        cell.index,
        phase,
        configuration.raw_settings,
        values,
        configuration.metric,
        configuration.scoring,
        list(seeds),
    )


def create_jobs(
    entry: ManifestEntry, configuration: Configuration, seeds: Sequence[int], until: int | None = None
) -> list[Job]:
    """Add the runs of `seeds` to `entry`, and return jobs that train them to step `until` (default: the last step)."""
    specs = [configuration.build_run_spec(seed) for seed in seeds]
    jobs = [Job(configuration, spec, until or spec.settings.steps) for spec in specs]
    entry.runs |= {spec.seed: spec.hash for spec in specs}
    entry.rung_step = jobs[0].rung_step
    return jobs
