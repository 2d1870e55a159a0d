"""Merges the options of `study slurm` with sbatch's, so that SLURM allocates exactly what the study will use."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from study.execution.slurm.sbatch_arguments import SbatchOption, split_options
from trainables.errors import InputError

CORES_PER_GPU = 8
CORES_WITHOUT_GPU = 8
MIN_TIME_LIMIT_SECONDS = 180
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
SITE_DEFAULT_MEMORY = "default"
ADOPTED_OPTIONS = (
    *("nodes", "time", "array", "cpus-per-task", "cpus-per-gpu", *MEMORY_OPTIONS),
    *("gres", "gpus", "gpus-per-node", "gpus-per-task", "ntasks", "ntasks-per-node", "tasks-per-node"),
)
ONE_TASK_REASON = "the script runs one task per node; use --nodes and --cpus of `study slurm`"
REJECTION_REASONS = {
    "signal": "the script needs its own signal, to save checkpoints before the time limit; omit it",
    "wrap": "it would replace the script; omit it",
    **dict.fromkeys(("gpus-per-socket", "tres-per-task"), "it hides the resources of a node; use --gpus and --cpus"),
    **dict.fromkeys(("ntasks-per-core", "ntasks-per-gpu", "ntasks-per-socket"), ONE_TASK_REASON),
}


@dataclass(frozen=True)
class SlurmOptions:
    """The options of `study slurm`, each named after its flag. None selects the value in `sbatch`, or the default."""

    nodes: int | None = None
    gpus: int | None = None  # per node
    gpu_type: str | None = None
    cpus: int | None = None  # per node
    mem: str | None = None  # per node
    array: int | None = None  # the number of shards
    time: str | None = None
    setup: Path | None = None  # a shell script that the job sources first
    node_cache: str | None = None  # the cache of every node but the first
    sbatch: Sequence[str] = ()  # additional arguments for sbatch


@dataclass(frozen=True)
class JobResources:
    """What a job requests from SLURM. Counts of GPUs and CPUs are per node."""

    nodes: int = 1
    gpus: int = 1
    gpu_type: str | None = None
    cpus: int = CORES_PER_GPU
    memory: tuple[str, str] | None = None  # one of `MEMORY_OPTIONS` and its value; None derives it from the study
    array: int | None = None
    array_concurrency: int | None = None
    time: str = "24:00:00"
    other_gres: tuple[str, ...] = ()
    other_options: tuple[SbatchOption, ...] = ()

    @property
    def uses_site_memory(self) -> bool:
        return self.memory == ("mem", SITE_DEFAULT_MEMORY)

    def format_gres(self) -> str:
        gpu_entries = [":".join(filter(None, ["gpu", self.gpu_type, str(self.gpus)]))] if self.gpus else []
        return ",".join([*gpu_entries, *self.other_gres])


def resolve_job_resources(options: SlurmOptions) -> JobResources:
    """Adopt the options of sbatch that describe the job's shape. Raise `InputError` if two options disagree."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}

    def set_value(field_name: str, value: object, origin: str) -> None:
        if values.setdefault(field_name, value) != value:
            raise InputError(f"{origins[field_name]} and {origin} disagree; pass only one of them")
        origins.setdefault(field_name, origin)

    for name in ("nodes", "gpus", "gpu_type", "cpus", "array", "time"):
        if (value := getattr(options, name)) is not None:
            set_value(name, value, f"--{name.replace('_', '-')} {value}")
    if options.mem is not None:
        set_value("memory", ("mem", options.mem), f"--mem {options.mem}")
    adopted_options, other_options = _partition_options(split_options(options.sbatch))
    # --gpus and --ntasks depend on the node count, and --cpus-per-gpu on the GPU count.
    for name, value, option in sorted(
        adopted_options, key=lambda item: (item[0] == "cpus-per-gpu", item[0] != "nodes")
    ):
        try:
            fields = list(_adopt_option(name, value, JobResources(**values)))
        except ValueError as error:
            raise InputError(f"sbatch's {option} is not supported: {error}") from error
        for field_name, field_value in fields:
            set_value(field_name, field_value, f"sbatch's {option}")
    resources = JobResources(**values, other_options=tuple(other_options))
    resources = replace(resources, cpus=values.get("cpus", resources.gpus * CORES_PER_GPU or CORES_WITHOUT_GPU))
    _validate_resources(resources)
    return resources


def parse_time_limit(time_limit: str) -> int:
    """Return the seconds of a limit in one of SLURM's formats: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time_limit, re.ASCII)):
        raise InputError(f"--time is {time_limit}, but it must be in SLURM's time format, such as 90, 12:00:00 or 2-00")
    days, fields = match[1], [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    return int(days or 0) * 86_400 + sum(field * unit for field, unit in zip(fields, units, strict=False))


def parse_node_memory(resources: JobResources) -> int:
    """Return the bytes per node that `resources.memory` requests, or 0 if the site decides."""
    if resources.memory is None or resources.uses_site_memory:
        return 0
    name, size = resources.memory
    if not (match := re.fullmatch(r"(\d+)(?:([KMGT])B?)?", size.upper(), re.ASCII)):
        raise InputError(f"--{name} is {size}, but it must be an integer with a unit, such as 4000M or 32G")
    unit_count = {"mem": 1, "mem-per-cpu": resources.cpus, "mem-per-gpu": resources.gpus}[name]
    return int(match[1]) * unit_count << 10 * (1 + "KMGT".index(match[2] or "M"))


def _partition_options(
    options: Sequence[SbatchOption],
) -> tuple[list[tuple[str, str, SbatchOption]], list[SbatchOption]]:
    """Return the options to adopt, each with its name and value, and those to pass to sbatch unchanged."""
    adopted_options, other_options = [], []
    for option in options:
        name, value = option.parse_option()
        if name in ADOPTED_OPTIONS:
            adopted_options.append((name, value, option))
        elif name in REJECTION_REASONS:
            raise InputError(f"sbatch's {option} is not supported: {REJECTION_REASONS[name]}")
        elif name and (matches := [full for full in (*ADOPTED_OPTIONS, *REJECTION_REASONS) if full.startswith(name)]):
            raise InputError(f"sbatch's --{name} may abbreviate --{' or --'.join(matches)}; write the full name")
        else:
            other_options.append(option)
    return adopted_options, other_options


def _adopt_option(name: str, value: str, resources: JobResources) -> Iterator[tuple[str, object]]:
    """Yield the fields of `JobResources` that an option sets. Raise `ValueError` if the script cannot honor it."""
    if name == "nodes":
        yield "nodes", _parse_count(value)
    elif name == "time":
        yield "time", value
    elif name in MEMORY_OPTIONS:
        yield "memory", (name, value)
    elif name == "cpus-per-task":
        yield "cpus", _parse_count(value)
    elif name == "cpus-per-gpu":
        if not resources.gpus:
            raise ValueError("the job has no GPU; use --cpus")
        yield "cpus", _parse_count(value) * resources.gpus
    elif name == "array":
        if not (match := re.fullmatch(r"1-([1-9]\d*)(?:%([1-9]\d*))?", value, re.ASCII)):
            raise ValueError("the task IDs are shard numbers, so the value must be 1-N or 1-N%LIMIT")
        yield "array", int(match[1])
        yield "array_concurrency", int(match[2]) if match[2] else None
    elif name == "gres":
        yield from _adopt_gres(value)
    elif name.startswith("gpus"):
        yield from _adopt_gpus(value, resources.nodes if name == "gpus" else 1)
    elif _parse_count(value) != (resources.nodes if name == "ntasks" else 1):
        raise ValueError(ONE_TASK_REASON)


def _adopt_gres(value: str) -> Iterator[tuple[str, object]]:
    other_entries = []
    for entry in value.split(","):
        name, _, request = re.sub(r"^gres[/:]", "", entry).partition(":")
        if name == "gpu":  # the count is optional, and a type may start with a digit, as in 1g.5gb
            yield from _adopt_gpus(request if re.search(r"(^|:)\d+$", request) else f"{request}:1".lstrip(":"), 1)
        elif name in ("mps", "shard"):
            raise ValueError("a worker needs a complete GPU; use --gpus")
        elif name == "none":
            yield "gpus", 0
        elif re.fullmatch(r"[\w.:/+-]+", entry, re.ASCII):
            other_entries.append(entry)
        else:
            raise ValueError("each entry must be NAME[:TYPE][:COUNT]")
    if other_entries:
        yield "other_gres", tuple(other_entries)


def _adopt_gpus(request: str, node_count: int) -> Iterator[tuple[str, object]]:
    """`request` is [TYPE:]COUNT, for `node_count` nodes together."""
    if not (match := re.fullmatch(r"(?:([^:,]+):)?(\d+)", request, re.ASCII)):
        raise ValueError("the value must be one [TYPE:]COUNT")
    if int(match[2]) % node_count:
        raise ValueError(f"all {node_count} nodes must have the same number of GPUs; use --gpus of `study slurm`")
    if match[1]:
        yield "gpu_type", match[1]
    yield "gpus", int(match[2]) // node_count


def _parse_count(value: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", value, re.ASCII):
        raise ValueError("the value must be one positive integer")
    return int(value)


def _validate_resources(resources: JobResources) -> None:
    for name, minimum in {"nodes": 1, "gpus": 0, "cpus": 1, "array": 1}.items():
        if (count := getattr(resources, name)) is not None and (type(count) is not int or count < minimum):
            raise InputError(f"--{name} is {count!r}, but it must be an integer of at least {minimum}")
    if resources.array and (resources.nodes > 1 or resources.gpus > 1):
        raise InputError(
            f"--nodes is {resources.nodes} and --gpus is {resources.gpus}, but each job of --array has one node and "
            "one GPU; omit --nodes and --gpus"
        )
    if parse_time_limit(resources.time) < MIN_TIME_LIMIT_SECONDS:
        raise InputError(
            f"--time is {resources.time}, but a job needs {MIN_TIME_LIMIT_SECONDS // 60} minutes to start, train and "
            "save checkpoints; increase --time"
        )
    if resources.gpu_type is not None and not re.fullmatch(r"[\w.+-]+", resources.gpu_type, re.ASCII):
        raise InputError(f"--gpu-type is {resources.gpu_type!r}, but it must be a type that `sinfo -o %G` lists")
    if not resources.gpus and resources.gpu_type:
        raise InputError(f"--gpu-type is {resources.gpu_type}, but --gpus is 0; omit one of them")
    if not resources.gpus and resources.memory and resources.memory[0] == "mem-per-gpu":
        raise InputError(f"--mem-per-gpu is {resources.memory[1]}, but --gpus is 0; use --mem")
    parse_node_memory(resources)
