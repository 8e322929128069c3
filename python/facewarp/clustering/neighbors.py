"""Exact k-nearest-neighbor search by cosine, in tiles, so that memory grows linearly with the number of faces."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from .._typing import Float32Array
from ..recognition.features import RowIndices
from ..recognition.scoring import QuantizedEmbeddings

type _Candidates = tuple[RowIndices, RowIndices, Float32Array]  # queries, neighbors and dot products

NEIGHBOR_COUNT = 4

_TILE_SIZE = 2048


def find_neighbors(
    embeddings: QuantizedEmbeddings, is_query: NDArray[np.bool_], thread_count: int
) -> tuple[RowIndices, Float32Array]:
    """Find each query's `NEIGHBOR_COUNT` nearest other rows.

    The dot products are integers below 2²⁴. They are exact in float32, so no BLAS or thread count changes the result.

    Parameters
    ----------
    embeddings : ndarray of shape (N, D), dtype int16
    is_query : ndarray of shape (N,), dtype bool
    thread_count : int

    Returns
    -------
    edges : ndarray of shape (n_edges, 2)
        The rows of a query and of a neighbor.
    dot_products : ndarray of shape (n_edges,), dtype float32
    """
    queries = np.flatnonzero(is_query)
    query_tiles, other_tiles = (
        [rows[start : start + _TILE_SIZE] for start in range(0, len(rows), _TILE_SIZE)]
        for rows in (queries, np.flatnonzero(~is_query))
    )
    top = _TopK(len(embeddings))

    def compute_products(rows: RowIndices, columns: RowIndices) -> Float32Array:
        return embeddings[rows].astype(np.float32) @ embeddings[columns].astype(np.float32).T

    def search_diagonal_tile(rows: RowIndices) -> _Candidates:
        np.fill_diagonal(products := compute_products(rows, rows), -np.inf)
        count = min(NEIGHBOR_COUNT, len(rows))
        offsets = np.argpartition(products, -count)[:, -count:]
        return np.repeat(rows, count), rows[offsets].ravel(), np.take_along_axis(products, offsets, 1).ravel()

    def search_tile(rows: RowIndices, columns: RowIndices) -> list[_Candidates]:
        products = compute_products(rows, columns)
        candidates = [_select_candidates(products, products > top.thresholds[rows, None], rows, columns)]
        if is_query[columns[0]]:  # the matrix is symmetric, so a tile serves its columns too
            neighbors, targets, values = _select_candidates(products, products > top.thresholds[columns], rows, columns)
            candidates.append((targets, neighbors, values))
        return candidates

    with threadpool_limits(1, "blas"), ThreadPoolExecutor(thread_count, "facewarp") as pool:
        top.insert(list(pool.map(search_diagonal_tile, query_tiles)))
        for index, rows in enumerate(query_tiles):
            results = pool.map(functools.partial(search_tile, rows), query_tiles[index + 1 :] + other_tiles)
            top.insert(list(itertools.chain.from_iterable(results)))
    rows, slots = np.nonzero(top.values > -np.inf)
    return np.column_stack([rows, top.indices[rows, slots]]), top.values[rows, slots]


def _select_candidates(
    products: Float32Array, mask: NDArray[np.bool_], rows: RowIndices, columns: RowIndices
) -> _Candidates:
    row_offsets, column_offsets = np.divmod(np.flatnonzero(mask), len(columns))
    return rows[row_offsets], columns[column_offsets], products[row_offsets, column_offsets]


class _TopK:
    """Each row's largest values so far, unordered, with their column indices. `thresholds` has the smallest."""

    def __init__(self, row_count: int) -> None:
        self.values = np.full((row_count, NEIGHBOR_COUNT), -np.inf, np.float32)
        self.indices = np.zeros((row_count, NEIGHBOR_COUNT), np.intp)
        self.thresholds = self.values[:, 0].copy()

    def insert(self, candidates: list[_Candidates]) -> None:
        if not candidates:
            return
        rows, columns, values = map(np.concatenate, zip(*candidates, strict=True))
        order = np.lexsort((-values, rows))
        ranks = np.arange(len(order)) - np.searchsorted(rows[order], rows[order])  # among the candidates of one row
        for rank in range(NEIGHBOR_COUNT):
            selected = order[ranks == rank]
            selected = selected[values[selected] > self.thresholds[rows[selected]]]
            targets = rows[selected]
            slots = self.values[targets].argmin(1)
            self.values[targets, slots] = values[selected]
            self.indices[targets, slots] = columns[selected]
            self.thresholds[targets] = self.values[targets].min(1)
