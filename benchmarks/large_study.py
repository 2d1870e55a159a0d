"""The driver's time on large searches of fake runs.

Planning a trial with 1,000 stored trials must take at most 0.1 s. Label-free scoring of 100 trials on 55,000 images
must take at most 60 s.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.fake_runs import run_fake_study
from benchmarks.generated import write_digits

MAX_PLANNING_SECONDS = 0.1
MAX_SCORING_SECONDS = 60


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["STUDY_CACHE"] = str(Path(directory, "cache"))
        job_seconds = run_fake_study(Path(directory, "search"), {"search": {"trials": 1050}})
        planning_seconds = statistics.quantiles(job_seconds[-60:], n=10)[-1]
        write_digits(Path(directory), 55_000, 100)
        label_free_study = {"target": "mnist", "search": {"trials": 100, "selection": "label_free"}}
        scoring_seconds = max(run_fake_study(Path(directory, "label_free"), label_free_study))
    print(f"Planning a trial with 1,000 stored trials (90th percentile): {planning_seconds:.3g} s")
    print(f"Scoring 100 three-seed trials on 55,000 images: {scoring_seconds:.3g} s")
    sys.exit(0 if planning_seconds <= MAX_PLANNING_SECONDS and scoring_seconds <= MAX_SCORING_SECONDS else 1)


if __name__ == "__main__":
    main()
