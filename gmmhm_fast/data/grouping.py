"""Lookup and grouping of rows by key."""

import numpy as np

from gmmhm_fast.utils.arrays import factorize


def find_indices(values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return int64 [Q]: the index of each of `queries` in `values`, or -1 if it is absent."""
    if not len(values):
        return np.full(len(queries), -1)
    order = np.argsort(values, kind="stable")
    indices = order[np.searchsorted(values[order], queries).clip(max=len(values) - 1)]
    return np.where(values[indices] == queries, indices, -1)


def compute_component_ids(row_count: int, *key_columns: np.ndarray, pairs: np.ndarray | None = None) -> np.ndarray:
    """Return int64 [row_count]: the connected components of the rows, numbered in order of first appearance.

    Args:
        row_count: N.
        key_columns: [N] each. Rows with an equal key are connected, unless it is 0 or "".
        pairs: [P, 2], further connected rows.
    """
    from scipy.sparse import coo_array  # slow to import, and not needed for prediction
    from scipy.sparse.csgraph import connected_components

    edge_lists = [np.zeros((0, 2), np.int64) if pairs is None else pairs]
    for keys in key_columns:
        rows = np.flatnonzero(keys.astype(bool))
        codes = factorize(keys[rows])[0]
        edge_lists.append(np.stack([rows, rows[np.unique(codes, return_index=True)[1]][codes]], axis=1))
    edges = np.concatenate(edge_lists, dtype=np.int32).T
    graph = coo_array((np.ones(edges.shape[1], bool), edges), shape=(row_count, row_count))
    return factorize(connected_components(graph, directed=False)[1])[0]
