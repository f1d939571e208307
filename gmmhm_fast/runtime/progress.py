"""The interface through which a long job reports its progress."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


class Progress:
    """Receives progress events and ignores them. A subclass displays them.

    Example:
        >>> class PrintingProgress(Progress):
        ...     def log_message(self, text):
        ...         print(text)
        >>> Trainer(config, "run", progress=PrintingProgress()).fit()
    """

    def log_message(self, text: str) -> None:
        """Report a choice that the job made, or an input that it skipped."""

    def update_task(self, description: str, completed: int, total: int) -> None:
        """Report that `completed` of the `total` units of a task are finished."""

    def log_epoch(self, record: Mapping[str, Any], epoch_count: int) -> None:
        """Report an epoch's row of curves.csv, once its checkpoint is on disk. The checkpoint thread calls this."""

    def track_items[Item](self, description: str, items: Iterable[Item], total: int) -> Iterator[Item]:
        """Yield `items`, and call `update_task` after each."""
        for completed, item in enumerate(items, 1):
            yield item
            self.update_task(description, completed, total)
