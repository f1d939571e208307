"""Ordered parallelism with bounded memory.

These are `os.process_cpu_count` and `Executor.map(buffersize=)`, neither of which exists in Python 3.12.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import islice


def get_cpu_count() -> int:
    """Return the number of CPUs available to this process. Unlike torch's thread count, torchrun does not set it."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1  # macOS


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int, use_processes: bool = False
) -> Iterator[Result]:
    """Yield `function(item)` in input order, computed on worker threads at most `buffer_size` items in advance.

    `items` is advanced on the consumer's thread, so it may make CUDA calls. `use_processes` selects worker processes
    where they can help, for which `function`, its items and its results must be picklable.
    """
    with _create_executor(min(buffer_size, get_cpu_count()), use_processes) as executor:
        futures = (executor.submit(function, item) for item in items)
        pending = deque(islice(futures, buffer_size))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()


def _create_executor(worker_count: int, use_processes: bool) -> Executor:
    if not use_processes or worker_count == 1 or multiprocessing.current_process().daemon:  # a daemon has no children
        return ThreadPoolExecutor(worker_count)
    # The standard library's pool either forks torch's threads, or runs the user's script again in each worker.
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(worker_count, initializer=initialize_worker, initargs=(os.getpid(),))


def initialize_worker(parent_id: int) -> None:
    """Leave Ctrl-C to the parent, and exit if it is killed: the worker would wait on its queue forever."""

    def exit_without_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_without_parent, daemon=True).start()
