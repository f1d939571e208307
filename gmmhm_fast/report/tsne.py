"""t-SNE, and a worker process for it. Importing scikit-learn takes as long as importing torch, so the two overlap."""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


def compute_tsne(features: "np.ndarray") -> "np.ndarray":
    """Embed principal components [N, K] as points [N, 2], deterministically."""
    import numpy as np

    if len(features) < 4 or not np.ptp(features, axis=0).any():
        return np.pad(features, ((0, 0), (0, 2)))[:, :2]  # rank <= 2, so the first two components are exact
    from sklearn.manifold import TSNE

    perplexity = min(30, (len(features) - 1) / 3)
    return TSNE(perplexity=perplexity, max_iter=500, angle=0.8, random_state=0).fit_transform(features)


@contextmanager
def start_tsne_worker() -> Iterator[Executor | None]:
    """Yield an executor that is importing scikit-learn, or None if a fork is unsafe: NumPy's import starts threads."""
    if sys.platform != "linux" or "numpy" in sys.modules:
        yield None
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        executor.submit(_prepare_worker, os.getpid())
        yield executor


def _prepare_worker(parent_id: int) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # further threads would spin beside the parent's import
    from gmmhm_fast.data.parallel import initialize_worker

    initialize_worker(parent_id)
    import_module("sklearn.manifold")
