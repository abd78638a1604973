"""The upper triangle of AᵀA. torch has no such product, and its general one takes two to four times as long."""

from typing import Any

import torch
from torch import Tensor

from .jit.launch import Kernel
from .jit.memory import REGISTER_BYTES, advance, register
from .jit.simd import length, repeat
from .matmul import DEPTH, Matrix, add_strip
from .matrices import describe, stored

LONG_ROW = 16  # entries; with fewer, threads spend their time on each other's rows


@Kernel
def _gram(task: int, tasks: int, A: Any, m: int, n: int, out: Any) -> float:
    """Strips of columns grow longer to the right, so they are dealt out to the tasks back and forth."""
    like = repeat(register(A), 2)
    width = length(like)
    for start in range(0, m, DEPTH):
        for strip in range(-(-n // width)):
            turn = strip % (2 * tasks)
            if min(turn, 2 * tasks - 1 - turn) == task:
                rows, left = advance(A, start * n), strip * width
                sums, height, depth = Matrix(advance(out, left), n, 1), min(left + width, n), min(DEPTH, m - start)
                add_strip(
                    Matrix(rows, 1, n), Matrix(advance(rows, left), n, 1), sums, sums, height, depth, n - left, like
                )
    return 0.0


def add_gram(A: Tensor, out: Tensor) -> None:
    # Each entry is one task's sum, in row order, so the count of tasks does not change it.
    tasks = min(torch.get_num_threads(), -(-A.shape[1] * A.itemsize // (2 * REGISTER_BYTES)))
    _gram(tasks, tasks, A.contiguous(), *A.shape, out)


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
