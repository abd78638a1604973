"""Lays columns of numbers and categories side by side as the matrix X, dense or sparse by its size in memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .schema import Column
from .values import Categories, Stored, Values

LEAST_SPARSE_BYTES = 2**22  # a smaller dense X does not repay loading SciPy
SPARSE_SAVING = 2  # a sparse entry takes longer to read, so X must shrink at least this much
BLOCK_ROWS = 2**13


def design_matrix(described: list[Column], values: Iterable[Values], rows: int, has_stored: bool = False) -> Any:
    """A category becomes one 0/1 column for each level but the first. `has_stored` keeps X sparse."""
    widths = [1 if column.levels is None else max(len(column.levels) - 1, 0) for column in described]
    starts = np.cumsum([0, *widths])
    parts = ((start, width, each) for start, width, each in zip(starts[:-1], widths, values, strict=True) if width)
    dense_bytes, slots = 8 * rows * int(starts[-1]), int(np.count_nonzero(widths))
    if has_stored:
        return _by_columns(parts, rows)
    if dense_bytes > max(LEAST_SPARSE_BYTES, SPARSE_SAVING * 12 * rows * slots):
        return _by_rows(list(parts), rows, int(starts[-1]))
    X = np.empty((rows, starts[-1]), order="F")
    for start, width, column in parts:
        if isinstance(column, Categories):
            np.equal(np.arange(1, width + 1)[:, None], column.codes, out=X.T[start : start + width])
        else:
            X[:, start] = column
    return X


def _by_rows(parts: list[tuple[int, int, Any]], rows: int, width: int) -> Any:
    """Each row stores one entry for each column of the table, which is a 0 for a baseline."""
    import scipy.sparse

    index = np.int32 if rows * len(parts) < 2**31 else np.int64
    columns, entries = np.empty((rows, len(parts)), index), np.empty((rows, len(parts)))
    for top in range(0, rows, BLOCK_ROWS):  # so that the strided writes stay in cache
        block = slice(top, top + BLOCK_ROWS)
        for slot, (start, _, column) in enumerate(parts):
            if isinstance(column, Categories):
                codes = column.codes[block]
                columns[block, slot], entries[block, slot] = np.maximum(codes, 1) + (int(start) - 1), codes > 0
            else:
                columns[block, slot], entries[block, slot] = start, column[block]
    row_starts = np.arange(rows + 1, dtype=index) * len(parts)
    return scipy.sparse.csr_array((entries.ravel(), columns.ravel(), row_starts), (rows, width))


def _by_columns(parts: Iterable[tuple[int, int, Any]], rows: int) -> Any:
    import scipy.sparse

    places, entries, width = [], [], 0
    for start, own_width, column in parts:
        if isinstance(column, Stored):
            held, offsets, values = column.rows, 0, column.values
        elif isinstance(column, Categories):
            held = np.flatnonzero(column.codes > 0)
            offsets, values = column.codes[held] - 1, np.ones(len(held))
        else:
            held, offsets, values = np.flatnonzero(column), 0, column[column != 0]
        places.append(np.stack([held, np.full(len(held), start) + offsets]))
        entries.append(values)
        width = start + own_width
    return scipy.sparse.csr_array((np.concatenate(entries, dtype=float), tuple(np.hstack(places))), (rows, width))
