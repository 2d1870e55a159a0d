"""Time and score of the `demo` recipe, starting from an empty cache.

It must take at most 60 s on two cores, and its best tuned H-score on the target's test part must be at least 59.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import study

MAX_SECONDS = 60
MIN_H_SCORE = 59


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["STUDY_CACHE"] = str(Path(directory, "cache"))
        start_time = time.perf_counter()
        summary = study.run("demo", out=Path(directory, "demo")).summary
        seconds = time.perf_counter() - start_time
    h_score = summary.loc[summary["phase"] == "confirm", "test_h_score_mean"].max()
    print(f"{seconds:.0f} s, best tuned H-score {h_score:.1f}")
    sys.exit(0 if seconds <= MAX_SECONDS and h_score >= MIN_H_SCORE else 1)


if __name__ == "__main__":
    main()
