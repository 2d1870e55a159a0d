"""The API functions that validate, prepare and run a study."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from study.api.torch_state import preserve_torch_state
from study.commands.child_process import run_command
from study.config.arguments.locations import (
    DirectoryArgument,
    PathArgument,
    StudyArgument,
    format_study_argument,
    resolve_study_directory,
    to_optional_path,
)
from trainables.errors import prefix_errors
from trainables.runtime.platform_support import check_training_is_supported

if TYPE_CHECKING:
    import pandas as pd

    from study.reporting.report import Report


def run(
    study: StudyArgument,
    *,
    out: PathArgument | None = None,
    data: PathArgument | None = None,
    overrides: Mapping[str, Any] | None = None,
    reuse: DirectoryArgument | Sequence[DirectoryArgument] = (),
    shard: str | None = None,
    address: str | None = None,
    gpus: int | None = None,
    runs_per_gpu: int | None = None,
    workers: int | None = None,
) -> "Report":
    """Run, resume or extend a study, and return its report. Failed runs are listed in `report.runs`.

    Args:
        study: A YAML file, a dict with the same keys, a recipe name or a study directory.
        out: The output directory. The default is `results/<name>`.
        data: The directory of the built-in data sets. The default is `STUDY_DATA`, then `./data`.
        overrides: Values that override the study file, as `--set` does: `{"steps": 100, "search.trials": 10}`.
        reuse: Other study directories or their reports, whose matching runs are reused.
        shard: `"I/N"`, to train only shard I of a grid that is split into N shards.
        address: The `HOST:PORT` of a Ray cluster to train on. The default is RAY_ADDRESS.
        gpus: The number of GPUs to use. The default is all. On a cluster, missing GPUs are requested.
        runs_per_gpu: The number of concurrent runs per GPU. The default is derived from their measured memory.
        workers: The maximum number of concurrent runs.
    """
    from study.commands.console import create_console, print_report
    from study.commands.notebook_progress import NotebookProgress, is_notebook
    from study.reporting.output_updater import OutputUpdater
    from study.storage.store import StoreReader

    option_values = {"shard": shard, "address": address, "gpus": gpus, "runs-per-gpu": runs_per_gpu, "workers": workers}
    options = [f"--{name}={value}" for name, value in option_values.items() if value is not None]
    reused_studies = reuse if isinstance(reuse, Sequence) and not isinstance(reuse, str) else [reuse]
    options += [*(f"--reuse={resolve_study_directory(reused)}" for reused in reused_studies), "--no-report"]
    arguments, output_directory = _build_run_arguments(study, out, data, overrides, *options, shard=shard)
    if is_notebook():  # the returned report displays its own tables
        with NotebookProgress(output_directory) as progress:
            run_command(*arguments, on_output=progress.append_output)
            study_report = OutputUpdater(StoreReader(output_directory)).get_report()
            progress.append_output(f"Report: {study_report.page}\n")
    else:
        run_command(*arguments)
        study_report = OutputUpdater(StoreReader(output_directory)).get_report()
        print_report(create_console(), study_report.build_summary())
    return study_report


def dry_run(
    study: StudyArgument,
    *,
    out: PathArgument | None = None,
    data: PathArgument | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> None:
    """Validate the study and its data, and print the image, class and run counts, without training."""
    from study.config.directories import resolve_data_directory, resolve_output_directory
    from study.config.loader import load_document
    from trainables.code_analysis.training_code import compute_package_digest, get_package_digest

    check_training_is_supported()
    data_directory = resolve_data_directory(to_optional_path(data))
    document = load_document(format_study_argument(study), _convert_overrides(overrides), data_directory)
    # This process may have imported other versions of these modules than the child process of `run` would.
    if document.has_custom_method or compute_package_digest() != get_package_digest():
        run_command(*_build_run_arguments(study, out, data, overrides, "--dry-run")[0])
        return
    from study.commands.run import run_study
    from trainables.training.run_context import preserve_global_state

    with preserve_global_state():
        run_study(document, data_directory, resolve_output_directory(to_optional_path(out), document), dry=True)


def prepare(
    study: StudyArgument, *, data: PathArgument | None = None, overrides: Mapping[str, Any] | None = None
) -> Path:
    """Download and cache the study's data and weights, and return the cache directory."""
    run_command(*_build_run_arguments(study, None, data, overrides, "--prepare")[0])
    return cache()


def debug(
    study: StudyArgument, *, data: PathArgument | None = None, overrides: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """Train the study's first run in this process, where a debugger works, and return its scores. Nothing is stored."""
    from study.commands.debug import debug_run
    from study.config.directories import resolve_data_directory
    from study.config.loader import explain_missing_paths, load_document
    from study.planning.plan import build_plan

    data_directory = resolve_data_directory(to_optional_path(data))
    document = load_document(format_study_argument(study), _convert_overrides(overrides), data_directory)
    with explain_missing_paths(document):
        plan = build_plan(document, data_directory)
    with preserve_torch_state():
        return debug_run(plan, print)


def slurm(
    study: StudyArgument,
    *,
    nodes: int | None = None,
    gpus: int | None = None,
    gpu_type: str | None = None,
    cpus: int | None = None,
    mem: str | None = None,
    array: int | None = None,
    time: str | None = None,
    setup: PathArgument | None = None,
    node_cache: PathArgument | None = None,
    sbatch: Sequence[str] = (),
    out: PathArgument | None = None,
    data: PathArgument | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> str:
    """Return an sbatch script that runs the study. `study`, `out`, `data` and `overrides` are as in `run`.

    Args:
        nodes: The number of nodes. The default is 1.
        gpus: The number of GPUs per node. The default is 1.
        gpu_type: SLURM's name of the GPU type, such as `a100`.
        cpus: The number of CPUs per node. The default is 8 per GPU.
        mem: The host memory per node, such as `32G`, or `default` for the site's. The default is the study's estimate.
        array: Split a grid into this many single-GPU jobs.
        time: The time limit of each job, by default 24 hours. A job requeues itself at the limit.
        setup: A shell script that activates the Python environment.
        node_cache: The cache of every node but the first. Environment variables in it are expanded on each node.
        sbatch: Additional sbatch options. Those that correspond to a parameter set that parameter.
    """
    from study.commands.ownership import resolve_owner
    from study.config.directories import resolve_data_directory, resolve_output_directory
    from study.config.loader import load_document, resolve_paths
    from study.config.yaml_io import parse_yaml
    from study.execution.slurm.job_options import SlurmOptions
    from study.execution.slurm.script import render_slurm_script
    from study.storage.store import StoreReader

    # The job starts in another directory, so every path is made absolute.
    data_directory = resolve_data_directory(to_optional_path(data))
    study_argument, converted_overrides = format_study_argument(study), _convert_overrides(overrides)
    document = load_document(study_argument, converted_overrides, data_directory)
    absolute_overrides = resolve_paths(converted_overrides, Path.cwd())
    output_directory = resolve_output_directory(to_optional_path(out), document)
    resolve_owner(document, StoreReader(output_directory))
    if document.is_inline:
        study_argument = format_study_argument(resolve_paths(parse_yaml(study_argument), Path.cwd()))
        absolute_overrides["name"] = document.content["name"]  # absolute paths would change a default name
    elif not document.is_recipe:
        study_argument = str(Path(study_argument).expanduser().absolute())
    arguments = [study_argument, f"--data={data_directory}", *_format_set_options(absolute_overrides)]
    slurm_options = SlurmOptions(
        nodes=nodes,
        gpus=gpus,
        gpu_type=gpu_type,
        cpus=cpus,
        mem=None if mem is None else str(mem),
        array=array,
        time=time,
        setup=to_optional_path(setup),
        node_cache=None if node_cache is None else str(node_cache),
        sbatch=sbatch,
    )
    return render_slurm_script(document, arguments, data_directory, output_directory, slurm_options)


def cache(*, clear: bool = False) -> Path:
    """Return the cache directory of decoded images, features and weights.

    Args:
        clear: First delete the entries that no running study uses. The cache contains no results.
    """
    from trainables.storage.cache import clear_cache, get_cache_directory

    if clear:
        clear_cache()
    return get_cache_directory()


def recipes() -> "pd.DataFrame":
    """Return the built-in studies, indexed by name, with each one's `description` and study file `text`."""
    import pandas as pd

    from study.config.recipes import read_recipe, read_recipe_descriptions

    descriptions = read_recipe_descriptions()
    return pd.DataFrame({"description": descriptions, "text": {name: read_recipe(name) for name in descriptions}})


def _build_run_arguments(
    study: StudyArgument,
    out: PathArgument | None,
    data: PathArgument | None,
    overrides: Mapping[str, Any] | None,
    *flags: str,
    shard: str | None = None,
) -> tuple[list[str], Path]:
    """Return the arguments of `study run` with `flags`, and its output directory."""
    from study.config.directories import resolve_data_directory, resolve_output_directory
    from study.config.loader import load_document

    study_argument, converted_overrides = format_study_argument(study), _convert_overrides(overrides)
    document = load_document(study_argument, converted_overrides, resolve_data_directory(to_optional_path(data)))
    output_directory = resolve_output_directory(to_optional_path(out), document, shard)
    options = [*flags, f"--out={output_directory}"]
    if data:
        options.append(f"--data={Path(data)}")
    return ["run", *options, *_format_set_options(converted_overrides), "--", study_argument], output_directory


def _format_set_options(overrides: Mapping[str, Any]) -> list[str]:
    from study.config.yaml_io import format_inline_yaml

    return [f"--set={key}={format_inline_yaml(value)}" for key, value in overrides.items()]


def _convert_overrides(overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    from study.config.arguments.values import convert_mapping

    with prefix_errors("overrides"):
        return convert_mapping(overrides or {})
