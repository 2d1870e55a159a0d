"""The wheel declares its type annotations, and mypy applies them to a user's script."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[3]
PACKAGES = ("analysis", "search_spaces", "study", "trainables")
USER_SCRIPT = """import study

report: study.Report = study.run({"source": "mnist", "seeds": range(2)})
reveal_type(study.report(report).table)
reveal_type(study.export(report))
reveal_type(study.figures.batch_size("results"))
study.run("demo", workers="two")
study.dryrun("demo")
"""
# Only the public signatures are checked, so the other imports are skipped for speed.
MYPY_CONFIG = """[mypy]
follow_imports = skip
follow_imports_for_stubs = True
[mypy-study,study.api.*,study.config.arguments.*,study.figures,study.reporting.report,analysis.tables,matplotlib.figure]
follow_imports = normal
[mypy-collections.*,os,pathlib]
follow_imports = normal
"""


def test_wheel_has_type_markers_and_mypy_checks_user_script(tmp_path):
    source, installation = tmp_path / "source", tmp_path / "installation"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build_code = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build_code], cwd=source, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {f"{package}/py.typed" for package in PACKAGES} <= set(wheel.namelist())
        wheel.extractall(installation)

    (tmp_path / "script.py").write_text(USER_SCRIPT)
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIG)
    # mypy treats PYTHONPATH as installed packages, whose annotations it ignores unless they have `py.typed`.
    output = subprocess.run(
        [sys.executable, "-m", "mypy", "script.py"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(installation)},
        capture_output=True,
        text=True,
    ).stdout
    revealed_types = [re.sub(r"\w+\.", "", name) for name in re.findall('Revealed type is "(.*)"', output)]
    assert revealed_types == ["Table", "list[Path]", "Figure"], output
    assert re.findall(r"script.py:(\d+): error: .*\[(.*)\]", output) == [("7", "arg-type"), ("8", "attr-defined")]
