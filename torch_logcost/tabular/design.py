"""Lays columns of numbers and categories side by side as the matrix X."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from .columns import Categories, Values
from .schema import Column

SPARSE_FROM_LEVELS = 256


def design_matrix(described: list[Column], values: Iterable[Values], rows: int) -> Any:
    """A category becomes one 0/1 column for each level but the first. Many levels make X sparse."""
    widths = [1 if levels is None else max(len(levels) - 1, 0) for _, levels in described]
    if sum(widths) - len(widths) >= SPARSE_FROM_LEVELS:
        import scipy.sparse

        def part(column: Values) -> Any:
            if not isinstance(column, Categories):
                return scipy.sparse.csc_array(column[:, None])
            return scipy.sparse.eye_array(len(column.levels), format="csr")[column.codes][:, 1:]

        return scipy.sparse.hstack([part(column) for column in values], format="csr")
    X, start = np.empty((rows, sum(widths)), order="F"), 0
    for column, width in zip(values, widths, strict=True):
        if isinstance(column, Categories):
            X[:, start : start + width] = column.codes[:, None] == np.arange(1, width + 1)
        else:
            X[:, start] = column
        start += width
    return X
