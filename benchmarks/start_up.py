"""Time from `study run` to the first step, on MNIST → SVHN with a populated cache, beside another checkout's.

It must be at most half of the time of `--baseline`, a checkout of release 0.1.0.
"""

import argparse
import compileall
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECIPE = "search_contrastive"
MAX_RATIO = 0.5
PACKAGES = ("study", "trainables", "analysis", "search_spaces")
MARKER_VARIABLE = "FIRST_STEP_PATH"
# Every Python process of a study imports this as `sitecustomize`. It creates a file after a backward pass, so the
# signal depends on neither version's way of reporting progress.
STEP_PROBE = f"""
import os, sys

class BackwardProbe:
    is_installed = False

    def find_spec(self, *arguments):
        autograd = sys.modules.get("torch.autograd")
        if not self.is_installed and (backward := getattr(autograd, "backward", None)):
            def record_backward(*arguments, **options):
                backward(*arguments, **options)
                open(os.environ["{MARKER_VARIABLE}"], "w").close()

            self.is_installed, autograd.backward = True, record_backward

sys.meta_path.insert(0, BackwardProbe())
"""


def install_checkout(checkout: Path, directory: Path) -> dict[str, str]:
    """Copy and compile the packages, as pip would. Return an environment that imports them, with a separate cache."""
    for name in PACKAGES:
        shutil.copytree(checkout / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    (directory / "sitecustomize.py").write_text(STEP_PROBE)
    compileall.compile_dir(directory, quiet=1)
    paths = {"PYTHONPATH": directory, "STUDY_CACHE": directory / "cache", MARKER_VARIABLE: directory / "first_step"}
    return os.environ | {name: str(path) for name, path in paths.items()}


def build_command(backbone: str, option: str) -> list[str]:
    return [sys.executable, "-P", "-m", "study", "run", RECIPE, f"--set=backbone={backbone}", option]


def measure_start_up_seconds(backbone: str, environment: dict[str, str]) -> float:
    (marker_path := Path(environment[MARKER_VARIABLE])).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        command, start_time = build_command(backbone, f"--out={directory}/study"), time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver:
            while not marker_path.exists():
                if driver.poll() is not None:
                    raise subprocess.CalledProcessError(driver.returncode, command)
                time.sleep(0.02)
            seconds = time.perf_counter() - start_time
            driver.send_signal(signal.SIGINT)
    return seconds


def format_seconds(seconds: tuple[float, ...]) -> str:
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, required=True, help="the directory of the other checkout")
    parser.add_argument("--backbones", nargs="+", default=["resnet18", "resnet50"])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as directory:
        environments = (
            install_checkout(arguments.baseline, Path(directory, "baseline")),
            install_checkout(Path(__file__).parents[1], Path(directory, "current")),
        )
        for backbone in arguments.backbones:
            for environment in environments:
                subprocess.run(build_command(backbone, "--prepare"), env=environment, check=True, capture_output=True)
            pairs = [
                [measure_start_up_seconds(backbone, environment) for environment in environments]
                for _ in range(arguments.repeats)
            ]
            baseline, current = zip(*pairs, strict=True)
            ratios.append(statistics.median(current) / statistics.median(baseline))
            print(f"{backbone}: {format_seconds(current)}, baseline {format_seconds(baseline)}, ratio {ratios[-1]:.2f}")
    sys.exit(0 if max(ratios) <= MAX_RATIO else 1)


if __name__ == "__main__":
    main()
