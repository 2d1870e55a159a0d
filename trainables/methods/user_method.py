"""Loading and validation of a custom method (`method: file.py:Class`), and the version string of any method."""

import dataclasses
import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainables.code_analysis.training_code import SHARED_MODULES, get_edit_digest
from trainables.errors import InputError, format_suggestion
from trainables.methods.contract import Method
from trainables.training_recipe import OPTIMIZER_DEFAULTS
from trainables.user_code.file_access import explain_relative_paths
from trainables.user_code.method_code import UserCode, import_user_code
from trainables.user_code.migration import RENAMED_ATTRIBUTES
from trainables.user_code.module_lookup import is_installed
from trainables.user_code.recipe_fields import adopt_recipe_defaults


def read_custom_method(reference: str) -> tuple[str, UserCode]:
    """Return the class name and the source code that `reference`, a `file.py:Class`, names."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f"method is {reference}, but a custom method must be specified as file.py:Class")
    if not Path(file).is_file():
        raise InputError(f"method is {reference}, but there is no such file")
    with wrap_user_errors():
        return name, import_user_code(Path(file))


def load_custom_method(name: str, code: UserCode) -> type[Method]:
    with wrap_user_errors():
        module_globals = vars(code.import_entry_module())
        methods = {
            key: value for key, value in module_globals.items() if inspect.isclass(value) and issubclass(value, Method)
        }
        if name not in methods:
            hint = format_suggestion(name, methods) if methods and name not in module_globals else ""
            raise InputError(f"{code.entry} has no subclass of Method called {name}{hint}")
        method = methods[name]
        if not issubclass(
            method.Settings, tuple(base.Settings for base in method.__bases__ if issubclass(base, Method))
        ):
            raise InputError(f"{code.entry}: {name}.Settings should be a subclass of its parent's Settings")
        for settings in reversed(method.Settings.__mro__[:-1]):
            if "__dataclass_fields__" not in vars(settings):  # without the decorator, its fields would be ignored
                dataclasses.dataclass(frozen=True)(settings)
        for cls in (method, method.Settings):
            _check_renamed_overrides(cls, code.entry)
        adopt_recipe_defaults(method.Settings, code)
        _drop_defaults_of_other_optimizer(method)
        return method


def _drop_defaults_of_other_optimizer(method: type[Method]) -> None:
    """A method that changes its parent's optimizer must not inherit the parent's learning rates for data sets."""
    parent: Any = next(base for base in method.__mro__ if "data_set_defaults" in vars(base))
    optimizer = method.Settings.get_recipe_default("optimizer")
    if optimizer != getattr(parent, "Settings", method.Settings).get_recipe_default("optimizer"):
        method.data_set_defaults = {
            data_set: {name: value for name, value in defaults.items() if name not in OPTIMIZER_DEFAULTS[optimizer]}
            for data_set, defaults in method.data_set_defaults.items()
        }


def _check_renamed_overrides(cls: type, file_name: str) -> None:
    """Reject an override that has its name from release 0.1.0, because it would never be called."""
    for old_name, new_name in RENAMED_ATTRIBUTES.items():
        definition = getattr(cls, old_name, None)
        if not (inspect.isfunction(definition) or isinstance(definition, property)):
            continue
        defining_class = next((base for base in cls.__mro__ if new_name in vars(base)), None)
        if defining_class and defining_class.__module__.startswith("trainables."):
            raise InputError(
                f"{file_name}: {cls.__qualname__} defines {old_name}, which is now called {new_name}; rename it"
            )


def list_training_imports(method: type[Method], code: UserCode | None = None) -> list[str]:
    """Return the dotted names whose transitive imports are the code in this package that determines the results."""
    names = {*SHARED_MODULES, *(cls.__module__ for cls in method.__mro__), *(code.list_imports() if code else [])}
    return sorted(name for name in names if name.startswith("trainables."))


def get_version(method: type[Method], code: UserCode | None = None) -> str:
    """Return the built-in ancestors' versions, any edits to this package, and a custom method's versions or digest."""
    declared_versions = {cls: str(vars(cls)["version"]) for cls in method.__mro__ if "version" in vars(cls)}

    def join_versions(unnamed_class: type, *, is_built_in: bool) -> str:
        classes = [cls for cls in declared_versions if cls.__module__.startswith("trainables.") == is_built_in]
        return ",".join(
            declared_versions[cls] if cls is unnamed_class else f"{cls.__name__}={declared_versions[cls]}"
            for cls in classes
        )

    version = join_versions(Method, is_built_in=True)
    if edit_digest := get_edit_digest(*list_training_imports(method, code)):
        version += f"+{edit_digest}"
    if code is None:
        return version
    return f"{version}/{join_versions(method, is_built_in=False) if method in declared_versions else code.digest}"


@contextmanager
def wrap_user_errors() -> Iterator[None]:
    """Convert an exception in a custom method to a one-line InputError that names the file and line."""
    try:
        with explain_relative_paths():
            yield
    except InputError:
        raise
    except SyntaxError as error:
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [
            frame for frame in frames if Path(frame.filename).is_absolute() and not is_installed(Path(frame.filename))
        ]
        location = f"{user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else "the custom method"
        raise InputError(f"{location}: {type(error).__name__}: {error}") from error
