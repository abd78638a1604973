"""What is added to J. The bias is never penalised."""

import math

import numpy as np

from .data.layout import Layout
from .data.products import dot


class Penalty:
    """l1·Σ|s·w| + (l2 / 2)·Σ(s·w)², where s is each column's scale: its standard deviation, or else 1.

    Gradients and curvatures are those of the smooth part alone.
    """

    def __init__(self, l2: float = 0.0, l1: float = 0.0, scales: np.ndarray | None = None) -> None:
        self.l2, self.l1, self.scales = l2, l1, scales
        self.ridge: np.ndarray | float = l2 if scales is None else l2 * scales**2  # for each weight
        self.lasso: np.ndarray | float = l1 if scales is None else l1 * scales

    @property
    def guarantees_minimum(self) -> bool:
        """Whether J plus the penalty has a minimum, whatever the data."""
        return self.l2 > 0 or self.l1 > 0

    @property
    def biases_estimates(self) -> bool:
        return self.l2 > 0 or self.l1 > 0

    @property
    def is_smooth(self) -> bool:
        return not self.l1

    @property
    def is_round(self) -> bool:
        """Whether it is a multiple of |w|², which keeps the optimum in the span of the rows."""
        return self.l2 > 0 and self.is_smooth and self.scales is None

    def scaled(self, factor: float) -> "Penalty":
        return Penalty(self.l2 * factor, self.l1 * factor, self.scales)

    def of_columns(self, columns: np.ndarray) -> "Penalty":
        return self if self.scales is None else Penalty(self.l2, self.l1, self.scales[columns])

    def value(self, theta: np.ndarray) -> float:
        return self.smooth_value(theta) + (
            float((self.lasso * np.abs(Layout.weights(theta))).sum()) if self.l1 else 0.0
        )

    def smooth_value(self, theta: np.ndarray) -> float:
        if not self.l2:
            return 0.0
        w = Layout.weights(theta) if self.scales is None else Layout.weights(theta) * self.scales
        return self.l2 / 2 * dot(w, w)

    def add_gradient(self, theta: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Adds the gradient at θ to `out`. It is linear, so this is also the Hessian's product with θ."""
        if self.l2:
            Layout.weights(out)[...] += self.ridge * Layout.weights(theta)
        return out

    def curvature(self, layout: Layout) -> np.ndarray:
        """The diagonal of the Hessian."""
        return layout.join(np.broadcast_to(self.ridge, layout.columns), 0.0)

    def thresholds(self, layout: Layout) -> np.ndarray:
        """How large each parameter's gradient must be to move it from 0."""
        return layout.join(np.broadcast_to(self.lasso, layout.columns), 0.0)

    def duality_gap(self, residual: np.ndarray) -> float:
        """A smooth penalty's term in the duality gap, where the dual point leaves this residual in the weights."""
        left = Layout.weights(residual) if self.scales is None else Layout.weights(residual) / self.scales
        return dot(left, left) / (2 * self.l2) if self.l2 else math.inf if left.any() else 0.0
