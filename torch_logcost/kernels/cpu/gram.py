"""The upper triangle of AᵀA. torch has no such product, and its general one takes two to four times as long."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .jit.launch import Kernel, add_tasks
from .jit.memory import WHOLE, advance, load, prefetch, register, store
from .jit.simd import length, repeat
from .matmul import DEPTH, Matrix, add_strip, corner
from .matrices import describe, stored

LONG_ROW = 16  # entries; with fewer, threads spend their time on each other's rows
# Each part of the rows has sums of its own, which costs memory. Threads that share rows ran at 300 GFLOPS, not 450.
MAX_PARTS, PARTS_BYTES = 8, 2**22
PART_WORK = 2**21  # multiplications, about 10 µs


class _Plan(NamedTuple):
    rows: int
    columns: int
    stride: int  # of a row of sums, and of a row of A
    part_rows: int
    dealers: int  # tasks that share one part's strips


@Kernel
def _gram(task: int, plan: Any, X: Any, shift: Any, scale: Any, weight: Any, panels: Any, out: Any) -> float:
    """Strips of columns grow longer to the right, so they are dealt out to the tasks back and forth."""
    (part, dealer), n, stride = divmod(task, plan.dealers), plan.columns, plan.stride
    like, exact = repeat(register(out), 2), register(scale)
    A, sums = advance(panels, task * DEPTH * stride), Matrix(advance(out, part * (n + 1) * stride), stride, 1)
    for start in range(part * plan.part_rows, min((part + 1) * plan.part_rows, plan.rows), DEPTH):
        depth = min(DEPTH, plan.rows - start)
        for row in range(depth):
            root, x = math.sqrt(weight[start + row]), advance(X.data, (start + row) * X.row_step)
            for j in range(0, n, length(exact)):
                prefetch(advance(x, 4 * X.row_step + j), 0, 1, 3)
                values = (load(x, j, n - j, exact) - load(shift, j, n - j, exact)) * load(scale, j, n - j, exact)
                store(A, row * stride + j, WHOLE, values * root)
            A[row * stride + n] = root * scale[n]
        for left in range(0, n + 1, length(like)):
            turn = left // length(like) % (2 * plan.dealers)
            if min(turn, 2 * plan.dealers - 1 - turn) == dealer:
                strip, height = corner(sums, 0, left), min(left + length(like), n + 1)
                right = Matrix(advance(A, left), stride, 1)
                add_strip(Matrix(A, 1, stride), right, strip, strip, height, depth, n + 1 - left, like)
    return 0.0


def gram(chunks: Iterable[tuple[Tensor, Tensor]], shift: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    size = len(scale)
    stride = -(-size // 16) * 16 | 16  # whole cache lines, in an odd number so that rows spread over the cache
    most_parts = max(1, min(MAX_PARTS, PARTS_BYTES // (size * stride * dtype.itemsize)))
    out = panels = scale.new_empty(0, dtype=dtype)
    for X, weight in chunks:
        m = len(X)
        parts = 1 << max(1, min(most_parts, m // DEPTH, m * size * size // PART_WORK)).bit_length() - 1
        # Each entry is one task's sum for each part, so the count of dealers does not change it.
        dealers = max(1, min(-(-torch.get_num_threads() // parts), size // 64))
        if len(out) < parts * size * stride:
            out = torch.nn.functional.pad(out, (0, parts * size * stride - len(out)))
        if len(panels) < parts * dealers * DEPTH * stride:
            panels = out.new_empty(parts * dealers * DEPTH * stride)
        X, plan = (
            X if X.stride(1) == 1 else X.contiguous(),
            _Plan(m, size - 1, stride, -(-m // (parts * DEPTH)) * DEPTH, dealers),
        )
        _gram(parts * dealers, plan, Matrix(X, X.stride(0), 1), shift, scale, weight.contiguous(), panels, out)
    if not len(out):
        return out.new_zeros(size, size)
    return add_tasks(out, len(out) // (size * stride)).view(size, stride)[:, :size]


@Kernel
def _sparse_gram(
    task: int, tasks: int, X: Any, m: int, shift: Any, weight: Any, scale: Any, places: Any, n: int, out: Any
) -> float:
    """Each task owns some rows of `out`. The ones are one more entry, after each row's stored ones."""
    for row in range(m):
        start, stop = X.starts[row], X.starts[row + 1]
        for k in range(start, stop + 1):
            column = X.indices[k] if k < stop else X.columns
            if places[column] >= 0 and places[column] % tasks == task:
                factor = (stored(X, k, shift, False) if k < stop else 1.0) * scale[column] * weight[row]
                sums = advance(out, places[column] * n)
                for other in range(start, stop):
                    if places[X.indices[other]] >= 0:
                        sums[places[X.indices[other]]] += factor * (
                            stored(X, other, shift, False) * scale[X.indices[other]]
                        )
                if places[X.columns] >= 0:
                    sums[places[X.columns]] += factor * scale[X.columns]
    return 0.0


def add_sparse_gram(
    X: Tensor, shift: Tensor | None, weight: Tensor, scale: Tensor, places: Tensor, out: Tensor
) -> None:
    described, m = describe(X), X.shape[0]
    assert described is not None
    tasks = torch.get_num_threads() if described[1] > LONG_ROW * m else 1
    _sparse_gram(tasks, tasks, described[0], m, shift, weight.contiguous(), scale, places, len(out), out)
