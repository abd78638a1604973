"""Coordinate descent on a Gram matrix."""

from typing import Any

from torch import Tensor

from ..coordinates import sweep_coordinates
from .jit.inlining import inline
from .jit.launch import Kernel
from .jit.memory import accumulate, load, register
from .jit.simd import length, repeat

inline(sweep_coordinates)


@inline
def _add_row(j: int, multiple: float, context: Any) -> None:
    matrix, n, gradient = context
    like = repeat(register(gradient), 2)
    for i in range(0, n, length(like)):
        accumulate(gradient, i, n - i, load(matrix, j * n + i, n - i, like) * multiple)


@Kernel
def _descend(
    task: int, matrix: Any, n: int, thresholds: Any, x: Any, gradient: Any, sweeps: int, enough: float
) -> float:
    return sweep_coordinates(_add_row, (matrix, n, gradient), n, thresholds, x, gradient, sweeps, enough)


def descend_coordinates(
    matrix: Tensor, thresholds: Tensor, x: Tensor, gradient: Tensor, sweeps: int, enough: float
) -> float:
    return _descend(1, matrix, len(x), thresholds, x, gradient, sweeps, enough)
