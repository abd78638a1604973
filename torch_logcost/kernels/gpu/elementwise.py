"""One pass over the logits gives the losses, their sum and their slopes, with every option."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import Batch, target_slack
from ..layout import Strided, walk
from .block_formula import chosen_loss, chosen_slope, example, focused, label
from .launch import launch

BLOCK = 2048


@triton.jit
def _load(
    data: tl.tensor, steps: tl.tensor, index: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr, SMALL: tl.constexpr
) -> tl.tensor:
    if steps is not None:
        inner, step, middle, middle_step, outer_step = steps
        position = index.to(tl.int32) if SMALL else index  # 64-bit division is slow
        row = position // inner
        index = (position % inner).to(tl.int64) * step + (row % middle).to(tl.int64) * middle_step
        index += (row // middle).to(tl.int64) * outer_step
    return tl.load(data + index, mask=inside, other=0).to(DTYPE)


@triton.jit
def _elementwise(
    size: tl.tensor,  # as `int`, Triton would cut it to 32 bits
    logits: tl.tensor,
    logit_steps: tl.tensor,
    target: tl.tensor,
    target_steps: tl.tensor,
    weight: tl.tensor,
    weight_steps: tl.tensor,
    pos_weight: tl.tensor,
    pos_weight_steps: tl.tensor,
    mask: tl.tensor,
    mask_steps: tl.tensor,
    factors: tl.tensor,
    factor_steps: tl.tensor,
    factor: tl.tensor,
    scale: tl.float64,
    smoothing: tl.float64,
    alpha: tl.float64,
    gamma: tl.float64,
    skip_if_one: tl.tensor,
    losses: tl.tensor,
    slopes: tl.tensor,
    partial_sums: tl.tensor,
    SMOOTH: tl.constexpr,
    BALANCE: tl.constexpr,
    FOCUS: tl.constexpr,
    OF_PROBABILITY: tl.constexpr,
    SLACK: tl.constexpr,
    SMALL: tl.constexpr,
    BLOCK: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    if skip_if_one is not None:  # noqa: SIM102  (only the outer test is settled at compile time)
        if tl.load(skip_if_one) == 1:
            return
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    weights = None if weight is None else _load(weight, weight_steps, index, inside, DTYPE, SMALL)
    z, odds, positive, negative = example(
        _load(logits, logit_steps, index, inside, DTYPE, SMALL),
        label(_load(target, target_steps, index, inside, DTYPE, SMALL), weights, SLACK),
        weights,
        None if pos_weight is None else _load(pos_weight, pos_weight_steps, index, inside, DTYPE, SMALL),
        None if mask is None else _load(mask, mask_steps, index, inside, DTYPE, SMALL),
        tl.full((), smoothing, DTYPE) if SMOOTH else None,
    )
    power = tl.full((), gamma, DTYPE) if FOCUS else None
    z, odds, positive, negative = focused(
        z, odds, positive, negative, tl.full((), alpha, DTYPE) if BALANCE else None, power
    )
    if slopes is not None:
        scaled = chosen_slope(z, odds, positive, negative, power, OF_PROBABILITY) * tl.full((), scale, DTYPE)
        if factor is not None:
            scaled *= tl.load(factor).to(DTYPE)
        if factors is not None:
            scaled *= _load(factors, factor_steps, index, inside, DTYPE, SMALL)
        tl.store(slopes + index, scaled, mask=inside)
    if partial_sums is not None:
        values = chosen_loss(z, odds, positive, negative, OF_PROBABILITY)
        tl.store(partial_sums + tl.program_id(0), tl.sum(tl.where(inside, values, 0.0)))
        if losses is not None:
            tl.store(losses + index, values, mask=inside)


def _run(
    batch: Batch,
    scale: Tensor | float,
    skip_if_one: Tensor | None,
    losses: Tensor | None,
    slopes: Tensor | None,
    partial_sums: Tensor | None,
) -> None:
    logits, loss = batch.logits, batch.loss
    operands: list[object] = []
    factor, factors = (None, 1.0) if isinstance(scale, float) else (None, scale) if scale.dim() else (scale, 1.0)  # type: ignore[union-attr]
    for operand in walk(batch, factors, losses, slopes):
        operand = None if isinstance(operand, float) else operand
        operands += [operand.data, operand[1:]] if isinstance(operand, Strided) else [operand, None]
    launch(
        _elementwise,
        triton.cdiv(logits.numel(), BLOCK),
        logits,
        logits.numel(),
        *operands,
        factor,
        scale if isinstance(scale, float) else 1.0,
        loss.smoothing or 0.0,
        loss.alpha or 0.0,
        loss.gamma or 0.0,
        skip_if_one,
        losses,
        slopes,
        partial_sums,
        SMOOTH=loss.smoothing is not None,
        BALANCE=loss.alpha is not None,
        FOCUS=loss.gamma is not None,
        OF_PROBABILITY=loss.of_probability,
        SLACK=target_slack(batch.target.dtype, logits.dtype),
        SMALL=logits.numel() < 2**31 - BLOCK,
        BLOCK=BLOCK,
        num_warps=8,
    )


def elementwise(batch: Batch, scale: Tensor | float, losses: Tensor | None, slopes: Tensor | None) -> Tensor:
    partial_sums = batch.logits.new_empty(triton.cdiv(batch.logits.numel(), BLOCK), dtype=torch.float64)
    _run(batch, scale, None, losses, slopes, partial_sums)
    return partial_sums.sum()


def rescale(batch: Batch, scale: Tensor | float, upstream: Tensor, slopes: Tensor) -> None:
    """Each program reads the upstream gradient on the device, and leaves at once if it is 1."""
    _run(batch, scale * upstream, None if upstream.dim() else upstream, None, slopes, None)
