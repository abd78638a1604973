"""J and its gradient in one read of X: a tile of whole rows stays in registers for both products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import torch_ops
from ..contract import Labels, target_slack
from .block_formula import example, label, loss, slope
from .launch import launch

TILE_ENTRIES = 4096
MAX_COLUMNS = 16384  # a wider row does not fit the registers
ENOUGH_PROGRAMS = 1024


@triton.jit
def _linear(
    X: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    row_step: tl.tensor,
    column_step: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    pos_weight: tl.tensor,
    offset: tl.tensor,
    w: tl.tensor,
    b: tl.tensor,
    shift: tl.tensor,
    slopes: tl.tensor,
    partial_sums: tl.tensor,
    DIFFERENTIATE: tl.constexpr,
    SLACK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Each program sums TILES tiles into its own row of `partial_sums`: n slopes in w, one in b, the loss."""
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS).to(tl.int64)
    in_width = columns < n
    coefficients = tl.load(w + columns, mask=in_width, other=0)
    bias = tl.load(b)
    if shift is not None:
        centre = tl.load(shift + columns, mask=in_width, other=0)
    gradient = tl.zeros((ROWS, COLUMNS), DTYPE)
    slope_sums, loss_sums = tl.zeros((ROWS,), DTYPE), tl.zeros((ROWS,), DTYPE)
    for tile in range(TILES):
        rows = (program * TILES + tile) * ROWS + tl.arange(0, ROWS)
        inside = rows < m
        weights = None if weight is None else tl.load(weight + rows, mask=inside, other=0).to(DTYPE)
        counts = inside if weights is None else weights != 0  # a row that does not count may hold anything
        places = X + rows[:, None] * row_step + columns[None, :] * column_step
        x = tl.load(places, mask=counts[:, None] & in_width[None, :], other=0).to(DTYPE)
        if shift is not None:
            x -= centre[None, :]
        logits = tl.sum(x * coefficients[None, :], 1) + bias
        if offset is not None:
            logits += tl.load(offset + rows, mask=inside, other=0).to(DTYPE)
        z, odds, positive, negative = example(
            logits,
            label(tl.load(y + rows, mask=inside, other=0).to(DTYPE), weights, SLACK),
            weights,
            None if pos_weight is None else tl.load(pos_weight + rows, mask=inside, other=0).to(DTYPE),
            weights,
            None,
        )
        loss_sums += tl.where(inside, loss(z, odds, positive, negative), 0.0)
        values = tl.where(inside, slope(z, odds, positive, negative), 0.0)
        if slopes is not None:
            tl.store(slopes + rows, values, mask=inside)
        if DIFFERENTIATE:
            slope_sums += values
            gradient += x * values[:, None]
    out = partial_sums + program * (n + 2 if DIFFERENTIATE else 1)
    if DIFFERENTIATE:
        tl.store(out + columns, tl.sum(gradient, 0), mask=in_width)
        tl.store(out + n, tl.sum(slope_sums))
        out += n + 1
    tl.store(out, tl.sum(loss_sums))


def linear(
    X: Tensor,
    labels: Labels,
    w: Tensor,
    b: Tensor | float,
    shift: Tensor | None,
    slopes: Tensor | None,
    differentiate: bool,
) -> tuple[Tensor | float, Tensor | None]:
    m, n = X.shape
    if X.layout != torch.strided or not 0 < n <= MAX_COLUMNS:
        return torch_ops.linear(X, labels, w, b, shift, slopes, differentiate)
    columns = triton.next_power_of_2(n)
    rows = min(512, max(1, TILE_ENTRIES // columns))
    tiles = next((count for count in (64, 8) if m >= count * rows * ENOUGH_PROGRAMS), 1 if rows >= 8 else 8)
    programs = triton.cdiv(m, rows * tiles)
    partial_sums = w.new_empty((programs, n + 2 if differentiate else 1), dtype=torch.float64)
    launch(
        _linear,
        programs,
        w,
        X,
        m,
        n,
        *X.stride(),
        *labels.map(Tensor.contiguous),
        w.contiguous(),
        b if isinstance(b, Tensor) else w.new_full((), b),
        shift,
        slopes,
        partial_sums,
        DIFFERENTIATE=differentiate,
        SLACK=target_slack(labels.target.dtype, w.dtype),
        ROWS=rows,
        COLUMNS=columns,
        TILES=tiles,
        num_warps=8 if columns <= TILE_ENTRIES else 16,
    )
    sums = partial_sums.sum(0)
    return sums[-1], sums[:-1] if differentiate else None
