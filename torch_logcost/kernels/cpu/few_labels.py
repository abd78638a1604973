"""A head with a few labels in one pass: a block of X stays in cache for its logits and for its gradient."""

from typing import Any

from torch import Tensor

from ..contract import Batch, target_slack
from ..layout import walk
from .elementwise import sum_losses
from .jit.launch import Kernel, add_tasks
from .jit.memory import accumulate, advance, load, register, scratch, store
from .jit.simd import length, repeat
from .matmul import DEPTH, Matrix, add_strip, corner

MAX_LABELS = 16  # one AVX-512 register; with more, the tiled matmuls are as efficient
TILE_ITEMS = DEPTH * MAX_LABELS
MAX_TASKS, TASK_ENTRIES = 16, 2**15  # each task has a gradient to clear and add up, and should take 10 µs or more


@Kernel
def _few_labels(
    task: int,
    task_rows: int,
    m: int,
    n: int,
    k: int,
    X: Any,
    w_transposed: Any,
    b: Any,
    target: Any,
    weight: Any,
    pos_weight: Any,
    mask: Any,
    scale: Any,
    slack: float,
    slopes: Any,
    gradients: Any,
) -> float:
    narrow, tile, result = register(b), scratch(b, TILE_ITEMS), 0.0
    wide, sums = repeat(narrow, 2), advance(gradients, task * k * (n + 1))
    for top in range(task * task_rows, min((task + 1) * task_rows, m), DEPTH):
        rows = min(DEPTH, m - top)
        for left in range(0, k, length(narrow)):
            logits = Matrix(advance(tile, left), k, 1)
            for j in range(0, n, DEPTH):
                start, factors = logits if j else Matrix(advance(b, left), 0, 1), advance(w_transposed, j * k + left)
                add_strip(
                    corner(X, top, j), Matrix(factors, k, 1), start, logits, rows, min(DEPTH, n - j), k - left, narrow
                )
        place = advance(tile, -top * k)  # the tile, by the element numbers of the whole
        inputs = place, place, target, weight, pos_weight, mask, scale
        result += sum_losses(top * k, (top + rows) * k, *inputs, None, None, None, None, slack, None, place)
        for i in range(0, rows * k, length(narrow)):
            store(slopes, top * k + i, rows * k - i, load(tile, i, rows * k - i, narrow))
        if gradients is not None:
            for j in range(0, n, length(wide)):
                in_w = Matrix(advance(sums, j), n, 1)
                add_strip(Matrix(tile, 1, k), corner(X, top, j), in_w, in_w, k, rows, n - j, wide)
            for left in range(0, k, length(narrow)):
                in_b = narrow
                for row in range(rows):
                    in_b += load(tile, row * k + left, k - left, narrow)
                accumulate(sums, k * n + left, k - left, in_b)
    return result


def few_labels(
    X: Tensor, w: Tensor, b: Tensor | None, batch: Batch, scale: Any, slopes: Tensor | None, differentiate: bool
) -> tuple[float, Tensor | None] | None:
    (m, n), k, (row_step, step) = X.shape, w.shape[0], X.stride()
    if k > MAX_LABELS or step != 1 or not m:
        return None
    wanted = max(1, min(MAX_TASKS, m * n // TASK_ENTRIES, m // (8 * k)))  # each has a gradient of its own to outweigh
    task_rows = -(-m // (DEPTH << wanted.bit_length() - 1)) * DEPTH
    tasks = -(-m // task_rows)
    gradients = w.new_zeros(tasks * k * (n + 1)) if differentiate else None
    _, *operands = walk(batch, scale, None, None)
    bias, slack = w.new_zeros(k) if b is None else b.contiguous(), target_slack(batch.target.dtype, w.dtype)
    total = _few_labels(
        tasks, task_rows, m, n, k, Matrix(X, row_step, 1), w.t().contiguous(), bias, *operands, slack, slopes, gradients
    )
    return total, None if gradients is None else add_tasks(gradients, tasks)
