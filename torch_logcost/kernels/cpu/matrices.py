"""Products of a block of rows with a vector, for row-major, column-major and CSR matrices.

`times` adds (X − shift)·vector to `out` for `count` rows from `start`, and `times_transposed` adds the
product with that block's transpose. A `squared` sweep squares each entry first. A column-major
block is a row-major one transposed, so the two dense routines swap roles.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import overload, register_jitable
from torch import Tensor

from .jit.memory import accumulate, advance, load, load_spread, load_tile, prefetch, register
from .jit.simd import column_sums, inline, length, repeat, row_sums

HEIGHT = 8  # rows in a tile
MAX_BLOCK = 4096


class Sweep(NamedTuple):
    """One product with a block. While it runs it prefetches these rows of each tile of a later block.

    Two sweeps of one block take half of the rows each, so that memory works through both.
    """

    squared: bool
    first_fetched: int
    last_fetched: int


class _Block(NamedTuple):
    """Rows of contiguous entries, less a shift for each column or for each row."""

    data: Any
    stride: int
    rows: int
    width: int
    by_column: Any
    by_row: Any
    ahead: int  # from an entry to its place in the block to prefetch


@inline
def _less_shift(tile: Any, by_column: Any, by_row: Any, rows: int, columns: int, like: Any) -> Any:
    if by_column is not None:
        tile = tile - repeat(load(by_column, 0, columns, like), HEIGHT)
    if by_row is not None:
        tile = tile - load_spread(by_row, rows, like, HEIGHT)
    return tile


@inline
def _tile(block: Any, sweep: Any, row: int, column: int, like: Any) -> Any:
    corner, rows, columns = (advance(block.data, row * block.stride + column), block.rows - row, block.width - column)
    for r in range(sweep.first_fetched, sweep.last_fetched):
        prefetch(advance(corner, block.ahead + r * block.stride))
    tile = load_tile(corner, block.stride, rows, columns, like, HEIGHT)
    tile = _less_shift(tile, advance(block.by_column, column), advance(block.by_row, row), rows, columns, like)
    return tile * tile if sweep.squared else tile


@inline
def _dot_rows(block: Any, sweep: Any, vector: Any, out: Any) -> None:
    like = register(vector)
    for row in range(0, block.rows, HEIGHT):
        sums = repeat(like, HEIGHT)
        for column in range(0, block.width, length(like)):
            sums += _tile(block, sweep, row, column, like) * repeat(
                load(vector, column, block.width - column, like), HEIGHT
            )
        accumulate(out, row, block.rows - row, row_sums(sums, HEIGHT))


@inline
def _add_rows(block: Any, sweep: Any, vector: Any, out: Any) -> None:
    like = register(vector)
    for column in range(0, block.width, length(like)):
        sums = repeat(like, HEIGHT)
        for row in range(0, block.rows, HEIGHT):
            sums += _tile(block, sweep, row, column, like) * load_spread(
                advance(vector, row), block.rows - row, like, HEIGHT
            )
        accumulate(out, column, block.width - column, column_sums(sums, HEIGHT))


@inline
def _rows(X: Any, start: int, count: int, shift: Any) -> Any:
    return _Block(advance(X.data, start * X.stride), X.stride, count, X.columns, shift, None, 2 * count * X.stride)


@inline
def _columns(X: Any, start: int, count: int, shift: Any, first: int, columns: int) -> Any:
    return _Block(
        advance(X.data, start + first * X.stride), X.stride, columns, count, None, advance(shift, first), count
    )


class RowMajor(NamedTuple):
    data: Any
    stride: int
    columns: int

    def times(X: Any, start: int, count: int, shift: Any, sweep: Any, vector: Any, out: Any) -> None:
        _dot_rows(_rows(X, start, count, shift), sweep, vector, out)

    def times_transposed(X: Any, start: int, count: int, shift: Any, sweep: Any, vector: Any, out: Any) -> None:
        _add_rows(_rows(X, start, count, shift), sweep, vector, out)


class ColumnMajor(NamedTuple):
    data: Any
    stride: int
    columns: int

    def times(X: Any, start: int, count: int, shift: Any, sweep: Any, vector: Any, out: Any) -> None:
        for j in range(0, X.columns, HEIGHT):  # no more streams at a time than the hardware prefetches
            _add_rows(_columns(X, start, count, shift, j, min(HEIGHT, X.columns - j)), sweep, advance(vector, j), out)

    def times_transposed(X: Any, start: int, count: int, shift: Any, sweep: Any, vector: Any, out: Any) -> None:
        _dot_rows(_columns(X, start, count, shift, 0, X.columns), sweep, vector, out)


@inline
def stored(X: Any, k: int, shift: Any, squared: bool) -> float:
    entry = np.float64(X.data[k])
    if shift is not None:
        entry -= shift[X.indices[k]]
    return entry * entry if squared else entry


@register_jitable(fastmath={"reassoc", "contract"})
def _sparse_dot(X: Any, row: int, shift: Any, squared: bool, vector: Any) -> float:
    result = 0.0
    for k in range(X.starts[row], X.starts[row + 1]):
        result += stored(X, k, shift, squared) * vector[X.indices[k]]
    return result


class Csr(NamedTuple):
    data: Any
    starts: Any
    indices: Any
    columns: int

    def times(X: Any, start: int, count: int, shift: Any, sweep: Any, vector: Any, out: Any) -> None:
        for row in range(count):
            out[row] += _sparse_dot(X, start + row, shift, sweep.squared, vector)

    def times_transposed(X: Any, start: int, count: int, shift: Any, sweep: Any, vector: Any, out: Any) -> None:
        for row in range(count):
            factor = vector[row]
            for k in range(X.starts[start + row], X.starts[start + row + 1]):
                out[X.indices[k]] += stored(X, k, shift, sweep.squared) * factor


def _by_format(method: str) -> Any:
    def function(X: Any, start: int, count: int, shift: Any, sweep: Any, vector: Any, out: Any) -> None:
        raise TypeError("only compiled code can call this")

    @overload(function, strict=False, jit_options={"forceinline": True, "error_model": "numpy"})
    def choose(X: Any, start: Any, count: Any, shift: Any, sweep: Any, vector: Any, out: Any) -> Any:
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
