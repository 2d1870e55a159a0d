"""Time to scan and cache 40,000 JPEG files, compared with 4,000.

The larger set must take at most 11 times as long, and peak memory must stay below a tenth of its decoded size. With
`--baseline`, it must also take at most half as long as in another checkout, which runs its own copy of this benchmark.
"""

import argparse
import io
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from trainables.data.image_directory import load_directory_domain
from trainables.data.images.image_cache import cache_images
from trainables.storage.cache import clear_cache

IMAGE_SIZE = 256
SMALL_COUNT, LARGE_COUNT = 4_000, 40_000
MAX_TIME_RATIO = 11
MAX_BASELINE_RATIO = 0.5


def write_photos(root: Path, image_count: int) -> None:
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((400, 300), Image.Resampling.BICUBIC).save(jpeg := io.BytesIO(), "JPEG")
    for index in range(image_count):
        (class_directory := root / f"class{index % 20}").mkdir(parents=True, exist_ok=True)
        # Trailing bytes, which decoders ignore, give each file a distinct digest.
        (class_directory / f"{index}.jpg").write_bytes(jpeg.getvalue() + str(index).encode())


def measure_caching_seconds(root: Path) -> float:
    clear_cache()
    start_time = time.perf_counter()
    cache_images(load_directory_domain(root.name, root), IMAGE_SIZE)
    return time.perf_counter() - start_time


def measure_baseline_seconds(checkout: Path) -> float:
    """Return the time of the large set in `checkout`. It is the second time that every version prints."""
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    command = [sys.executable, "-P", "-m", "benchmarks.caching"]
    # Exit status 1 only means that the baseline missed its own limits.
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False).stdout
    if len(times := re.findall(r"([\d.]+) s\b", output)) < 2:
        sys.exit(f"benchmarks.caching printed no times in {checkout}")
    return float(times[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="the directory of another checkout")
    baseline = parser.parse_args().baseline
    if baseline and not (baseline / "benchmarks" / "caching.py").is_file():
        parser.error(f"--baseline is {baseline}, which has no benchmarks/caching.py")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["STUDY_CACHE"] = str(Path(directory, "cache"))
        write_photos(small_root := Path(directory, "small"), SMALL_COUNT)
        write_photos(large_root := Path(directory, "large"), LARGE_COUNT)
        # The small set is timed before and after the large one, to average out drift.
        first_small_seconds = measure_caching_seconds(small_root)
        large_seconds = measure_caching_seconds(large_root)
        small_seconds = statistics.fmean([first_small_seconds, measure_caching_seconds(small_root)])
    time_ratio = large_seconds / small_seconds
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    decoded_bytes = LARGE_COUNT * IMAGE_SIZE**2 * 3
    print(f"{SMALL_COUNT:,} files: {small_seconds:.1f} s; {LARGE_COUNT:,}: {large_seconds:.1f} s ({time_ratio:.1f}×)")
    print(f"Peak memory {peak_bytes / 1e6:.0f} MB, for {decoded_bytes / 1e6:.0f} MB of decoded images")
    is_within_limits = time_ratio <= MAX_TIME_RATIO and peak_bytes < decoded_bytes / 10
    if baseline:
        baseline_seconds = measure_baseline_seconds(baseline)
        baseline_ratio = large_seconds / baseline_seconds
        print(f"Baseline: {baseline_seconds:.1f} s; ratio {baseline_ratio:.2f} (at most {MAX_BASELINE_RATIO})")
        is_within_limits &= baseline_ratio <= MAX_BASELINE_RATIO
    sys.exit(0 if is_within_limits else 1)


if __name__ == "__main__":
    main()
