"""Latency of each command on studies of 12, 120 and 10,080 fake runs, from the shell and from a warm Python process.

`report` must take at most 30 s, and `status` and `--help` at most 1 s. With `--baseline`, a checkout of release 0.1.0
is timed in turn with this one, each on studies that it wrote itself, and the shell's ratios must meet `MAX_RATIOS`.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

MAX_SECONDS = {"report": 30, "status": 1, "help": 1}
MAX_RATIOS = {("small", "dry-run"): 1 / 3, ("small", "run"): 1 / 3, ("large", "report"): 1 / 2}
SMALL_GRID = {"method": ["dance", "dance_contrastive"], "batch_size": [18, 36]}
MEDIUM_GRID = SMALL_GRID | {"tau": np.geomspace(0.02, 0.5, 10).round(4).tolist()}
LARGE_GRID = SMALL_GRID | {
    "setting": ["closed", "open"],
    "batch_size": [18, 36, 72, 144],
    "tau": np.geomspace(0.02, 0.5, 14).round(4).tolist(),
    "lambda2": np.geomspace(0.005, 1, 15).round(4).tolist(),
}
GRIDS = {"small": SMALL_GRID, "medium": MEDIUM_GRID, "large": LARGE_GRID}
IMAGE_COUNTS = {"small": 10, "medium": 100, "large": 2000}  # for `predict`
PACKAGES = ("study", "trainables", "analysis", "search_spaces", "benchmarks")

WRITE_STUDY_SCRIPT = """
import json, pathlib, sys
if pathlib.Path("benchmarks/fake_runs.py").exists():
    from benchmarks.fake_runs import run_fake_study
else:  # release 0.1.0
    from benchmarks.made_up import made_up_study as run_fake_study
run_fake_study(pathlib.Path(sys.argv[1]), json.loads(sys.argv[2]))
"""
# It prints the time of the last call. The earlier one imports the libraries.
TIME_CALL_SCRIPT = """
import sys, time, study
for call in sys.argv[1:]:
    start_time = time.perf_counter()
    exec(call)
print(time.perf_counter() - start_time)
"""


class Command(NamedTuple):
    """One row of the table."""

    arguments: list[str]
    call: str  # the equivalent Python statement
    deletes_report: bool = False  # before each timing, so that every file is drawn and written


def build_commands(root: Path, size: str) -> dict[str, Command]:
    """Return the commands on the study of `size` in `root`, by row name."""
    directory, labels = str(root / size), str(root / "labels.csv")
    model, images = str(root / "model" / "best" / "best.safetensors"), str(root / f"{size}_images")
    return {
        "dry-run": Command(["run", directory, "--dry-run"], f"study.dry_run({directory!r})"),
        "report": Command(["report", directory], f"study.report({directory!r})", deletes_report=True),
        "run-without-report": Command(["run", directory], f"study.run({directory!r})", deletes_report=True),
        "run": Command(["run", directory], f"study.run({directory!r})"),
        "status": Command(["status", directory], f"study.status({directory!r})"),
        "export": Command(["export", directory], f"study.export({directory!r})"),
        "predict": Command(
            ["predict", model, images, "--out", labels], f"study.predict({model!r}, {images!r}, out={labels!r})"
        ),
        "slurm": Command(["slurm", directory], f"study.slurm({directory!r})"),
        "recipes": Command(["recipes"], "study.recipes()"),
        "cache": Command(["cache"], "study.cache()"),
        "help": Command(["--help"], "help(study)"),
    }


@dataclass(frozen=True)
class Checkout:
    """A directory with a copy of one version of the code, and with that version's studies and cache."""

    root: Path

    @property
    def source_directory(self) -> Path:
        return self.root / "source"

    def install_packages(self, repository: Path) -> None:
        """Copy and compile the code, as pip does, so that no version's time depends on its `__pycache__`."""
        shutil.rmtree(self.source_directory, ignore_errors=True)
        for name in PACKAGES:
            shutil.copytree(repository / name, self.source_directory / name)
        compileall.compile_dir(self.source_directory, quiet=1)

    def run_python(self, *arguments: str) -> str:
        """Return the standard output."""
        environment = os.environ | {"PYTHONPATH": str(self.source_directory), "STUDY_CACHE": str(self.root / "cache")}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=self.source_directory, env=environment, text=True)

    def write_inputs(self, rows: list[tuple[str, str]]) -> None:
        """Write the studies, images and model that `rows` need, unless they exist."""
        for size in dict.fromkeys(["small", *(size for size, _ in rows)]):
            self._write_study(size, {"grid": GRIDS[size]})
            if any(name == "predict" for _, name in rows):
                write_images(self.root / f"{size}_images", IMAGE_COUNTS[size])
        if any(name == "predict" for _, name in rows):
            self._write_study("model", {})
            self.run_python("-m", "study", "export", str(self.root / "model"), "--model")

    def time_command(self, size: str, name: str, interface: str) -> float:
        command = build_commands(self.root, size)[name]
        if name == "run":  # the timed command repeats this one
            self.run_python("-m", "study", *command.arguments)
        report_directory = self.root / size / "report"
        if interface == "Python":
            warm_up_call = build_commands(self.root, "small")[name].call
            if command.deletes_report:
                warm_up_call += f"; import shutil; shutil.rmtree({str(report_directory)!r}, ignore_errors=True)"
            return float(self.run_python("-c", TIME_CALL_SCRIPT, warm_up_call, command.call).splitlines()[-1])
        if command.deletes_report:
            shutil.rmtree(report_directory, ignore_errors=True)
        start_time = time.perf_counter()
        self.run_python("-m", "study", *command.arguments)
        return time.perf_counter() - start_time

    def _write_study(self, name: str, content: dict[str, Any]) -> None:
        if not (self.root / name).exists():
            self.run_python("-c", WRITE_STUDY_SCRIPT, str(self.root / name), json.dumps(content))


def write_images(directory: Path, image_count: int) -> None:
    directory.mkdir(exist_ok=True)
    images = np.random.default_rng(0).integers(256, size=(image_count, 32, 32, 3), dtype=np.uint8)
    for index, pixels in enumerate(images):
        Image.fromarray(pixels).save(directory / f"{index}.png")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="the directory of another checkout")
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=list(build_commands(Path(), "")),
        help="default: all, or with --baseline those that have a target ratio",
    )
    parser.add_argument("--sizes", nargs="+", choices=list(GRIDS), default=["small", "large"])
    parser.add_argument("--python", action="store_true", help="also time the Python functions")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many timings")
    parser.add_argument("--directory", type=Path, help="retain the studies here, and reuse those that exist")
    return parser.parse_args()


def list_missed_targets(table: pd.DataFrame) -> list[str]:
    messages = []
    for row in table.to_dict("records"):
        size, name, interface = row["size"], row["command"], row["interface"]
        if row["seconds"] > MAX_SECONDS.get(name, np.inf):
            messages.append(f"{name} ({size}, {interface}) takes more than {MAX_SECONDS[name]} s.")
        if interface == "shell" and row.get("ratio", 0) > MAX_RATIOS.get((size, name), np.inf):
            messages.append(f"{name} ({size}) has a ratio above {MAX_RATIOS[size, name]:.2f}.")
    return messages


def main() -> None:
    arguments, records = parse_arguments(), []
    rows = list(product(arguments.sizes, arguments.rows or build_commands(Path(), "")))
    if arguments.baseline and not arguments.rows:
        rows = [row for row in rows if row in MAX_RATIOS]
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = (arguments.directory or Path(temporary_directory)).absolute()
        checkouts = {"seconds": Checkout(root / "current")}
        checkouts["seconds"].install_packages(Path(__file__).parent.parent)
        if arguments.baseline:
            checkouts["baseline"] = Checkout(root / "baseline")
            checkouts["baseline"].install_packages(arguments.baseline)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda checkout: checkout.write_inputs(rows), checkouts.values()))
        for (size, name), interface in product(rows, ["shell", "Python"] if arguments.python else ["shell"]):
            timings = [
                {column: checkout.time_command(size, name, interface) for column, checkout in checkouts.items()}
                for _ in range(arguments.repeats)
            ]
            medians = {column: statistics.median(timing[column] for timing in timings) for column in checkouts}
            records.append({"size": size, "command": name, "interface": interface} | medians)
    table = pd.DataFrame(records)
    if arguments.baseline:
        table["ratio"] = table["seconds"] / table["baseline"]
    messages = list_missed_targets(table)
    print("\n".join([table.round(2).to_string(index=False), *messages]))
    sys.exit(1 if messages else 0)


if __name__ == "__main__":
    main()
