"""The Python API: one function per command. Invalid input raises `InputError`.

No function imports Ray in the calling process. Each imports its dependencies lazily, so that `import study` is fast.
"""

import warnings

from study.api.results import export, predict, report, status
from study.api.studies import cache, debug, dry_run, prepare, recipes, run, slurm

__all__ = ["cache", "debug", "dry_run", "export", "predict", "prepare", "recipes", "report", "run", "slurm", "status"]

# Optuna and timm import `tqdm.auto`, which warns in a notebook without ipywidgets. This package displays no tqdm bar.
warnings.filterwarnings("ignore", "IProgress not found", module="tqdm")
