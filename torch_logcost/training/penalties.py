"""What is added to J. The bias is never penalised."""

import math
from typing import NamedTuple

import numpy as np

from .data.layout import Layout, dot


class Ridge(NamedTuple):
    """(l2 / 2)·|w|². With l2 = 0 it is no penalty."""

    l2: float = 0.0

    @property
    def guarantees_minimum(self) -> bool:
        """Whether there is exactly one minimum, whatever the data."""
        return self.l2 > 0

    @property
    def biases_estimates(self) -> bool:
        return self.l2 > 0

    def scaled(self, factor: float) -> "Ridge":
        return Ridge(self.l2 * factor)

    def value(self, theta: np.ndarray) -> float:
        return self.l2 / 2 * dot(Layout.weights(theta), Layout.weights(theta)) if self.l2 else 0.0

    def add_gradient(self, theta: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Adds the gradient at θ to `out`. It is linear, so this is also the Hessian's product with θ."""
        if self.l2:
            Layout.weights(out)[...] += self.l2 * Layout.weights(theta)
        return out

    def curvature(self, layout: Layout) -> np.ndarray:
        """The diagonal of the Hessian."""
        return layout.join(np.full(layout.columns, self.l2), 0.0)

    def duality_gap(self, residual: np.ndarray) -> float:
        """The penalty's term in the duality gap, where the dual point leaves this residual in the weights."""
        square = dot(Layout.weights(residual), Layout.weights(residual))
        return square / (2 * self.l2) if self.l2 else math.inf if Layout.weights(residual).any() else 0.0
