"""Passes over a matrix, a cache-sized block of rows at a time, so that it is read from memory once."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import torch_ops
from ..contract import Labels, target_slack
from .jit.cache import Choice
from .jit.inlining import inline
from .jit.launch import Kernel, add_tasks
from .jit.memory import WHOLE, advance, load, register, scratch, store
from .jit.simd import first, length, repeat, total
from .matrices import MAX_BLOCK, Sweep, describe, times, times_transposed
from .vector_formula import example, grow, hinge, label, log_of_grown, loss, slope

MAX_TASKS = 128  # more would feed more threads, but each has a gradient to clear and add up
TASK_ENTRIES = 2**16  # about 5 µs of work; a launch on two threads costs about as much
SHARED_LOG_STEPS = 32  # vectors that share one log; their running product must not pass 63 steps
# X beyond the first is timed for the prefetch hint, up to the second. Anything smaller might lie in a cache.
LEAST_TIMED_BYTES, MOST_TIMED_BYTES = 2**26, 2**28


@inline
def _rows_of(task: int, plan: Any) -> range:
    return range(task * plan.task_rows, min((task + 1) * plan.task_rows, plan.rows), plan.block_rows)


@inline
def _clear(sums: Any, size: int) -> None:
    """By the task that will add to them, so that they start in its own cache."""
    if sums is not None:
        for i in range(size):
            sums[i] = 0


@inline
def _plus(values: Any, addend: Any) -> Any:
    if addend is not None:
        values = values + addend
    return values


@Kernel
def _linear(
    task: int,
    plan: Any,
    X: Any,
    labels: Any,
    slack: float,
    w: Any,
    b: float,
    shift: Any,
    slopes: Any,
    gradients: Any,
) -> float:
    like = repeat(register(w), 2)
    block = scratch(w, MAX_BLOCK)
    gradient = advance(gradients, task * (X.columns + 1))
    _clear(gradient, X.columns + 1)
    has_unit_mass = labels.weight is None and labels.pos_weight is None
    result, loss_sums, product, steps = 0.0, like, like, 0
    for start in _rows_of(task, plan):
        count = min(plan.block_rows, plan.rows - start)
        for i in range(0, count, length(like)):
            store(block, i, WHOLE, _plus(like + b, load(labels.offset, start + i, count - i, like)))
        times(X, start, count, shift, Sweep(False, True, False, plan.to_l1), w, block)
        slope_sums = like
        for i in range(0, count, length(like)):
            row, left = start + i, count - i
            weight = load(labels.weight, row, left, like)
            y = label(load(labels.target, row, left, like), weight, slack)
            pos_weight = load(labels.pos_weight, row, left, like)
            z, odds, positive, negative = example(load(block, i, WHOLE, like), y, weight, pos_weight, weight, None)
            if has_unit_mass:
                loss_sums, product = (
                    loss_sums + first(hinge(z, positive, negative), left),
                    grow(product, first(odds, left)),
                )
            else:
                loss_sums += first(loss(z, odds, positive, negative), left)
            values = first(slope(z, odds, positive, negative), left)
            slope_sums += values
            store(block, i, WHOLE, values)
            store(slopes, row, left, values)
            steps += 1
            if steps == SHARED_LOG_STEPS:
                result, loss_sums, product, steps = result + total(loss_sums + log_of_grown(product)), like, like, 0
        if gradients is not None:
            times_transposed(X, start, count, shift, Sweep(False, False, True, plan.to_l1), block, gradient)
            gradient[X.columns] += total(slope_sums)
    return result + total(loss_sums + log_of_grown(product))


@Kernel
def _normal_product(
    task: int, plan: Any, X: Any, weight: Any, w: Any, b: float, shift: Any, logits: Any, out: Any
) -> float:
    like = register(w)
    block, sums = scratch(w, MAX_BLOCK), advance(out, task * (X.columns + 1))
    _clear(sums, X.columns + 1)
    for start in _rows_of(task, plan):
        count = min(plan.block_rows, plan.rows - start)
        for i in range(0, count, length(like)):
            store(block, i, MAX_BLOCK, like + b)
        times(X, start, count, shift, Sweep(False, True, False, plan.to_l1), w, block)
        bias_sums = like
        for i in range(0, count, length(like)):
            values = load(block, i, count - i, like)
            store(logits, start + i, count - i, values)
            values = values * load(weight, start + i, count - i, like)
            bias_sums += values
            store(block, i, MAX_BLOCK, values)
        times_transposed(X, start, count, shift, Sweep(False, False, True, plan.to_l1), block, sums)
        sums[X.columns] += total(bias_sums)
    return 0.0


@Kernel
def _row_products(task: int, plan: Any, X: Any, shift: Any, squared: int, vector: Any, out: Any) -> float:
    for start in _rows_of(task, plan):
        times(
            X,
            start,
            min(plan.block_rows, plan.rows - start),
            shift,
            Sweep(squared == 1, True, True, plan.to_l1),
            vector,
            advance(out, start),
        )
    return 0.0


@Kernel
def _column_products(task: int, plan: Any, X: Any, shift: Any, squared: int, vector: Any, out: Any) -> float:
    sums = advance(out, task * X.columns)
    _clear(sums, X.columns)
    for start in _rows_of(task, plan):
        count = min(plan.block_rows, plan.rows - start)
        times_transposed(
            X, start, count, shift, Sweep(squared == 1, True, True, plan.to_l1), advance(vector, start), sums
        )
    return 0.0


class _Plan(NamedTuple):
    rows: int
    task_rows: int
    block_rows: int
    to_l1: int


@functools.lru_cache(64)
def _split(m: int, n: int, entries: int, block_rows: int, to_l1: bool) -> tuple[int, _Plan]:
    """Tasks in a power of two, which threads share evenly. Each has a gradient of its own to outweigh."""
    work = entries + 16 * m
    wanted = max(1, min(MAX_TASKS, work // max(TASK_ENTRIES, 48 * n)), min(2, work // max(TASK_ENTRIES, n)))
    task_rows = -(-m // (1 << wanted.bit_length() - 1))
    block_rows = min(block_rows, -(-max(task_rows, 1) // 8) * 8)
    task_rows = max(1, -(-task_rows // block_rows)) * block_rows
    return max(1, -(-m // task_rows)), _Plan(m, task_rows, block_rows, int(to_l1))


_hint = Choice("prefetch to L1")


def _prefetches_to_l1(X: Tensor) -> bool:
    """L2 is half again as fast on Zen 4, and L1 up to a fifth faster on Zen 5, so the first large X decides."""
    if _hint.value is None and X.layout is torch.strided and X.nbytes >= LEAST_TIMED_BYTES:
        part = X[: max(1, len(X) * MOST_TIMED_BYTES // X.nbytes)]
        (matrix, entries, block_rows), (m, n) = describe(part), part.shape  # type: ignore[misc]
        zeros, weight = X.new_zeros(n, dtype=torch.float64), X.new_zeros(m, dtype=torch.bool)

        def run(to_l1: bool) -> None:
            tasks, plan = _split(m, n, entries, block_rows, to_l1)
            _normal_product(tasks, plan, matrix, weight, zeros, 0.0, zeros, None, zeros.new_empty(tasks * (n + 1)))

        _hint.time(run)
    return bool(_hint.value)


def linear(
    X: Tensor,
    labels: Labels,
    w: Tensor,
    b: Tensor | float,
    shift: Tensor | None,
    slopes: Tensor | None,
    differentiate: bool,
) -> tuple[Tensor | float, Tensor | None]:
    described = describe(X)
    if described is None:
        return torch_ops.linear(X, labels, w, b, shift, slopes, differentiate)
    matrix, entries, block_rows = described
    m, n = X.shape
    tasks, plan = _split(m, n, entries, block_rows, _prefetches_to_l1(X))
    gradients = w.new_empty(tasks * (n + 1), dtype=torch.float64) if differentiate else None
    slack = target_slack(labels.target.dtype, w.dtype)
    result = _linear(
        tasks,
        plan,
        matrix,
        labels.map(Tensor.contiguous),
        slack,
        w.contiguous(),
        b.item() if isinstance(b, Tensor) else float(b),
        shift,
        slopes,
        gradients,
    )
    if gradients is None:
        return result, None
    gradient = add_tasks(gradients, tasks)
    # The kernel multiplies a row of weight 0 by 0, which does not remove a NaN.
    if labels.weight is not None and math.isfinite(result) and np.isnan(gradient.numpy()).any():
        return torch_ops.linear(X, labels, w, b, shift, slopes, differentiate)
    return result, gradient


def normal_product(
    X: Tensor, weight: Tensor, w: Tensor, b: float, shift: Tensor | None, logits: Tensor | None
) -> Tensor:
    described = describe(X)
    if described is None:
        return torch_ops.normal_product(X, weight, w, b, shift, logits)
    (matrix, entries, block_rows), (m, n) = described, X.shape
    tasks, plan = _split(m, n, entries, block_rows, _prefetches_to_l1(X))
    out = w.new_empty(tasks * (n + 1))
    _normal_product(tasks, plan, matrix, weight.contiguous(), w.contiguous(), b, shift, logits, out)
    return add_tasks(out, tasks)


def product(X: Tensor, shift: Tensor | None, vector: Tensor, squared: bool, transposed: bool) -> Tensor:
    described = describe(X)
    if described is None:
        return torch_ops.product(X, shift, vector, squared, transposed)
    (matrix, entries, block_rows), (m, n) = described, X.shape
    tasks, plan = _split(m, n, entries, block_rows, _prefetches_to_l1(X))
    out = vector.new_empty(tasks * n) if transposed else vector.new_zeros(m)
    (_column_products if transposed else _row_products)(
        tasks, plan, matrix, shift, int(squared), vector.contiguous(), out
    )
    return add_tasks(out, tasks) if transposed else out
