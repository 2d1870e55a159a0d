"""Validates study-file values with pydantic, and converts its errors to `InputError` messages."""

import json
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, Self, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from study.config.yaml_io import format_inline_yaml
from trainables.errors import InputError, format_suggestion

PYDANTIC_CONFIG = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

# The end of "KEY is VALUE, but it should ...", by pydantic error type. The fields come from the error's `ctx`.
REQUIREMENT_TEMPLATES = {
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "be a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "be a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "be a boolean"),
    **dict.fromkeys(("dict_type", "model_type"), "be a block of keys"),
    **dict.fromkeys(("literal_error", "enum"), "be {expected}"),
    "string_type": "be a string",
    "list_type": "be a list",
    "finite_number": "be a finite number",
    "greater_than": "be greater than {gt}",
    "greater_than_equal": "be greater than or equal to {ge}",
    "less_than": "be less than {lt}",
    "less_than_equal": "be less than or equal to {le}",
    "too_short": "have {min_length} or more items",
    "too_long": "have at most {max_length} items, not {actual_length}",
}


class BaseConfig(BaseModel):
    """The base class of the study file's blocks. It rejects unknown keys, and a null value takes the default."""

    model_config = PYDANTIC_CONFIG

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        for key in content:
            if key not in cls.model_fields:
                raise ValueError(f"has no key {key}{format_suggestion(key, cls.model_fields)}")
        return {key: value for key, value in content.items() if value is not None}

    @classmethod
    def from_mapping(cls, content: Mapping[str, Any]) -> Self:
        """Validate `content`, and raise `InputError` for its first invalid value."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise _convert_validation_error(error) from error


@cache
def get_field_names(settings_class: type) -> frozenset[str]:
    return frozenset(field.name for field in fields(settings_class))


def get_setting_bounds(settings_class: type, name: str) -> dict[str, Any]:
    """Return the limits that the field `name` declares, by the keys `gt`, `ge`, `lt` and `le`."""
    return dict(next(field for field in fields(settings_class) if field.name == name).metadata.get("bounds", {}))


def validate_settings(settings_class: type, raw_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated values of the `raw_settings` that the dataclass `settings_class` declares."""
    return {
        name: validate_setting(settings_class, name, value)
        for name, value in raw_settings.items()
        if name in get_field_names(settings_class)
    }


def validate_setting(settings_class: Any, name: str, value: Any) -> Any:
    """Convert `value` to the type of the field `name` of the dataclass `settings_class`, and check its bounds."""
    adapter, accepts_booleans = _build_type_adapter(settings_class, name)
    if (bounds := settings_class.__dataclass_fields__[name].metadata.get("per_channel")) is not None:
        return _check_channel_values(name, value, bounds)
    if name == "source" and isinstance(value, list | tuple | dict):
        return _check_pooled_sources(value)
    if isinstance(value, list):
        advice = "write it as {shared: [...]}" if name == "classes" else "to try several, put it under grid"
        raise InputError(f"{name} is {format_inline_yaml(value)}, but it takes one value; {advice}")
    if isinstance(value, bool) and not accepts_booleans:
        raise InputError(f"{name} is {format_inline_yaml(value)}, but it is not a boolean setting")
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise _convert_validation_error(error, name) from error


def _check_pooled_sources(sources: Any) -> str | tuple[str, ...]:
    """Return the sources in sorted order, or the only one."""
    if isinstance(sources, dict) or not sources or not all(isinstance(source, str) for source in sources):
        raise InputError(
            f"source is {format_inline_yaml(sources)}, but it should be one domain, or a list of domains to pool"
        )
    for source in sources:
        if sources.count(source) > 1:
            raise InputError(f"source lists {source} twice; remove one of them")
    return tuple(sorted(sources)) if len(sources) > 1 else str(sources[0])


def _check_channel_values(name: str, value: Any, bounds: Mapping[str, Any]) -> str:
    """Return the values of the three channels as a JSON list. A single number applies to all three."""
    values = value.strip("[]() ").split(",") if isinstance(value, str) else value
    if not isinstance(values, list):
        values = [values]
    if len(values) not in (1, 3):
        raise InputError(
            f"{name} is {format_inline_yaml(value)}, but it should be a list of three numbers, for red, green and blue"
        )
    adapter = TypeAdapter[float](Annotated[float, Field(ge=0, le=1), Field(**bounds)], config=PYDANTIC_CONFIG)
    try:
        numbers = [adapter.validate_python(item) for item in values]
    except ValidationError as error:
        raise _convert_validation_error(error, name) from error
    return json.dumps(numbers if len(numbers) == 3 else numbers * 3)


@cache
def _build_type_adapter(settings_class: type, name: str) -> tuple[TypeAdapter[Any], bool]:
    """Return the validator of the field `name`, and whether the field accepts booleans."""
    annotation: Any = get_type_hints(settings_class)[name]
    bounds = get_setting_bounds(settings_class, name)
    adapter: TypeAdapter[Any] = TypeAdapter(Annotated[annotation, Field(**bounds)], config=PYDANTIC_CONFIG)
    return adapter, bool in (annotation, *get_args(annotation))


def _convert_validation_error(error: ValidationError, setting_name: str | None = None) -> InputError:
    """Describe the first error. `setting_name` is the key of the validated value, if that was a single setting."""
    details = error.errors()[0]
    key_parts = [setting_name] if setting_name else []
    if setting_name in (None, "classes"):  # for any other setting, `loc` only names a member of a union type
        key_parts += [part for part in details["loc"] if isinstance(part, str)]
    key = ".".join(key_parts)
    if details["type"] == "value_error":
        return InputError(f"{key} {details['ctx']['error']}".strip())
    if details["type"] == "missing":
        return InputError(f"{key} is missing")
    value = format_inline_yaml(details["input"])
    if details["type"] not in REQUIREMENT_TEMPLATES:  # a custom method's setting may have any type
        return InputError(f"{key} is {value}, which is invalid: {details['msg']}")
    if setting_name and details["type"].startswith("float") and (last := error.errors()[-1])["type"] == "literal_error":
        return InputError(f"{key} is {value}, but it should be a number, {last['ctx']['expected']}")
    context = {name: _format_context_value(item) for name, item in details.get("ctx", {}).items()}
    return InputError(f"{key} is {value}, but it should {REQUIREMENT_TEMPLATES[details['type']].format(**context)}")


def _format_context_value(value: object) -> str:
    """Pydantic converts the bounds of a float field to floats, so `gt=0` would print as 0.0."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
