"""The command-line interface. Each command imports its dependencies lazily, so that `status` and `--help` are fast."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from study import api
from study.commands.console import create_console, print_report, print_status
from trainables.errors import prefix_errors
from trainables.runtime.platform_support import check_training_is_supported, describe_platform_limits

app = typer.Typer(
    help="Hyperparameter studies for universal and open-set domain adaptation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
DirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A study directory.")]
StudyArgument = Annotated[str, typer.Argument(metavar="STUDY", help="A YAML file, a recipe name or a study directory.")]
OutOption = Annotated[Path | None, typer.Option(metavar="DIR", help="The output directory. Default: results/<name>.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the study file. Repeatable.")
]
DataOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The directory of the built-in data sets. Default: STUDY_DATA, then ./data."),
]


@app.command()
def run(
    study: StudyArgument,
    out: OutOption = None,
    data: DataOption = None,
    assignments: SetOption = None,
    is_dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Validate the study and count its runs, without training.")
    ] = False,
    prepare: Annotated[
        bool, typer.Option("--prepare", help="Only download files and fill the cache, for example on a login node.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Train the first run in this process, and store nothing.")
    ] = False,
    reuse: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Reuse the matching runs of another study. Repeatable.")
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Train only shard I of a grid split into N shards.")
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Train on the Ray cluster at this address. Default: RAY_ADDRESS."),
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="The number of GPUs to use. On a cluster, missing GPUs are requested. Default: all.",
        ),
    ] = None,
    runs_per_gpu: Annotated[
        int | None,
        typer.Option(
            min=1, max=100, metavar="N", help="Concurrent runs per GPU. Default: derived from measured memory."
        ),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The maximum number of concurrent runs.")
    ] = None,
    # `study.run` passes --no-report, because it builds the report in the calling process.
    with_report: Annotated[bool, typer.Option("--report/--no-report", hidden=True)] = True,
) -> None:
    """Run, resume or extend a study. Then write its report and export its best configurations."""
    check_training_is_supported()
    from study.config.directories import resolve_data_directory, resolve_output_directory
    from study.config.loader import load_document
    from study.config.overrides import parse_overrides
    from study.config.schema import parse_study
    from study.execution.executor import create_ray_executor
    from study.execution.resources import ResourceOptions
    from study.scheduling.shard import Shard

    data_directory = resolve_data_directory(data)
    document = load_document(study, parse_overrides(assignments or []), data_directory)
    parsed_shard = Shard(shard) if shard else None
    output_directory = resolve_output_directory(out, document, shard)

    if output_directory.exists() and not (debug or prepare):
        from study.commands.ownership import resolve_owner
        from study.storage.store import StoreReader

        # Fail before the data is read. `execute_plan` checks again, and then also compares the data.
        resolve_owner(document, StoreReader(output_directory))

    if not (is_dry_run or prepare) and (notice := describe_platform_limits()):
        print(notice)

    resource_options = ResourceOptions(address, gpus, runs_per_gpu, workers)
    # Starting Ray changes the working directory, from which a custom method may extend `sys.path`.
    is_new_study = not (debug or reuse or document.has_custom_method or output_directory.exists())
    with prefix_errors(document.origin):
        min_run_count = 1 if shard else len(parse_study(document.content)[0].seeds)
    with (
        nullcontext()
        if is_dry_run or prepare
        else create_ray_executor(
            resource_options, create_console().print, is_new_study=is_new_study, min_run_count=min_run_count
        ) as executor
    ):
        from study.commands.run import run_study  # this imports torch, which is slow, so it follows Ray's start

        exit_status = run_study(
            document,
            data_directory,
            output_directory,
            executor=executor,
            reuse=reuse or [],
            shard=parsed_shard,
            dry=is_dry_run,
            prepare=prepare,
            debug=debug,
            with_report=with_report,
        )
    raise typer.Exit(exit_status)


@app.command()
def slurm(
    study: StudyArgument,
    sbatch: Annotated[
        list[str] | None, typer.Argument(metavar="[-- SBATCH OPTIONS]", help="Additional options for sbatch.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(min=1, metavar="N", help="The number of nodes. Default: 1.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, metavar="N", help="GPUs per node. Default: 1.")] = None,
    gpu_type: Annotated[str | None, typer.Option(metavar="TYPE", help="The GPU type, such as a100.")] = None,
    cpus: Annotated[int | None, typer.Option(min=1, metavar="N", help="CPUs per node. Default: 8 per GPU.")] = None,
    mem: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Host memory per node, such as 32G. Default: an estimate.")
    ] = None,
    array: Annotated[int | None, typer.Option(min=1, metavar="N", help="Split a grid into N single-GPU jobs.")] = None,
    time: Annotated[
        str | None, typer.Option(metavar="T", help="The time limit, at which a job requeues itself. Default: 24:00:00.")
    ] = None,
    setup: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A shell script that activates the Python environment.")
    ] = None,
    node_cache: Annotated[
        str | None, typer.Option(metavar="DIR", help="A local cache for each node but the first, such as '$TMPDIR'.")
    ] = None,
    out: OutOption = None,
    data: DataOption = None,
    assignments: SetOption = None,
) -> None:
    """Print an sbatch script that runs a study on SLURM."""
    from study.config.overrides import parse_overrides

    script = api.slurm(
        study,
        nodes=nodes,
        gpus=gpus,
        gpu_type=gpu_type,
        cpus=cpus,
        mem=mem,
        array=array,
        time=time,
        setup=setup,
        node_cache=node_cache,
        sbatch=sbatch or [],
        out=out,
        data=data,
        overrides=parse_overrides(assignments or []),
    )
    print(script, end="")


@app.command()
def node(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The address of the head node.")],
    cpus: Annotated[int, typer.Option(min=0, metavar="N", help="The number of CPUs that this node provides.")],
    gpus: Annotated[int, typer.Option(min=0, metavar="N", help="The number of GPUs that this node provides.")],
    head: Annotated[bool, typer.Option("--head", help="Run the head node.")] = False,
    cache: Annotated[
        str | None, typer.Option(metavar="DIR", help="This node's cache. Default: STUDY_CACHE, as for `study run`.")
    ] = None,
) -> None:
    """Run one node of a Ray cluster until it is stopped. RAY_AUTH_TOKEN must contain the cluster's token."""
    check_training_is_supported()
    from study.execution.node_server import serve_node

    raise typer.Exit(serve_node(address, cpus, gpus, head=head, cache_directory=cache))


@app.command()
def status(directory: DirectoryArgument) -> None:
    """Show a study's progress, also while it runs."""
    print_status(create_console(), directory)


@app.command()
def report(
    directory: DirectoryArgument,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="Report this metric. The selection does not change.")
    ] = None,
    width: Annotated[
        str | None,
        typer.Option(
            "--width",
            metavar="WIDTH",
            help="Of figures and LaTeX tables: column, page or inches. Replaces report.width.",
        ),
    ] = None,
) -> None:
    """Write the tables, figures and HTML page from the finished runs."""
    print_report(create_console(), api.report(directory, metric=metric, width=width).build_summary())


@app.command()
def export(
    directory: DirectoryArgument,
    model: Annotated[bool, typer.Option("--model", help="Also write each configuration's trained model.")] = False,
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write each trained model as an ONNX file.")] = False,
    predictions: Annotated[bool, typer.Option("--predictions", help="Also write each seed's predictions.")] = False,
    where: Annotated[
        list[str] | None, typer.Option(metavar="AXIS=VALUE", help="Select only from cells with this value. Repeatable.")
    ] = None,
    data: DataOption = None,
) -> None:
    """Write the best configurations to DIR/best, as study files."""
    from study.config.overrides import parse_overrides

    axis_values = parse_overrides(where or [], "--where")
    paths = api.export(directory, model=model, onnx=onnx, predictions=predictions, where=axis_values, data=data)
    print("\n".join(map(str, paths)) or "Nothing to export yet: no candidate has completed every seed.")


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A file written by `study export --model`.")],
    images: Annotated[Path, typer.Argument(metavar="IMAGES", help="A directory, a list file or one image.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV file to write.")],
    threshold: Annotated[
        str | None, typer.Option(metavar="X", help="Predict unknown above this unknown score. `none` rejects nothing.")
    ] = None,
    features: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the features, as .npy.")] = None,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Allow executing the custom method's code in the model.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite files that are not earlier outputs of this command.")
    ] = False,
) -> None:
    """Classify new images with an exported model."""
    table = api.predict(
        model, images, out=out, threshold=threshold, features=features, trust_code=trust_code, force=force
    )
    print(f"{out}: {len(table):,} images, of which {(table['prediction'] != table['best_class']).sum():,} are unknown.")


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The recipe to print.")] = None) -> None:
    """List the built-in studies, or print the study file of one."""
    from study.config.recipes import read_recipe, read_recipe_descriptions

    if name:
        print(read_recipe(name), end="")
        return
    descriptions = read_recipe_descriptions()
    for recipe, description in descriptions.items():
        print(f"{recipe:<{max(map(len, descriptions))}}  {description}")


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete the entries that are not in use.")] = False,
) -> None:
    """Show the cache's path and size. It contains decoded images, features and weights."""
    from trainables.storage.cache import get_cache_size

    print(f"{api.cache(clear=clear)}: {get_cache_size() / 1e6:,.0f} MB")
