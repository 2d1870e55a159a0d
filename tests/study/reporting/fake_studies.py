"""Studies whose runs return generated predictions, so that a report can be tested without training."""

from tests.studies import run_without_ray, write_study
from tests.synthetic import build_fake_run_function


def run_fake_study(directory, get_status=lambda spec: "complete", job_limit=None, **content):
    """Write a study file with `content` to `directory`, and run it with the output directory `directory/out`."""
    execute = build_fake_run_function(get_status)
    return run_without_ray(write_study(directory, **content), directory / "out", execute=execute, job_limit=job_limit)
