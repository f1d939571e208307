"""Package attributes that are imported on first use."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any


def import_name(package: str, module_by_name: Mapping[str, str], name: str) -> Any:
    """Implement `package.__getattr__`. `module_by_name` has the submodule that defines each name."""
    if name not in module_by_name:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(import_module(f"{package}.{module_by_name[name]}"), name)
