"""A run's report.html, and a comparison's tables and plots. All are built from a run's stored files."""

from typing import TYPE_CHECKING, Any

from gmmhm_fast.utils.lazy_names import import_name

if TYPE_CHECKING:
    from gmmhm_fast.report.page import write_report

__all__ = ["write_report"]


def __getattr__(name: str) -> Any:
    return import_name(__name__, {"write_report": "page"}, name)  # on first use, so that `tsne` imports no torch
