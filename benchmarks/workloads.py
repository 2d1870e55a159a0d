"""Describes one training run for both the reference trainer and uda-study's trainer. It does not need Ray."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.generated import write_digits, write_office
from trainables.data.catalog import KNOWN_DOMAINS
from trainables.data.task import build_task
from trainables.methods.registry import find_method
from trainables.models.pretrained import get_weights_path
from trainables.models.timm_names import resolve_backbone_name
from trainables.preparation.cache_builder import build_run_data, populate_cache
from trainables.run_spec import RunSpec
from trainables.runtime.device import configure_device

REFERENCE_TRAINER_PATH = str(Path(__file__).with_name("reference_trainer.py"))
# Runs the reference trainer without loading pretrained weights.
RANDOM_WEIGHTS_SCRIPT = (
    "import runpy, timm; create_model = timm.create_model; "
    "timm.create_model = lambda name, pretrained, **options: create_model(name, **options); "
    f"runpy.run_path({REFERENCE_TRAINER_PATH!r}, run_name='__main__')"
)


@dataclass(frozen=True)
class Workload:
    """A training run to benchmark, convertible to a `RunSpec` and to a command line of the reference trainer."""

    data_directory: Path
    is_generated: bool  # random images and random weights
    task: str = "digits"  # or an Office-31 pair, such as webcam:dslr
    backbone: str = "resnet18"
    steps: int = 25
    method: str = "dance_contrastive"

    def prepare_spec(self, **raw_settings: Any) -> RunSpec:
        """Return the run's specification, after populating the cache with everything that it reads."""
        is_digits = self.task == "digits"
        domain_names = ["mnist", "svhn"] if is_digits else [f"office31/{name}" for name in self.task.split(":")]
        source, target = (KNOWN_DOMAINS[name] for name in domain_names)
        split = source.dataset.splits["closed" if is_digits else "open"]
        task = build_task(source.load(self.data_directory), target.load(self.data_directory), split)
        method = find_method(self.method)
        raw_settings |= {
            "backbone": resolve_backbone_name(self.backbone),
            "pretrained": not self.is_generated,
            "steps": self.steps,
        }
        settings = method.Settings(**source.defaults, **raw_settings).resolve_defaults(len(split.known))
        weights_path = get_weights_path(settings, None)
        run_data = build_run_data(task, settings, weights_path)
        spec = RunSpec(self.method, method.version, settings, 0, run_data, weights_path)
        populate_cache([(task, spec)])
        return spec

    def format_flags(self) -> list[str]:
        """Return the flags that the reference trainer and `step_speed` have in common."""
        return [
            f"--data={self.data_directory}",
            f"--task={self.task}",
            f"--method={self.method}",
            f"--steps={self.steps}",
            f"--backbone={resolve_backbone_name(self.backbone)}",
        ]

    def build_reference_command(self, loader_workers: int, *, autocast: bool) -> list[str]:
        script = ["-c", RANDOM_WEIGHTS_SCRIPT] if self.is_generated else [REFERENCE_TRAINER_PATH]
        command = [sys.executable, *script, *self.format_flags(), f"--workers={loader_workers}"]
        if autocast:
            command.append("--autocast")
        return command


def get_autocast_options() -> list[bool]:
    """Return the reference trainer's `autocast` values to try. Emulated bfloat16 is several times slower."""
    return [False, True] if configure_device().dtype == torch.bfloat16 else [False]


def measure_process(command: list[str], environment: dict[str, str] | None = None) -> dict[str, Any]:
    """Run `command`, and return the JSON object on its last line of output, with its peak memory added."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | (environment or {})) as process:
        assert process.stdout
        output = process.stdout.read()
        _, wait_status, resource_usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    *log_lines, json_line = output.decode().splitlines(keepends=True)
    sys.stdout.writelines(log_lines)  # for example, the reason that a step has no CUDA graph
    return {"peak_gigabytes": resource_usage.ru_maxrss * 1024 / 1e9, **json.loads(json_line)}


def add_data_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, default=os.environ.get("STUDY_DATA", "data"), help="the data directory")
    parser.add_argument("--generated", action="store_true", help="use random images and weights in both trainers")


@contextmanager
def prepare_data_directory(options: argparse.Namespace, task: str) -> Iterator[Path]:
    """Yield `--data`, or with `--generated`, a temporary directory of random images that also contains the cache."""
    if not options.generated:
        yield options.data
        return
    with tempfile.TemporaryDirectory() as directory:
        os.environ["STUDY_CACHE"] = str(Path(directory, "cache"))
        if task == "digits":
            write_digits(Path(directory))
        else:
            for domain in task.split(":"):
                write_office(Path(directory), domain)
        yield Path(directory)
