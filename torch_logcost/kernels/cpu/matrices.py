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

from .jit.inlining import CALLED, INLINED, inline
from .jit.memory import WHOLE, accumulate, advance, fills_line, load, load_column, load_tile, prefetch, register
from .jit.simd import column_sums, length, repeat, row_sums

HEIGHT, HALF = 8, 4  # rows in a tile: as many sums as hide the latency of two multiply-add units
MAX_BLOCK = 4096
# Three blocks fit L1. Smaller ones pay more for their loop ends: at n = 31, 4 KB to 16 KB were within a tenth.
BLOCK_BYTES = 2**13


class Sweep(NamedTuple):
    """One product with a block. While it runs it prefetches later blocks, so that memory works through every sweep."""

    squared: bool
    is_first: bool  # of the sweeps over this block
    is_last: bool
    to_l1: int  # or else to L2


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
def _prefetch_tile(corner: Any, block: Any, sweep: Any, like: Any) -> None:
    """Asks for each line twice: on Zen 5, with one request n = 300 took 1.37 reads of X, and with two 1.24.

    Where a step covers less than a line, the next step asks again, so each of two sweeps takes half of the rows.
    """
    is_twice = not fills_line(corner, like)
    upper = advance(corner, block.ahead if sweep.is_first or is_twice else block.ahead // 2)
    if sweep.is_first or not is_twice:
        _prefetch_rows(upper, block.stride, sweep.to_l1)
    if sweep.is_last or not is_twice:
        _prefetch_rows(advance(upper, HALF * block.stride), block.stride, sweep.to_l1)


@inline
def _prefetch_rows(pointer: Any, stride: int, to_l1: int) -> None:
    if to_l1:
        prefetch(pointer, stride, HALF, 3)
    else:
        prefetch(pointer, stride, HALF, 2)


def _strip_products(height: int) -> tuple[Any, Any]:
    """The two products for `height` rows. Only the last step along them tests for an edge."""

    @inline
    def less_shift(values: Any, by_column: Any, by_row: Any, columns: int, like: Any) -> Any:
        if by_column is not None:
            values = values - repeat(load(by_column, 0, columns, like), height)
        if by_row is not None:
            values = values - load_column(by_row, 1, WHOLE, like, height)
        return values

    @inline
    def tile(block: Any, sweep: Any, row: int, column: int, columns: int, like: Any) -> Any:
        corner = advance(block.data, row * block.stride + column)
        if height == HEIGHT:
            _prefetch_tile(corner, block, sweep, like)
        values = load_tile(corner, block.stride, columns, like, height)
        values = less_shift(values, advance(block.by_column, column), advance(block.by_row, row), columns, like)
        return values * values if sweep.squared else values

    @inline
    def dot_strip(block: Any, sweep: Any, row: int, vector: Any, out: Any) -> None:
        like = register(vector)
        sums, column = repeat(like, height), 0
        while column + length(like) <= block.width:
            sums += tile(block, sweep, row, column, WHOLE, like) * repeat(load(vector, column, WHOLE, like), height)
            column += length(like)
        left = block.width - column
        if left > 0:
            sums += tile(block, sweep, row, column, left, like) * repeat(load(vector, column, left, like), height)
        accumulate(out, row, WHOLE, row_sums(sums, height))

    @inline
    def add_strip(block: Any, sweep: Any, row: int, vector: Any, out: Any) -> Any:
        """Gives back the sums past the last whole vector: the next strip would wait for a masked store of them."""
        like = register(vector)
        factors, column = load_column(advance(vector, row), 1, WHOLE, like, height), 0
        while column + length(like) <= block.width:
            accumulate(out, column, WHOLE, column_sums(tile(block, sweep, row, column, WHOLE, like) * factors, height))
            column += length(like)
        left = block.width - column
        return column_sums(tile(block, sweep, row, column, left, like) * factors, height) if left > 0 else like

    return dot_strip, add_strip


(_dot_tall, _add_tall), (_dot_single, _add_single) = _strip_products(HEIGHT), _strip_products(1)


@inline
def _dot_rows(block: Any, sweep: Any, vector: Any, out: Any) -> None:
    whole = block.rows // HEIGHT * HEIGHT
    for row in range(0, whole, HEIGHT):
        _dot_tall(block, sweep, row, vector, out)
    for row in range(whole, block.rows):
        _dot_single(block, sweep, row, vector, out)


@inline
def _add_rows(block: Any, sweep: Any, vector: Any, out: Any) -> None:
    whole, edge = block.rows // HEIGHT * HEIGHT, register(vector)
    for row in range(0, whole, HEIGHT):
        edge += _add_tall(block, sweep, row, vector, out)
    for row in range(whole, block.rows):
        edge += _add_single(block, sweep, row, vector, out)
    left = block.width % length(edge)
    accumulate(out, block.width - left, left, edge)


@inline
def _rows(X: Any, start: int, count: int, shift: Any) -> Any:
    return _Block(advance(X.data, start * X.stride), X.stride, count, X.columns, shift, None, 2 * count * X.stride)


@inline
def _columns(X: Any, start: int, count: int, shift: Any) -> Any:
    return _Block(advance(X.data, start), X.stride, X.columns, count, None, shift, 2 * count)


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
        _add_rows(_columns(X, start, count, shift), sweep, vector, out)

    def times_transposed(X: Any, start: int, count: int, shift: Any, sweep: Any, vector: Any, out: Any) -> None:
        _dot_rows(_columns(X, start, count, shift), sweep, vector, out)


@inline
def stored(X: Any, k: int, shift: Any, squared: bool) -> float:
    entry = np.float64(X.data[k])
    if shift is not None:
        entry -= shift[X.indices[k]]
    return entry * entry if squared else entry


@register_jitable(**CALLED, fastmath={"reassoc", "contract"})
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

    @overload(function, strict=False, jit_options=INLINED)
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
        return RowMajor(X, row_step, n), m * n, min(256, max(HEIGHT, BLOCK_BYTES // row_bytes // 32 * 32))
    return None
