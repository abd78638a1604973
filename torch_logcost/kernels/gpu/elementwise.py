"""One pass over the logits gives the losses, their sum and their slopes, with every option."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import torch_ops
from ..contract import Batch, Loss, target_slack
from ..layout import Strided, walk
from .block_formula import chosen_loss, chosen_slope, example, focused, label
from .first_use import checked, of_batch, of_mask
from .launch import launch

THREADS = 128
OWN_ELEMENTS = 8  # of a block: one 16-byte load of bfloat16. With 16, a thread's comparisons outnumber its predicates
BLOCKS = 8  # for each program, to outweigh its closing sum
SUMMED_BLOCK = 2**14


@triton.jit
def _load(
    operand: tl.tensor, index: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr, SMALL: tl.constexpr
) -> tl.tensor:
    """The operand is a `Strided` with None for each step of 0, for `inner` if it is flat, and for absent data."""
    data, inner, step, middle, middle_step, outer_step = operand
    if inner is not None:
        position = index.to(tl.uint32) if SMALL else index  # 64-bit division is slow
        row = position // tl.cast(inner, position.dtype)
        index = tl.zeros(index.shape, tl.int64)
        if step is not None:
            index += (position - row * tl.cast(inner, position.dtype)).to(tl.int64) * step
        if middle_step is not None:
            index += (row % tl.cast(middle, position.dtype)).to(tl.int64) * middle_step
        if outer_step is not None:
            index += (row // tl.cast(middle, position.dtype)).to(tl.int64) * outer_step
    return tl.load(data + index, mask=inside).to(DTYPE)


@triton.jit
def _block(
    index: tl.tensor,
    inside: tl.tensor,
    operands: tl.tensor,
    options: tl.tensor,
    outputs: tl.tensor,
    sums: tl.tensor,
    OF_PROBABILITY: tl.constexpr,
    SLACK: tl.constexpr,
    SMALL: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Fills the outputs at these places, and gives `sums` plus their losses."""
    logits, target, weight, pos_weight, mask, factors = operands
    scale, smoothing, alpha, gamma = options
    losses, slopes, partial_sums = outputs
    weights = None if weight[0] is None else _load(weight, index, inside, DTYPE, SMALL)
    z, odds, positive, negative = example(
        _load(logits, index, inside, DTYPE, SMALL),
        label(_load(target, index, inside, DTYPE, SMALL), weights, SLACK),
        weights,
        None if pos_weight[0] is None else _load(pos_weight, index, inside, DTYPE, SMALL),
        None if mask[0] is None else _load(mask, index, inside, DTYPE, SMALL),
        smoothing,
    )
    z, odds, positive, negative = focused(z, odds, positive, negative, alpha, gamma)
    if slopes is not None:
        scaled = chosen_slope(z, odds, positive, negative, gamma, OF_PROBABILITY) * scale
        if factors[0] is not None:
            scaled *= _load(factors, index, inside, DTYPE, SMALL)
        tl.store(slopes + index, scaled, mask=inside)
    if partial_sums is not None:
        values = chosen_loss(z, odds, positive, negative, OF_PROBABILITY)
        sums += values if inside is None else tl.where(inside, values, 0.0)
        if losses is not None:
            tl.store(losses + index, values, mask=inside)
    return sums


@triton.jit(do_not_specialize=["size"])
def _elementwise(
    size: tl.tensor,  # as `int`, Triton would cut it to 32 bits
    operands: tl.tensor,
    outputs: tl.tensor,
    factor: tl.tensor,
    skip_if_one: tl.tensor,
    scale: tl.float64,
    smoothing: tl.float64,
    alpha: tl.float64,
    gamma: tl.float64,
    SMOOTH: tl.constexpr,
    BALANCE: tl.constexpr,
    FOCUS: tl.constexpr,
    SQUARE: tl.constexpr,
    OF_PROBABILITY: tl.constexpr,
    SLACK: tl.constexpr,
    SMALL: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    if skip_if_one is not None:  # noqa: SIM102  (only the outer test is settled at compile time)
        if tl.load(skip_if_one) == 1:
            return
    options = (
        tl.full((), scale, DTYPE) * (1.0 if factor is None else tl.load(factor).to(DTYPE)),
        tl.full((), smoothing, DTYPE) if SMOOTH else None,
        tl.full((), alpha, DTYPE) if BALANCE else None,
        tl.full((), 2.0 if SQUARE else gamma, DTYPE) if FOCUS else None,
    )
    block, sums = tl.program_id(0).to(tl.int64) * BLOCKS, tl.zeros((BLOCK,), DTYPE)
    last = block + BLOCKS
    while block < tl.minimum(last, size // BLOCK):
        index = block * BLOCK + tl.arange(0, BLOCK)
        sums = _block(index, None, operands, options, outputs, sums, OF_PROBABILITY, SLACK, SMALL, DTYPE)
        block += 1
    # Under a mask that may end anywhere, each load is of one element. So only the very last block has one.
    if block < last and block * BLOCK < size:
        index = block * BLOCK + tl.arange(0, BLOCK)
        sums = _block(index, index < size, operands, options, outputs, sums, OF_PROBABILITY, SLACK, SMALL, DTYPE)
    if outputs[2] is not None:
        tl.store(outputs[2] + tl.program_id(0), tl.sum(sums))


def _described(operand: Any) -> tuple[Any, ...]:
    if not isinstance(operand, Strided):
        return (operand if isinstance(operand, Tensor) else None, *[None] * 5)
    data, inner, step, middle, middle_step, outer_step = operand
    return data, inner, step or None, middle, middle_step or None, outer_step or None


def _block_size(logits: Tensor) -> int:
    return THREADS * OWN_ELEMENTS // (2 if logits.dtype == torch.float64 else 1)


def _programs(logits: Tensor) -> int:
    return triton.cdiv(logits.numel(), BLOCKS * _block_size(logits))


def _run(
    batch: Batch,
    scale: Tensor | float,
    skip_if_one: Tensor | None,
    losses: Tensor | None,
    slopes: Tensor | None,
    partial_sums: Tensor | None,
) -> None:
    logits, loss, size = batch.logits, batch.loss, batch.logits.numel()
    factor, factors = (None, 1.0) if isinstance(scale, float) else (None, scale) if scale.dim() else (scale, 1.0)  # type: ignore[union-attr]
    is_plain = batch.weight is batch.pos_weight is batch.mask is None and loss == Loss() and logits.itemsize <= 4
    launch(
        _elementwise,
        (_programs(logits),),
        logits,
        size=size,
        operands=tuple(map(_described, walk(batch, factors, losses, slopes))),
        outputs=(losses, slopes, partial_sums),
        factor=factor,
        skip_if_one=skip_if_one,
        scale=scale if isinstance(scale, float) else 1.0,
        smoothing=loss.smoothing or 0.0,
        alpha=loss.alpha or 0.0,
        gamma=loss.gamma or 0.0,
        SMOOTH=loss.smoothing is not None,
        BALANCE=loss.alpha is not None,
        FOCUS=loss.gamma is not None,
        SQUARE=loss.gamma == 2,
        OF_PROBABILITY=loss.of_probability,
        SLACK=target_slack(batch.target.dtype, logits.dtype),
        SMALL=size < 2**31,
        BLOCK=_block_size(logits),
        BLOCKS=BLOCKS,
        num_warps=THREADS // 32,
        maxnreg=96 if is_plain else 168,  # left alone, ptxas trades resident threads for registers
    )


@checked(torch_ops.elementwise, of_batch)
def elementwise(batch: Batch, scale: Tensor | float, losses: Tensor | None, slopes: Tensor | None) -> Tensor:
    partial_sums = batch.logits.new_empty(_programs(batch.logits), dtype=torch.float64)
    _run(batch, scale, None, losses, slopes, partial_sums)
    return partial_sums.sum()


def _recomputed(batch: Batch, scale: Tensor | float, upstream: Tensor, slopes: Tensor) -> None:
    torch_ops.elementwise(batch, scale * upstream, None, slopes)


@checked(_recomputed, of_batch)
def rescale(batch: Batch, scale: Tensor | float, upstream: Tensor, slopes: Tensor) -> None:
    """Each program reads the upstream gradient on the device, and leaves at once if it is 1."""
    _run(batch, scale * upstream, None if upstream.dim() else upstream, None, slopes, None)


@triton.jit(do_not_specialize=["size"])
def _count(mask: tl.tensor, size: tl.tensor, counts: tl.tensor, BLOCK: tl.constexpr, DTYPE: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    if start + BLOCK > size:
        count = tl.sum(tl.load(mask + index, mask=index < size, other=0).to(tl.int32))
    else:
        count = tl.sum(tl.load(mask + index).to(tl.int32))
    tl.store(counts + tl.program_id(0), count)


def add_up(values: Tensor) -> Tensor:
    """torch would copy a mask to int64 to add it up."""
    return _count_true(values) if values.dtype == torch.bool else torch_ops.add_up(values)


@checked(torch_ops.add_up, of_mask)
def _count_true(values: Tensor) -> Tensor:
    counts = values.new_empty(triton.cdiv(values.numel(), SUMMED_BLOCK), dtype=torch.float64)
    mask = values.permute(*values.dim_order()).contiguous() if values.dim() else values
    launch(_count, counts.shape, values, mask, values.numel(), counts, BLOCK=SUMMED_BLOCK, num_warps=8)
    return counts.sum()
