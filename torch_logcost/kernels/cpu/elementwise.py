"""One pass over the logits gives the losses, their sum and their slopes, with every option."""

from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import overload
from torch import Tensor

from .. import torch_ops
from ..contract import Batch, target_slack
from ..layout import walk
from .jit.inlining import INLINED, inline
from .jit.launch import Kernel
from .jit.memory import advance, load, load_column, register, scratch, store
from .jit.simd import first, length, repeat, total
from .vector_formula import (
    chosen_loss,
    chosen_slope,
    example,
    focused,
    grow,
    hinge,
    label,
    log_of_grown,
    smaller_odds,
    unless_masked,
)

# Elements that are summed in the working precision, and staged at a time. A larger block takes fewer logs, but its
# seven operands must fit L1, and a lane's running product must not pass 63 steps.
BLOCK = 1024
TASK = 8 * BLOCK  # about 3 µs of work: below that, a second thread costs more than it gives
STAGE = BLOCK + 16  # a staged run may write one register past its end
INTERLEAVE = 4  # registers at a time: more hide exp's latency, and then spill. The best of four widths tried at 2^20


@inline
def _gather(operand: Any, start: int, count: int, like: Any, stage: Any) -> Any:
    """Copies a block of a `Strided` operand to `stage`, one run of its innermost dimension at a time."""
    rows, position = divmod(start, operand.inner)
    outer, middle = divmod(rows, operand.middle)
    done = 0
    while done < count:
        run = min(operand.inner - position, count - done)
        offset = outer * operand.outer_step + middle * operand.middle_step + position * operand.step
        source = advance(operand.data, offset)
        if operand.step == 1:
            for i in range(0, run, length(like)):
                store(stage, done + i, BLOCK, load(source, i, run - i, like))
        else:
            for i in range(0, run, 1 if operand.step else length(like)):
                store(stage, done + i, BLOCK, load_column(advance(source, i * operand.step), 0, 1, like, 1))
        done, position, middle = done + run, 0, middle + 1
        if middle == operand.middle:
            middle, outer = 0, outer + 1
    return stage


def _block(operand: Any, start: int, count: int, like: Any, stage: Any) -> Any:
    """A pointer to the operand's elements from `start` on, in a row."""


@overload(_block, strict=False, jit_options=INLINED)
def _choose_block(operand: Any, start: Any, count: Any, like: Any, stage: Any) -> Any:
    if isinstance(operand, types.BaseTuple):
        return _gather
    return lambda operand, start, count, like, stage: advance(operand, start)


@inline
def sum_losses(
    begin: int,
    end: int,
    precision: Any,
    logits: Any,
    target: Any,
    weight: Any,
    pos_weight: Any,
    mask: Any,
    scale: Any,
    smoothing: Any,
    alpha: Any,
    gamma: Any,
    of_probability: Any,
    slack: float,
    losses: Any,
    slopes: Any,
) -> float:
    """Of the elements from `begin` to `end`, in the precision of the pointer that is given for that."""
    narrow = register(precision)
    like = repeat(narrow, INTERLEAVE)
    result, odds = 0.0, scratch(like, BLOCK)
    # Where every element has a mass of 1 and only the sum is wanted, one log serves a whole block.
    shares_log = weight is None and pos_weight is None and alpha is None and gamma is None
    shares_log = shares_log and of_probability is None and losses is None
    for start in range(begin, end, BLOCK):
        count = min(BLOCK, end - start)
        zs = _block(logits, start, count, narrow, scratch(like, STAGE))
        ys = _block(target, start, count, narrow, scratch(like, STAGE))
        weights = _block(weight, start, count, narrow, scratch(like, STAGE))
        pos_weights = _block(pos_weight, start, count, narrow, scratch(like, STAGE))
        masks = _block(mask, start, count, narrow, scratch(like, STAGE))
        scales = _block(scale, start, count, narrow, scratch(like, STAGE))
        # The exponentials get a loop of their own: two short chains of work fill the processor better than one long.
        sums, product = like, like
        for i in range(0, count if of_probability is None else 0, length(like)):
            left = count - i
            kept = load(masks, i, left, like)
            values = smaller_odds(unless_masked(load(zs, i, left, like), kept))
            store(odds, i, BLOCK, values)
            product = grow(product, unless_masked(values if left >= length(like) else first(values, left), kept))
        for i in range(0, count, length(like)):
            left = count - i
            kept, each_weight = load(masks, i, left, like), load(weights, i, left, like)
            y = label(unless_masked(load(ys, i, left, like), kept), each_weight, slack)
            z, _, positive, negative = example(
                load(zs, i, left, like), y, each_weight, load(pos_weights, i, left, like), kept, smoothing
            )
            z, e, positive, negative = focused(z, load(odds, i, BLOCK, like), positive, negative, alpha, gamma)
            values = (
                hinge(z, positive, negative) if shares_log else chosen_loss(z, e, positive, negative, of_probability)
            )
            gradient = chosen_slope(z, e, positive, negative, gamma, of_probability)
            sums += values if left >= length(like) else first(values, left)
            store(slopes, start + i, left, gradient * load(scales, i, left, like))
            store(losses, start + i, left, values)
        result += total(sums + log_of_grown(product) if shares_log else sums)
    return result


@Kernel
def _elementwise(task: int, size: int, operands: Any) -> float:
    return sum_losses(task * TASK, min((task + 1) * TASK, size), *operands)


def elementwise(batch: Batch, scale: Tensor | float, losses: Tensor | None, slopes: Tensor | None) -> float:
    logits, size = batch.logits, batch.logits.numel()
    slack = target_slack(batch.target.dtype, logits.dtype)
    operands = walk(batch, scale, losses, slopes)
    return _elementwise(-(-size // TASK), size, (logits, *operands, *batch.loss, slack, losses, slopes))


def rescale(batch: Batch, scale: Tensor | float, upstream: Tensor, slopes: Tensor) -> None:
    torch_ops.rescale(batch, scale, upstream, slopes, elementwise)


def add_up(values: Tensor) -> float:
    """In NumPy, whose order of addition does not depend on the thread count."""
    array = values.detach().numpy()
    return float(np.count_nonzero(array) if values.dtype == torch.bool else array.sum())
