"""Products of a block of rows with a vector, for row-major, column-major and CSR matrices.

`times` adds (X − shift)·vector to `out` for `count` rows from `start`, and `times_transposed` adds the
product with that block's transpose. With `squared`, each entry is squared first. A column-major
block is a row-major one transposed, so the two dense routines swap roles.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import overload, register_jitable
from torch import Tensor

from .memory import accumulate, advance, load, load_spread, load_tile, prefetch, register
from .simd import column_sums, inline, length, repeat, row_sums

HEIGHT = 8  # rows in a tile
MAX_BLOCK = 4096


@inline
def _entries(
    data: Any, stride: int, rows: int, width: int, row: int, column: int, by_column: Any, by_row: Any, squared: bool, like: Any
) -> Any:
    tile = load_tile(advance(data, row * stride + column), stride, rows - row, width - column, like, HEIGHT)
    if by_column is not None:
        tile = tile - repeat(load(by_column, column, width - column, like), HEIGHT)
    if by_row is not None:
        tile = tile - load_spread(advance(by_row, row), rows - row, like, HEIGHT)
    return tile * tile if squared else tile


@inline
def _fetch_ahead(upcoming: Any, stride: int, row: int, column: int) -> None:
    """Asks for half a tile of a later block, so that memory works through both sweeps of this one."""
    for r in range(HEIGHT // 2):
        prefetch(advance(upcoming, (row + r) * stride + column))


@inline
def _dot_rows(
    data: Any, stride: int, rows: int, width: int, by_column: Any, by_row: Any, squared: bool, vector: Any, out: Any, upcoming: Any
) -> None:
    like = register(vector)
    for row in range(0, rows, HEIGHT):
        sums = repeat(like, HEIGHT)
        for column in range(0, width, length(like)):
            entries = _entries(data, stride, rows, width, row, column, by_column, by_row, squared, like)
            sums += entries * repeat(load(vector, column, width - column, like), HEIGHT)
            _fetch_ahead(upcoming, stride, row, column)
        accumulate(out, row, rows - row, row_sums(sums, HEIGHT))


@inline
def _add_rows(
    data: Any, stride: int, rows: int, width: int, by_column: Any, by_row: Any, squared: bool, vector: Any, out: Any, upcoming: Any
) -> None:
    like = register(vector)
    for column in range(0, width, length(like)):
        sums = repeat(like, HEIGHT)
        for row in range(0, rows, HEIGHT):
            entries = _entries(data, stride, rows, width, row, column, by_column, by_row, squared, like)
            sums += entries * load_spread(advance(vector, row), rows - row, like, HEIGHT)
            _fetch_ahead(upcoming, stride, row, column)
        accumulate(out, column, width - column, column_sums(sums, HEIGHT))


class RowMajor(NamedTuple):
    data: Any
    stride: int
    columns: int

    def times(X: Any, start: int, count: int, shift: Any, squared: bool, vector: Any, out: Any) -> None:
        block, upcoming = advance(X.data, start * X.stride), advance(X.data, (start + 2 * count) * X.stride)
        _dot_rows(block, X.stride, count, X.columns, shift, None, squared, vector, out, upcoming)

    def times_transposed(X: Any, start: int, count: int, shift: Any, squared: bool, vector: Any, out: Any) -> None:
        block, upcoming = advance(X.data, start * X.stride), advance(X.data, (start + 2 * count + HEIGHT // 2) * X.stride)
        _add_rows(block, X.stride, count, X.columns, shift, None, squared, vector, out, upcoming)


class ColumnMajor(NamedTuple):
    data: Any
    stride: int
    columns: int

    def times(X: Any, start: int, count: int, shift: Any, squared: bool, vector: Any, out: Any) -> None:
        for j in range(0, X.columns, HEIGHT):  # no more streams at a time than the hardware prefetches
            band, height = advance(X.data, start + j * X.stride), min(HEIGHT, X.columns - j)
            _add_rows(band, X.stride, height, count, None, advance(shift, j), squared, advance(vector, j), out, advance(band, count))

    def times_transposed(X: Any, start: int, count: int, shift: Any, squared: bool, vector: Any, out: Any) -> None:
        _dot_rows(advance(X.data, start), X.stride, X.columns, count, None, shift, squared, vector, out, advance(X.data, start + count + HEIGHT // 2 * X.stride))


@inline
def _stored(X: Any, k: int, shift: Any, squared: bool) -> float:
    entry = np.float64(X.data[k])
    if shift is not None:
        entry -= shift[X.indices[k]]
    return entry * entry if squared else entry


@register_jitable(fastmath={"reassoc", "contract"})
def _sparse_dot(X: Any, row: int, shift: Any, squared: bool, vector: Any) -> float:
    result = 0.0
    for k in range(X.starts[row], X.starts[row + 1]):
        result += _stored(X, k, shift, squared) * vector[X.indices[k]]
    return result


class Csr(NamedTuple):
    data: Any
    starts: Any
    indices: Any
    columns: int

    def times(X: Any, start: int, count: int, shift: Any, squared: bool, vector: Any, out: Any) -> None:
        for row in range(count):
            out[row] += _sparse_dot(X, start + row, shift, squared, vector)

    def times_transposed(X: Any, start: int, count: int, shift: Any, squared: bool, vector: Any, out: Any) -> None:
        for row in range(count):
            factor = vector[row]
            for k in range(X.starts[start + row], X.starts[start + row + 1]):
                out[X.indices[k]] += _stored(X, k, shift, squared) * factor


def _by_format(method: str) -> Any:
    def function(X: Any, start: int, count: int, shift: Any, squared: bool, vector: Any, out: Any) -> None:
        raise TypeError("only compiled code can call this")

    @overload(function, strict=False, jit_options={"forceinline": True, "error_model": "numpy"})
    def choose(X: Any, start: Any, count: Any, shift: Any, squared: Any, vector: Any, out: Any) -> Any:
        return getattr(X.instance_class, method)

    return function


times, times_transposed = _by_format("times"), _by_format("times_transposed")


def describe(X: Tensor) -> tuple[Any, int, int] | None:
    """X for the kernels, its entries, and how many rows stay in cache. None if neither axis is contiguous."""
    m, n = X.shape
    if X.layout == torch.sparse_csr:
        values = X.values().contiguous()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()
        return Csr(values, X.crow_indices().contiguous(), X.col_indices().contiguous(), n), len(values), 64
    row_step, column_step = X.stride()
    row_bytes = max(n, 1) * X.element_size()
    if row_step == 1 and (column_step != 1 or n == 1):
        return ColumnMajor(X, column_step, n), m * n, min(MAX_BLOCK, max(256, 2**20 // row_bytes // 64 * 64))
    if column_step == 1 or n <= 1:
        return RowMajor(X, row_step, n), m * n, min(256, max(8, 2**14 // row_bytes // 32 * 32))
    return None
