"""Interpretation of a custom method's settings that are named like those of the training recipe.

Release 0.1.0 had no recipe settings, so a method may have a `weight_decay` or `warmup_steps` that it applies itself.
Such a setting remains the method's. One that the method's code never reads is a new default for the recipe.
"""

import ast
import inspect
from dataclasses import fields
from typing import Any, get_args

from trainables.errors import InputError
from trainables.settings import TrainingSettings
from trainables.training_recipe import RECIPE_NAMES
from trainables.user_code.method_code import UserCode


def adopt_recipe_defaults(method_settings: type[TrainingSettings], code: UserCode) -> None:
    """Turn each recipe field that `code` redeclares and never reads into one that `override_default` would declare."""
    nodes = [node for text in code.sources.values() for node in ast.walk(ast.parse(text))]
    # A base class in an installed package is not in `code`, and may read its own settings.
    declared_names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names = declared_names.intersection(RECIPE_NAMES) - _list_read_names(nodes)
    for settings_class in method_settings.__mro__:
        if issubclass(settings_class, TrainingSettings):
            for name in names.intersection(vars(settings_class)):
                if not settings_class.is_recipe_setting(name):
                    _adopt_field(settings_class, name, code.entry)


def _list_read_names(nodes: list[ast.AST]) -> set[object]:
    """Return the names that may be read from a `Settings`: as attributes, or as in `getattr` and `asdict(...)[...]`."""
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    # Settings are frozen, so an assigned attribute, such as a GAN's `self.optimizer`, belongs to another object.
    assigned = {ast.unparse(node) for node in attributes if isinstance(node.ctx, ast.Store)}
    keys = [node.slice for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)]
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("getattr", "attrgetter", ".get")):
            keys += node.args
    names: set[object] = {node.attr for node in attributes if ast.unparse(node) not in assigned}
    return names | {key.value for key in keys if isinstance(key, ast.Constant)}


def _adopt_field(settings_class: type[TrainingSettings], name: str, file_name: str) -> None:
    custom_field, recipe_field = settings_class.__dataclass_fields__[name], TrainingSettings.__dataclass_fields__[name]
    prefix = f"{file_name}: {settings_class.__qualname__} sets {name} to {custom_field.default!r}"
    if custom_field not in fields(settings_class):
        raise InputError(f"{prefix}, but it needs a type annotation to be the default of that setting")
    if isinstance(recipe_field.default, str):
        if custom_field.default not in (choices := get_args(recipe_field.type)):
            raise InputError(f"{prefix}, but it should be one of {', '.join(choices)}")
    elif not isinstance(custom_field.default, int | float) or not custom_field.default >= 0:
        raise InputError(f"{prefix}, but it should be a number greater than or equal to 0")
    metadata: Any = recipe_field.metadata | {key: item for key, item in custom_field.metadata.items() if item}
    custom_field.metadata = metadata
    settings_class.__annotations__ = inspect.get_annotations(settings_class) | {name: recipe_field.type}
