"""Adapts the docstrings for the API reference. mkdocs.yml loads it."""

from typing import Any

import griffe


class RetitleExamples(griffe.Extension):
    """griffe formats `>>>` lines as code only under the title `Examples:`, and the docstrings write `Example:`."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
