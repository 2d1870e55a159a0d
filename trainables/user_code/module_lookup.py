"""Classification of modules as installed, or as user code: editable installs and other directories on `sys.path`."""

import sys
import sysconfig
from importlib.machinery import ModuleSpec
from pathlib import Path

from trainables.code_analysis.training_code import TRAINING_PACKAGES

PRODUCT_PACKAGES = ("study", "trainables", "analysis", "search_spaces")


def is_installed(path: Path) -> bool:
    """Return whether `path` belongs to the standard library, a site directory or uda-study."""
    product_root = Path(__file__).resolve().parents[2]
    directories = [Path(sysconfig.get_path("stdlib")).resolve(), *(product_root / name for name in PRODUCT_PACKAGES)]
    path = path.resolve()
    return bool({"site-packages", "dist-packages"} & {*path.parts}) or any(map(path.is_relative_to, directories))


def find_user_module(name: str) -> Path | None:
    """Return the .py file or package directory that `import name` would load, unless it is installed."""
    # The trainer and the method must share these libraries' classes, so they are never imported a second time.
    if name in (*TRAINING_PACKAGES, "trainables") or not (spec := _find_spec(name)):
        return None
    locations = [Path(location).absolute() for location in spec.submodule_search_locations or [spec.origin or ""]]
    if not locations[0].exists() or not (spec.submodule_search_locations or locations[0].suffix == ".py"):
        return None
    # `pip install --target` leaves .dist-info directories beside the packages, and an editable install does not.
    if any(is_installed(location) or any(location.parent.glob("*.dist-info/RECORD")) for location in locations):
        return None
    return locations[0].parent.resolve() / locations[0].name


def _find_spec(name: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this ignores `sys.modules`, which may have another module of that name."""
    return next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
