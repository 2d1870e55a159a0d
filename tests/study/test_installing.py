"""The installed package works without its source checkout."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEMO_OVERRIDES = ["steps=3", "seeds=1", "search.trials=2", "search.seeds=1"]


@pytest.mark.full
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_runs_demo(origin, tmp_path):
    source_copy, environment = tmp_path / "copy", tmp_path / "environment"
    shutil.copytree(ROOT, source_copy, ignore=shutil.ignore_patterns(".*", "results", "build", "*.egg-info", "tests"))
    if origin == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source_copy], check=True)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        for git_arguments in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test"):
            subprocess.run(["git", *git_arguments.split()], cwd=source_copy, check=True)
        package = f"git+file://{source_copy}"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin" / "pip", "install", "--no-deps", package], check=True)
    shutil.rmtree(source_copy)
    # Reuse this environment's dependencies. A path in a .pth file does not activate the checkout's editable install.
    (next(environment.glob("lib/*/site-packages")) / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    isolated_options = {
        "cwd": tmp_path,
        "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
    }
    package_path = subprocess.check_output(
        [environment / "bin" / "python", "-c", "import study; print(study.__file__)"], **isolated_options
    )
    assert package_path.startswith(bytes(environment))
    subprocess.run(
        [environment / "bin" / "study", "run", "demo", *(f"--set={assignment}" for assignment in DEMO_OVERRIDES)],
        check=True,
        **isolated_options,
    )
    assert "Sensitivity" in (tmp_path / "results" / "demo" / "report" / "index.html").read_text()
