"""`study slurm`: renders a batch script that runs a study and requeues itself until the study is complete."""

import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined, Template

from study.config.directories import get_shards_directory
from study.config.loader import StudyDocument
from study.config.schema import parse_study
from study.execution.node_server import PORTS_PER_NODE
from study.execution.slurm.job_options import SlurmOptions, parse_time_limit, resolve_job_resources
from study.execution.slurm.memory_request import resolve_memory_request
from study.planning.plan import Plan, build_plan, check_without_data
from trainables.errors import InputError, prefix_errors
from trainables.storage.cache import get_cache_directory

MAX_SIGNAL_LEAD_SECONDS = 180  # between SLURM's warning signal and the time limit


def render_slurm_script(
    document: StudyDocument,
    run_arguments: Sequence[str],
    data_directory: Path,
    output_directory: Path,
    options: SlurmOptions,
) -> str:
    """Validate the study and return its batch script. `run_arguments` are those of `study run`, except `--out`."""
    resources = resolve_job_resources(options)
    check_without_data(document)
    with prefix_errors(document.origin):
        config = parse_study(document.content)[0]
        if resources.array and config.search:
            raise InputError(
                f"--array is {resources.array}, which splits a grid, but a search needs one driver; use --nodes instead"
            )
    if options.setup and not options.setup.is_file():
        raise InputError(f"--setup is {options.setup}, but there is no such file; pass the path of a shell script")
    if options.node_cache is not None and resources.nodes == 1:
        raise InputError(
            f"--node-cache is {options.node_cache}, but the job has one node, which uses the driver's cache; "
            "set STUDY_CACHE instead"
        )
    plan = None if resources.uses_site_memory else _build_plan_if_possible(document, data_directory)
    return _load_template().render(
        job_name=re.sub(r"[^\w.-]", "_", config.name, flags=re.ASCII)[:60],
        resources=resources,
        memory_request=resolve_memory_request(resources, plan),
        is_memory_guessed=plan is None and resources.memory is None,
        ports_per_node=PORTS_PER_NODE,
        signal_lead_seconds=min(MAX_SIGNAL_LEAD_SECONDS, parse_time_limit(resources.time) // 3),
        setup_script=options.setup.absolute() if options.setup else None,
        python_executable="python" if options.setup else sys.executable,
        cache_directory=get_cache_directory(),
        node_cache=options.node_cache,
        run_arguments=run_arguments,
        output_directory=output_directory,
        shards_directory=get_shards_directory(output_directory),
    )


def _build_plan_if_possible(document: StudyDocument, data_directory: Path) -> Plan | None:
    """Return None if the study cannot be planned here, because its data may exist only on the compute nodes."""
    try:
        with redirect_stdout(sys.stderr):  # stdout is the script
            return build_plan(document, data_directory)
    except InputError:
        return None


def _load_template() -> Template:
    """Load the script's template, in which an undefined name raises `jinja2.UndefinedError`."""
    # Jinja's default comment delimiter, `{#`, is also bash syntax.
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True, comment_start_string="{##"
    )
    environment.filters["shell_quote"] = lambda value: shlex.quote(str(value))
    return environment.from_string((files("study.execution.slurm") / "job.sh.jinja").read_text("utf-8"))
