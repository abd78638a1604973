"""Approximate inverses of the Hessian: from a factor of it, or from its diagonal."""

from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..data.products import dot
from ..objective import Point
from ..penalties import Penalty
from .factor import RESOLVED, Factor
from .gram import Gram

EPSILON = 2.0**-52


class _Linear:
    solve: Any

    def newton_step(self, point: Point) -> np.ndarray:
        return -self.solve(point.gradient)

    def fall(self, point: Point, step: np.ndarray) -> float:
        """What the step gains, to first order."""
        return -dot(point.gradient, step)


class Factored(_Linear):
    """The exact inverse of a sample's Hessian."""

    def __init__(self, gram: Gram, factor: Factor) -> None:
        self.gram, self.factor, self.solve = gram, factor, factor.solve
        self.resolves = factor.is_full_rank and factor.least_singular_value >= RESOLVED
        # The gap that rounding in the gradient alone can feign, as a share of J.
        self.noise = (EPSILON / max(factor.least_singular_value, RESOLVED)) ** 2
        # Only sampled rows take part in the duality gap, which exceeds the estimate by about this factor.
        self.looseness = 1 / gram.hessian.sample.share


class Diagonal(_Linear):
    """Centres and scales each column by its curvature-weighted moments (Jacobi). It takes O(n) memory."""

    noise = EPSILON**2
    looseness = 1.0

    def __init__(
        self, data: Dataset, first: np.ndarray, second: np.ndarray, penalty: Penalty, free: np.ndarray
    ) -> None:
        layout = self._layout = data.layout
        total = float(layout.bias(second))
        has_bias = total > 0 and len(free) > 0 and free[-1] == layout.bias_index
        first, second = layout.weights(first), layout.weights(second)
        self._centre = first / total if has_bias else np.zeros_like(first)
        diagonal = second - self._centre * first
        # A column that is constant where rows curve must not have its rounding errors blown up.
        diagonal = np.where(diagonal > 1e-12 * second, diagonal, second) + penalty.ridge
        diagonal = layout.join(diagonal, total)
        is_free = np.zeros(layout.size, bool)
        is_free[free] = True
        self._inverse = np.divide(1, diagonal, out=np.zeros(layout.size), where=is_free & (diagonal > 1e-300))

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        layout, step = self._layout, np.empty_like(gradient)
        weights, in_bias = layout.weights(step), layout.bias(gradient)
        np.multiply(self._centre, -in_bias, out=weights)
        weights += layout.weights(gradient)
        weights *= layout.weights(self._inverse)
        layout.bias(step)[...] = in_bias * layout.bias(self._inverse) - dot(self._centre, weights)
        return step
