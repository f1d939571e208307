"""Conversion and validation of one setting's value, with pydantic."""

import os
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter

from gmmhm_fast.config.settings import PATH_SETTINGS, SETTINGS, get_choices, get_value_type
from gmmhm_fast.utils.validation import check_choice


def validate_setting(name: str, value: Any) -> Any:
    """Convert `value`, which may be a string, to the type of the setting `name`, or raise `ValueError`."""
    default, keyword = SETTINGS[name].default, value.strip().lower() if isinstance(value, str) else None
    if default is None and (value is None or keyword == "auto"):
        return None
    if name == "verdicts" and isinstance(value, list | tuple):
        paths = tuple(dict.fromkeys(path for item in value if (path := validate_setting(name, item)) != "none"))
        return paths if len(paths) > 1 else next(iter(paths), "none")
    if name in ("noise", "verdicts", "weights", "features") and (value is None or keyword in ("none", default)):
        return keyword or "none"
    if choices := get_choices(name):
        value = next((choice for choice in choices if choice == (keyword or "").replace("_", "-")), value)
        check_choice(name, value, choices)
        return value
    adapter, expected = _create_adapter(name)
    try:
        value = adapter.validate_python(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} must be {expected}, not {value!r}") from None
    return os.path.abspath(os.path.expanduser(value)) if value and name in PATH_SETTINGS else value


@cache
def _create_adapter(name: str) -> tuple[TypeAdapter[Any], str]:
    """Return the validator of a setting, and a description of its valid values."""
    value_type, metadata = get_value_type(name), SETTINGS[name].metadata
    if value_type is bool:
        return TypeAdapter(bool), "true or false"
    if value_type is str or name == "verdicts":
        return TypeAdapter(Annotated[str, BeforeValidator(os.fspath)]), "text"
    if value_type == tuple[str, ...]:
        return TypeAdapter(Annotated[tuple[str, ...], BeforeValidator(_parse_names)]), "a list of names"
    minimum, maximum = metadata.get("ge", 0), metadata.get("le")
    noun, parse = ("a whole number", _parse_integer) if value_type is int else ("a number", _parse_number)
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    constraints = Field(ge=minimum, le=maximum, allow_inf_nan=False)
    annotation: Any = Annotated[value_type, constraints, BeforeValidator(parse)]
    return TypeAdapter(annotation), f"{noun} {bounds}"


def _parse_number(value: Any) -> float:
    if isinstance(value, bool):
        raise ValueError("a boolean is not a number")
    return float(value)


def _parse_integer(value: Any) -> float:
    if isinstance(value, str) and value.strip()[-4:-3] == ".":
        raise ValueError("10.000 is ten thousand in many locales, and must not be read as 10")
    return _parse_number(value)


def _parse_names(value: Any) -> list[str]:
    items = value.split(",") if isinstance(value, str) else value
    return [name for item in items if (name := str(item).strip())]
