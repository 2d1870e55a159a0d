"""Windows and macOS, as far as mocks on Linux can show."""

import ntpath
import os
import platform
import subprocess
import sys
import tarfile
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest

import study
from study.storage import relocation
from tests.study.storage.test_released_study import ARCHIVE
from trainables.runtime.platform_support import describe_platform_limits

# Removes the POSIX interfaces that Windows lacks, and makes a file access with the default encoding an error.
WINDOWS_SCRIPT = """
import os, platform, signal, sys, warnings
platform.system = lambda: "Windows"
for name in "SIGUSR1 SIGUSR2 SIGHUP SIGALRM SIGKILL SIGPIPE alarm setitimer pthread_sigmask".split():
    delattr(signal, name)
signal.Signals = [signal.SIGINT, signal.SIGTERM]
for name in "sched_getaffinity sysconf geteuid getpgid killpg statvfs fork".split():
    delattr(os, name)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "grp", "ray", "torch"]))
warnings.filterwarnings("error", category=EncodingWarning, module="study|analysis|trainables|search_spaces")

import study
from study.__main__ import main
for command in ("status results", "report results", "export results --predictions", "run stripes.yaml"):
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as error:
        print(f"{sys.argv[1]} exited with {error.code}")
study.figures.confusion("results").savefig("confusion.png")
"""


def test_study_is_read_without_posix_interfaces(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    process = subprocess.run(
        [sys.executable, "-X", "warn_default_encoding", "-c", WINDOWS_SCRIPT],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        encoding="cp1252",
    )
    assert [line for line in process.stdout.splitlines() if " exited with " in line] == [
        "status exited with 0",
        "report exited with 0",
        "export exited with 0",
        "run exited with 2",
    ], process.stderr
    assert "cannot be run on Windows; use WSL 2" in process.stderr
    assert (tmp_path / "results" / "report" / "index.html").exists()
    assert (tmp_path / "confusion.png").exists(), process.stderr


def test_stored_posix_path_is_relocated_on_windows(monkeypatch):
    expected = r"C:\Users\me\project\paper.csv"
    monkeypatch.setattr(relocation, "os", SimpleNamespace(path=ntpath, sep="\\"))
    monkeypatch.setattr(relocation, "is_present", lambda path: str(path) == expected)
    moved = relocation.Relocation(PureWindowsPath("/home/me/results"), PureWindowsPath(r"C:\Users\me\project\results"))
    assert moved.resolve_path("/home/me/paper.csv") == expected
    assert moved.resolve_path("/home/me/missing.csv") == "/home/me/missing.csv"


def test_training_states_platform_support(monkeypatch):
    assert describe_platform_limits() is None
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert "Apple's GPU (MPS) is not used" in describe_platform_limits()
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(study.InputError, match="use WSL 2"):
        study.run("demo")
