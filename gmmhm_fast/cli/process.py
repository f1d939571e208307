"""Settings for the whole process, which a command may change and a library must not."""

import atexit
import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from glibc's malloc.h


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Hide torch's and timm's objects from the garbage collector, which would traverse them repeatedly."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # Frozen reference cycles outlive interpreter finalization, and Triton's nanobind reports them as leaks.
        atexit.register(gc.unfreeze)


@contextmanager
def skip_finalization() -> Iterator[None]:
    """If the block raises `SystemExit` with an integer code, end the process right after its `atexit` handlers.

    Finalization would spend about two seconds freeing the million objects that torch and timm create on import.
    Non-daemon threads are still joined, and every handler that is registered inside the block still runs.
    """
    exit_code = None

    @atexit.register  # handlers run in reverse order of registration, so this one follows those of the block
    def exit_process() -> None:
        if isinstance(exit_code, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_code)

    try:
        yield
    except SystemExit as system_exit:
        exit_code = system_exit.code
        raise


def disable_malloc_trimming() -> None:
    """Stop malloc from returning large blocks to the OS. Otherwise each CPU layer page-faults on its output."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(_TRIM_THRESHOLD, -1)
        mallopt(_MMAP_MAX, 0)
