"""Argument checks."""

from collections.abc import Collection


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise a ValueError that names the parameter `name` and lists `choices`, unless `value` is among them.

    Example:
        >>> check_choice("reduction", "max", ("mean", "sum"))
        Traceback (most recent call last):
        ValueError: reduction must be one of mean, sum, not 'max'
    """
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
