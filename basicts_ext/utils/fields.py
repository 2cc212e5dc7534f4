"""Declares config fields, and validates their values with pydantic."""

import ast
from dataclasses import MISSING, Field, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from basicts_ext.errors import UserError

_KEYWORDS = {"true": True, "false": False, "none": None, "null": None}


def setting(default: Any, low: float | None = None, high: float | None = None, *, previous: Any = MISSING) -> Any:
    """Declare a config field whose value must lie in [`low`, `high`].

    A field that an earlier release lacked gives `previous`: the value that reproduces that release. It is assumed for
    stored models and runs that do not list the field.
    """
    metadata = {"range": (low, high)} | ({} if previous is MISSING else {"previous": previous})
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def get_previous_values(config: Any) -> dict[str, Any]:
    """Return the `previous` value of each field of `config` that declares one."""
    declared = fields(config) if is_dataclass(config) else ()
    return {each.name: each.metadata["previous"] for each in declared if "previous" in each.metadata}


def parse_assignments(assignments: list[str]) -> dict[str, str]:
    """Split KEY=VALUE strings. Values stay strings until their field's type is known."""
    settings = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise UserError(f"--set takes KEY=VALUE, such as lr=0.001, not '{assignment}'.")
        settings[key.strip()] = value.strip()
    return settings


def parse_field_value(declared: Field, value: Any) -> Any:
    """Convert `value`, or the literal that a string spells, to the type and range of the field `declared`."""
    from pydantic import ValidationError

    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    value = str(value) if isinstance(value, Path) else value
    literal = _parse_literal(value) if isinstance(value, str) else value
    items = literal if isinstance(literal, list | tuple) else [literal]
    annotation: Any = declared.type
    if type(declared.default) is int and annotation not in (int, float, Any, "typing.Any"):
        annotation = annotation | int  # some of BasicTS's annotations contradict their defaults
    adapter, errors = _get_adapter(annotation, *declared.metadata.get("range", (None, None))), []
    for candidate in (literal, value, tuple(items), list(items)):
        try:
            return adapter.validate_python(candidate, strict=True)
        except ValidationError as error:
            errors.append(error)
    reasons = dict.fromkeys(each["msg"].removeprefix("Input should be ") for each in errors[0].errors())
    raise UserError(f"{declared.name} must be {' or '.join(reasons)}, not {value!r}.")


@cache
def _get_adapter(annotation: Any, low: float | None, high: float | None) -> Any:
    import pydantic

    config = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    return pydantic.TypeAdapter(Annotated[annotation, pydantic.Field(ge=low, le=high)], config=config)


def _parse_literal(text: str) -> Any:
    try:
        return _KEYWORDS[text.lower()] if text.lower() in _KEYWORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
