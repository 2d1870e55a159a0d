"""Hyperparameter studies for universal and open-set domain adaptation.

Every command except `node` is a function of this package, and every figure is a function of `study.figures`.
"""

import importlib
from typing import TYPE_CHECKING

from study.api import cache, debug, dry_run, export, predict, prepare, recipes, report, run, slurm, status
from trainables.errors import InputError

__all__ = [
    "InputError",
    "cache",
    "debug",
    "dry_run",
    "export",
    "predict",
    "prepare",
    "recipes",
    "report",
    "run",
    "slurm",
    "status",
]


# These two import matplotlib, so they are imported on first use. A type checker must not see `__getattr__`, with which
# it would accept every misspelled name.
if TYPE_CHECKING:
    from study import figures as figures
    from study.reporting.report import Report as Report
else:

    def __getattr__(name: str) -> object:
        if name == "figures":
            return importlib.import_module("study.figures")
        if name == "Report":
            return importlib.import_module("study.reporting.report").Report
        raise AttributeError(f"module 'study' has no attribute {name!r}")
