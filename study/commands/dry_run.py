"""`study run --dry-run`: validates a study and estimates its remaining cost, without writing to its directory."""

from rich.filesize import decimal

from study.planning.plan import Plan
from study.scheduling.metadata import build_initial_manifest
from study.scheduling.resume import create_scorer, restore_scheduler
from study.scheduling.scheduler import Scheduler
from study.scheduling.shard import Shard
from study.scoring.label_free import compute_label_free_scores, load_neighborhoods
from study.search.pruner import PROMOTION_FRACTION
from study.storage.stale_runs import describe_stale_runs
from study.storage.store import StoreReader
from trainables.preparation.resource_estimates import (
    estimate_output_bytes,
    estimate_uncached_bytes,
    estimate_weight_bytes,
)


def describe_dry_run(plan: Plan, store: StoreReader, shard: Shard | None = None) -> list[str]:
    store.check_directory()
    plan.check_inputs()
    scorer = create_scorer(plan, store)
    scheduler = restore_scheduler(plan, scorer, shard)
    manifest = build_initial_manifest(plan, scheduler.metadata)
    for pool in scheduler.list_unscored_pools():
        if neighborhoods := load_neighborhoods(store, pool.configuration):
            scheduler.handle_pool_scores(pool, compute_label_free_scores(scorer, pool, neighborhoods))
    results = scheduler.list_finished_results()
    memory_bytes = plan.peak_memory.byte_count
    return [
        *describe_stale_runs(store, manifest.versions),
        f"Done: {len(results):,} runs, {sum(result.steps_done for result in results):,} steps.",
        *_describe_remaining_runs(scheduler),
        f"Memory: about {decimal(memory_bytes)} for the largest run on a CPU, and about half of that on a GPU.",
        _describe_disk_usage(scheduler, store),
    ]


def _describe_remaining_runs(scheduler: Scheduler) -> list[str]:
    remaining_runs = scheduler.list_remaining_runs()
    run_count = sum(count for _, count in remaining_runs)
    step_count = sum(count * configuration.values["steps"] for configuration, count in remaining_runs)
    qualifier = "at most " if scheduler.count_unscheduled_runs() else ""
    lines = [f"To do: {qualifier}{run_count:,} runs, {step_count:,} steps."]
    if (search := scheduler.plan.config.search) and scheduler.is_searching:
        if search.hours:
            lines = [f"To do: the rest of {search.hours:g} hours in each search, and then the runs of its best trial."]
        elif search.early_stopping and not scheduler.plan.is_label_free:
            lines.append(f"With early stopping, expect about {_estimate_step_count(scheduler):,} of those steps.")
    return lines


def _estimate_step_count(scheduler: Scheduler) -> int:
    queued_steps = sum(
        job.until - (result.steps_done if result else 0) for job, result in scheduler.list_unfinished_jobs()
    )
    future_steps = sum(
        count * configuration.values["steps"] for configuration, count in scheduler.estimate_future_runs()
    )
    return round(queued_steps + future_steps)


def _describe_disk_usage(scheduler: Scheduler, store: StoreReader) -> str:
    plan = scheduler.plan
    remaining_runs = [(configuration, count) for configuration, count in scheduler.list_remaining_runs() if count]
    # A promoted trial also keeps its outputs at the first rung.
    rung_outputs = [
        (cell.base, round(PROMOTION_FRACTION * search.count_remaining_trials()))
        for search in scheduler.searches
        if search.has_early_stopping
        for cell in search.group.cells
    ]
    output_bytes = sum(
        count * estimate_output_bytes(configuration.task.task, configuration.build_run_spec(0))
        for configuration, count in remaining_runs + rung_outputs
    )
    # One run of each task and variant keeps its weights.
    variants = {
        (info.task, info.variant): cell.base for info, cell in zip(scheduler.metadata.cells, plan.cells, strict=True)
    }
    weight_bytes = [
        estimate_weight_bytes(configuration.task.task, configuration.build_run_spec(0))
        for configuration in variants.values()
    ]
    retained_bytes = sum(weight_bytes) if remaining_runs else 0
    # A checkpoint contains the weights, and one tensor of optimizer state for each of them, or two with AdamW.
    has_adamw = any(cell.base.build_run_spec(0).settings.get_recipe().optimizer == "adamw" for cell in plan.cells)
    checkpoint_bytes = (3 if has_adamw else 2) * max(weight_bytes)
    return (
        f"Disk: about {decimal(output_bytes + retained_bytes)} more in {store.directory}, of which "
        f"{decimal(retained_bytes)} is the weights of the best configurations, and {decimal(checkpoint_bytes)} "
        "for each run in progress. "
        f"The cache needs {decimal(estimate_uncached_bytes(plan.list_boundary_runs()))} more."
    )
