"""One read of a dense X: X·w, then a value for each row, then Xᵀ·values. Any of the three may be left out.

A tile of rows stays in registers from the first product to the second.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import Labels, target_slack
from .block_formula import example, label, loss, slope
from .launch import launch

THREADS, MOST_THREADS = 128, 512
REGISTERS, FEWER_REGISTERS = 168, 128  # for each thread: a multiprocessor then holds 384 threads, or 512
TILE_REGISTERS = 32  # that hold a thread's part of the tile
PLANE_REGISTERS = 8  # that hold its part of each of w, the shift and the gradient
OWN_COLUMNS = 4  # at least, which a thread adds up before it has to share
COLUMN_RUN = 16  # rows of a column-major X that lie side by side in a load: whole 32-byte sectors
ENOUGH_PROGRAMS = 1024
MOST_TILES = 64  # that a program sums in the working dtype, before float64 takes over
DEALS_LAST_AXIS_FIRST = tl.constexpr(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7))
NO_LABELS = Labels(None)  # type: ignore[arg-type]


class Tiling(NamedTuple):
    """A tile's axes, in the order in which they are dealt out. The threads cover the first two, and no more."""

    span: int  # columns
    rows: int
    chunks: int  # of `span` columns
    depth: int  # times `rows`
    alignment: int  # in entries, of every row's start and end
    threads: int

    @classmethod
    def of(cls, X: Tensor, dtype: torch.dtype) -> "Tiling":
        n, (row_step, column_step), words = X.shape[1], X.stride(), dtype.itemsize // 4
        least_rows, most_own = COLUMN_RUN if row_step < column_step else 1, PLANE_REGISTERS // words
        columns = triton.next_power_of_2(n)
        if least_rows * columns > MOST_THREADS * most_own:  # too wide for one tile, so in strips
            columns = THREADS * OWN_COLUMNS // least_rows
        threads = max(THREADS, least_rows * columns // most_own)
        own = min(columns, max(OWN_COLUMNS, least_rows * columns // threads))
        alignment = math.gcd(n, row_step, own, 16 // X.itemsize) if column_step == 1 else 1
        rows = threads * own // columns
        room = TILE_REGISTERS // (1 if threads == THREADS else words)  # a float64 loss needs the rest
        depth = min(room // (own * words), 2 * threads // rows)
        return cls(columns * alignment // own, rows, own // alignment, depth, alignment, threads)

    @property
    def columns(self) -> int:
        return self.chunks * self.span


@triton.jit
def _load_tile(places: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A load settles which thread has which entry. Permuting moves no data."""
    if DEALS_LAST_AXIS_FIRST:
        tile = tl.load(places.permute(3, 2, 1, 0), mask=wanted.permute(3, 2, 1, 0), other=0).permute(3, 2, 1, 0)
    else:
        tile = tl.load(places, mask=wanted, other=0)
    return tile


@triton.jit
def _per_row(vector: tl.tensor, rows: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(vector + rows, mask=inside, other=0).to(DTYPE)


@triton.jit
def _handed_over(values: tl.tensor, scratch: tl.tensor, given_at: tl.tensor, wanted_at: tl.tensor) -> tl.tensor:
    """Through memory, which gives each row to one thread. Left alone, every thread of a row would work out its loss."""
    tl.store(scratch + given_at, values)
    tl.debug_barrier()
    return tl.load(scratch + wanted_at, volatile=True)


@triton.jit(do_not_specialize=["m", "tiles", "aligned_n", "aligned_row_step", "column_step"])
def _sweep(
    X: tl.tensor,
    m: tl.tensor,
    aligned_n: tl.tensor,
    aligned_row_step: tl.tensor,
    column_step: tl.tensor,
    shift: tl.tensor,
    w: tl.tensor,
    b: tl.tensor,
    labels: tl.tensor,
    factors: tl.tensor,
    row_outputs: tl.tensor,
    column_sums: tl.tensor,
    loss_sums: tl.tensor,
    scratch: tl.tensor,
    tiles: tl.tensor,
    SQUARED: tl.constexpr,
    BY_ROWS: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
    SLACK: tl.constexpr,
    DEPTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Each program takes `tiles` tiles of one strip of columns, and has its own row of the sums."""
    y, weight, pos_weight, offset = labels
    n = aligned_n * ALIGNMENT  # as a product, so that the compiler sees how wide a load may be
    row_step = 1 if BY_COLUMNS else aligned_row_step.to(tl.int64) * ALIGNMENT
    strips = tl.cdiv(n, CHUNKS * SPAN)
    program, strip = (tl.program_id(0) // strips).to(tl.int64), tl.program_id(0) % strips
    columns = tl.arange(0, SPAN)[:, None, None] + (strip * CHUNKS + tl.arange(0, CHUNKS)[None, None, :]) * SPAN
    in_width = columns < n
    in_line, in_tile = tl.arange(0, DEPTH * ROWS), tl.arange(0, ROWS)[:, None] + tl.arange(0, DEPTH)[None, :] * ROWS
    in_plane = tl.arange(0, ROWS)[None, :, None] * row_step + columns * (1 if BY_ROWS else column_step.to(tl.int64))
    if w is not None:
        own_scratch = scratch + tl.program_id(0).to(tl.int64) * (2 * DEPTH * ROWS)
    sums, value_sums = tl.zeros((SPAN, ROWS, CHUNKS), DTYPE), tl.zeros((DEPTH * ROWS,), DTYPE)
    losses = tl.zeros((DEPTH * ROWS,), DTYPE)
    top = program * tiles * (DEPTH * ROWS)
    bottom = tl.minimum(top + tiles * (DEPTH * ROWS), m)
    while top < bottom:
        height = (bottom - top).to(tl.int32)
        counts, inside, rows = in_tile < height, in_line < height, top + in_line
        if weight is not None:  # a row that does not count may hold anything
            counts = tl.load(weight + top + in_tile, mask=counts, other=0).to(DTYPE) != 0
        planes = X + (top + tl.arange(0, DEPTH) * ROWS) * row_step
        places = planes[None, None, None, :] + in_plane[:, :, :, None]
        x = _load_tile(places, counts[None, :, None, :] & in_width[:, :, :, None]).to(DTYPE)
        if shift is not None:  # like w it is read anew from cache, which leaves its registers to the loss
            x -= tl.load(shift + columns, mask=in_width, other=0)[:, :, :, None]
        if SQUARED:
            x *= x
        if w is None:
            tile_values = _per_row(factors + top, in_tile, counts, DTYPE)
        else:
            terms = x * tl.load(w + columns, mask=in_width, other=0)[:, :, :, None]
            values = _handed_over(tl.sum(tl.sum(terms, 2), 0), own_scratch, in_tile, in_line)
            if b is not None:
                values += tl.load(b)
            if y is not None:
                weights = None if weight is None else _per_row(weight, rows, inside, DTYPE)
                z, odds, positive, negative = example(
                    values if offset is None else values + _per_row(offset, rows, inside, DTYPE),
                    label(_per_row(y, rows, inside, DTYPE), weights, SLACK),
                    weights,
                    None if pos_weight is None else _per_row(pos_weight, rows, inside, DTYPE),
                    weights,
                    None,
                )
                losses += tl.where(inside, loss(z, odds, positive, negative), 0.0)
                values = slope(z, odds, positive, negative)
            if row_outputs is not None:
                tl.store(row_outputs + strip.to(tl.int64) * m + rows, values, mask=inside)
            if factors is not None:
                values *= _per_row(factors, rows, inside, DTYPE)
            if column_sums is None:
                tl.debug_barrier()  # or the next tile's logits might overtake a slow thread's read
            else:
                values = tl.where(inside, values, 0.0)
                value_sums += values
                tile_values = _handed_over(values, own_scratch + DEPTH * ROWS, in_line, in_tile)
        if column_sums is not None:
            sums += tl.sum(x * tile_values[None, :, None, :], 3)
        top += DEPTH * ROWS
    if column_sums is not None:
        own_sums = column_sums + program * (n if w is None else n + 1)
        tl.store(own_sums + columns, tl.sum(sums, 1, keep_dims=True), mask=in_width)
        if w is not None:
            tl.store(own_sums + n, tl.sum(value_sums))
    if y is not None:
        tl.store(loss_sums + program, tl.sum(losses))


def sweep(
    X: Tensor,
    shift: Tensor | None,
    *,
    w: Tensor | None = None,
    b: Tensor | float | None = None,
    labels: Labels = NO_LABELS,
    factors: Tensor | None = None,
    row_outputs: Tensor | None = None,
    sums_columns: bool,
    squared: bool = False,
) -> tuple[Any, Any]:
    """The sum of the losses, and (X − shift)ᵀ·values, which is followed by the values' own sum if there is a w.

    A row's value is its logit at w and b, or with `labels` its slope. That goes to `row_outputs`, which has a row for
    each strip, and is then multiplied by the row's factor. Without w the factor is the value.
    """
    like: Any = factors if w is None else w
    (m, n), tiling = X.shape, Tiling.of(X, like.dtype)
    strips, tile_rows = triton.cdiv(n, tiling.columns), tiling.depth * tiling.rows
    # A program's sums are written and read again, so it takes enough rows to outweigh them.
    tiles = min(max(m * strips // (tile_rows * ENOUGH_PROGRAMS), triton.cdiv(32, tile_rows)), MOST_TILES)
    programs = triton.cdiv(m, tiles * tile_rows)
    column_sums = like.new_empty((programs, n + (w is not None)), dtype=torch.float64) if sums_columns else None
    loss_sums = None if labels.target is None else like.new_empty(programs, dtype=torch.float64)
    launch(
        _sweep,
        (programs * strips,),
        like,
        X=X,
        m=m,
        aligned_n=n // tiling.alignment,
        aligned_row_step=X.stride(0) // tiling.alignment,
        column_step=X.stride(1),
        shift=shift,
        w=None if w is None else w.contiguous(),
        b=b if isinstance(b, Tensor | None) else like.new_full((), b),
        labels=tuple(labels.map(Tensor.contiguous)),
        factors=None if factors is None else factors.contiguous(),
        row_outputs=row_outputs,
        column_sums=column_sums,
        loss_sums=loss_sums,
        scratch=None if w is None else w.new_empty(programs * strips * 2 * tile_rows),
        tiles=tiles,
        SQUARED=squared,
        BY_ROWS=X.stride(1) == 1,
        BY_COLUMNS=X.stride(0) == 1,
        SLACK=0.0 if labels.target is None else target_slack(labels.target.dtype, like.dtype),
        DEPTH=tiling.depth,
        CHUNKS=tiling.chunks,
        ROWS=tiling.rows,
        SPAN=tiling.span,
        ALIGNMENT=tiling.alignment,
        num_warps=tiling.threads // 32,
        maxnreg=REGISTERS if tiling.threads == THREADS else FEWER_REGISTERS,
    )
    return tuple(None if each is None else each.sum(0) for each in (loss_sums, column_sums))  # type: ignore[return-value]
