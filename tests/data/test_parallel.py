import signal
import subprocess
import sys
import threading
import time

import pytest

from gmmhm_fast.data.parallel import prefetch_map


@pytest.mark.parametrize("item_count", [0, 2, 12])
def test_prefetch_map_keeps_order_and_advances_items_on_consumer_thread_within_bound(item_count):
    producer_threads, results = [], []

    def generate_items():
        for item in range(item_count):
            producer_threads.append(threading.current_thread())
            yield item

    def square_slowly(item):
        time.sleep(0.01 * (item % 2 == 0))  # later items finish first
        return item**2

    for result in prefetch_map(square_slowly, generate_items(), buffer_size=3):
        results.append(result)
        assert len(producer_threads) == min(len(results) + 3, item_count)
    assert results == [item**2 for item in range(item_count)]
    assert set(producer_threads) <= {threading.current_thread()}


def test_prefetch_map_worker_error_is_raised_at_its_position():
    results = prefetch_map(lambda item: 1 / item, [1, 0, 2], buffer_size=2)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_workers_exit_when_their_parent_is_killed():
    script = """import os, signal
from gmmhm_fast.data import parallel
parallel.get_cpu_count = lambda: 2
for _ in parallel.prefetch_map(abs, range(9), 2, use_processes=True):
    os.kill(os.getpid(), signal.SIGKILL)"""
    # `run` returns only when every process that inherited the pipes has exited.
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert result.returncode == -signal.SIGKILL
