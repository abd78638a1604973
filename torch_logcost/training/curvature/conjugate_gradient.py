"""Solves a Newton system by preconditioned conjugate gradients (Hestenes and Stiefel, 1952)."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..data.products import dot
from ..penalties import Penalty
from .hessian import Hessian

LEAST_CURVATURE = 1e-20  # along a flatter direction it would chase rounding errors through the null space


class Iterate(NamedTuple):
    """The arrays are overwritten by the next iterate."""

    step: np.ndarray
    residual: np.ndarray  # gradient + H·step
    remaining: float  # the residual's squared length under the preconditioner


def conjugate_gradient(
    hessian: Hessian, penalty: Penalty, precondition: Callable[[np.ndarray], np.ndarray], gradient: np.ndarray
) -> Iterator[Iterate]:
    """Steps that approach −H⁻¹·gradient, from 0, for a pass each. It ends only if it can go no further."""
    step, residual = np.zeros_like(gradient), gradient.copy()
    direction = precondition(residual)
    length = remaining = dot(residual, direction)  # the direction's, squared, in the preconditioner's norm
    yield Iterate(step, residual, remaining)
    while remaining > 0:
        product = penalty.add_gradient(direction, hessian.times(direction))
        if not (curvature := dot(direction, product)) > LEAST_CURVATURE * length:
            return
        _add(step, direction, -remaining / curvature)
        _add(residual, product, -remaining / curvature)
        solved = precondition(residual)
        before, remaining = remaining, dot(residual, solved)
        yield Iterate(step, residual, remaining)
        direction = _add(solved, direction, remaining / before)
        length = remaining + (remaining / before) ** 2 * length


def _add(out: np.ndarray, vector: np.ndarray, multiple: float) -> np.ndarray:
    """NumPy would take two sweeps and a temporary."""
    torch.from_numpy(out).add_(torch.from_numpy(vector), alpha=multiple)
    return out
