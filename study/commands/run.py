"""`study run`, from the loaded study file to the report."""

from bdb import BdbQuit
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console

from study.commands.console import create_console, print_failures, print_report
from study.commands.debug import debug_run
from study.commands.dry_run import describe_dry_run
from study.commands.ownership import resolve_owner
from study.commands.progress import ProgressReporter
from study.config.loader import StudyDocument, explain_missing_paths
from study.config.yaml_io import format_yaml, read_yaml
from study.execution.executor import Executor
from study.planning.plan import Plan, build_plan
from study.planning.threshold_policy import has_released_search
from study.reporting.output_updater import OutputUpdater
from study.scheduling.driver import Driver
from study.scheduling.scheduler import Scheduler
from study.scheduling.shard import Shard
from study.storage.provenance import Provenance, save_provenance
from study.storage.ray_job_paths import check_persistent_directory
from study.storage.stale_runs import describe_stale_runs
from study.storage.store import StoreReader
from study.storage.store_writer import StoreWriter
from trainables.errors import InputError
from trainables.storage.atomic_write import write_atomically
from trainables.storage.cache import get_cache_directory
from trainables.storage.cache_lease import lease_entries


@lease_entries(get_cache_directory)
def run_study(
    document: StudyDocument,
    data_directory: Path,
    output_directory: Path,
    *,
    executor: Executor | None = None,
    reuse: Sequence[Path] = (),
    shard: Shard | None = None,
    dry: bool = False,
    prepare: bool = False,
    debug: bool = False,
    with_report: bool = True,
) -> int:
    """Return the exit status. `executor` is None if `dry` or `prepare` is set."""
    if not (prepare or debug):
        check_persistent_directory(output_directory)
    console, store = create_console(), StoreReader(output_directory, reuse)
    with explain_missing_paths(document):
        plan = build_plan(document, data_directory, has_released_search=has_released_search(store))
    for task in plan.resolver.task_loader.list_tasks():
        console.print("\n  ".join([task.format_summary(), *(task.format_class_details() if dry else [])]))
    for warning in plan.resolver.task_loader.warnings:
        console.print(warning)
    if prepare:
        plan.prepare_cache()
        console.print(f"Everything that this study reads is in the cache, {get_cache_directory()}.")
    if dry:
        resolve_owner(plan.document, store, plan)
        console.print("\n".join(describe_dry_run(plan, store, shard)))
    if executor is None:
        return 0
    if debug:
        with suppress(BdbQuit):
            debug_run(plan, console.print)
        return 0
    with StoreWriter(store) as writer:
        scheduler = execute_plan(plan, writer, console, executor, shard)
        if not scheduler.entries:
            console.print("This shard has no runs: there are more shards than runs.")
            return 0
        outputs = OutputUpdater(store)
        outputs.update_exports()
        if with_report:
            print_report(console, outputs.update_report())
    if not (status := store.read_status()).failures:
        return 0
    print_failures(console, store, status)
    console.print(scheduler.stop_reason or "The same command tries failed runs again.")
    return 1


def execute_plan(
    plan: Plan, writer: StoreWriter, console: Console, executor: Executor, shard: Shard | None = None
) -> Scheduler:
    """Train every run of `plan` that is not stored, and return the scheduler in its final state."""
    store = writer.reader
    owner = resolve_owner(plan.document, store, plan)
    driver = Driver(plan, writer, shard)
    for line in describe_stale_runs(store, driver.build_manifest().versions):
        console.print(line)
    reporter = ProgressReporter(driver, writer, console)
    with executor if driver.ensure_queued_job() else nullcontext() as run_jobs:
        if run_jobs:
            reporter.save_preparing()
            plan.prepare_cache()
        _save_study_file(plan, store.directory / "study.yaml")
        method_records = _build_method_records(plan)
        save_provenance(
            store.directory, Provenance(str(store.directory.resolve()), owner, plan.document.content, method_records)
        )
        if run_jobs:
            with reporter:
                run_jobs(driver, reporter.update_progress)
        else:
            console.print(f"Nothing to train: all {len(driver.scheduler.list_finished_results())} runs are stored.")
    driver.score_final_pools()
    driver.flush_curves()
    reporter.save_progress()
    return driver.scheduler


def _build_method_records(plan: Plan) -> dict[str, dict[str, Any]]:
    file_digests: dict[str, dict[str, str]] = {}
    for cell in plan.cells:
        file_digests.setdefault(cell.base.values["method"], {}).update(cell.base.build_run_spec(0).file_digests)
    methods = [method for method in plan.resolver.method_loader.loaded_methods.values() if method.label in file_digests]
    return {method.label: asdict(method.create_record(file_digests[method.label])) for method in methods}


def _save_study_file(plan: Plan, path: Path) -> None:
    """A file with the same content is not rewritten, which preserves any comments that the user has added."""
    try:
        is_unchanged = read_yaml(path) == plan.document.content
    except InputError:
        is_unchanged = False
    if not is_unchanged:
        write_atomically(path, format_yaml(plan.document.content))
