"""A head start for a penalised fit with more columns than rows.

There the optimum is w = Xᵀα, so L-BFGS can run on vectors as long as the rows, with K = X·Xᵀ as the preconditioner.
Its parameters are (α, K·α, c): the logits are carried along, so a step takes one product with K and trials take none.
"""

from collections.abc import Callable

import numpy as np
import torch

from ...kernels import backend_for
from ...kernels.contract import Batch
from ..curvature.kernel_matrix import KernelMatrix
from ..data.dataset import Dataset
from ..data.products import dot
from ..objective import Objective, Point
from ..penalties import Penalty
from .lbfgs import Memory
from .line_search import line_search

LEAST_MEMORY, MOST_MEMORY = 8, 48  # on text, 48 takes a quarter fewer steps than 20
PATIENCE = 100  # steps in which the gap must fall tenfold, or the main loop's scaling will do better
WEAK_PENALTY = 2.0  # the typical curvature over the penalty's, from which a fit takes over 30 steps
ROUGH_GAP = 1e-11  # as a share of the cost, to which a float32 K can be trusted


def suits(data: Dataset) -> bool:
    return data.layout.columns > data.rows and data.ranks.is_alone


class RowSpace:
    """Keeps K and its last point, for the next penalty."""

    def __init__(self, data: Dataset, kernel: KernelMatrix) -> None:
        self._data, self._rows, every = data, data.rows, slice(0, data.rows)
        self._shares = data.response.shares(every).cpu()
        self._labels = data.response.labels(every).cpu()
        self._offsets = 0.0 if (offsets := data.response.offsets(every)) is None else offsets.double().cpu().numpy()
        self._centring = self._shares.numpy() * data.layout.has_bias
        self._kernel = kernel
        self._mean_squared_length = float(data.layout.weights(data.mean_square).sum())
        # Sweeping the memory should cost no more than a pass.
        self._memory_size = min(max(data.entries // (4 * data.rows), LEAST_MEMORY), MOST_MEMORY)
        self._parameters: np.ndarray | None = None

    def approach(
        self, objective: Objective, start: Point, tol: float, steps: int, record: Callable[[float], object]
    ) -> Point:
        """From zero weights, or its last point. If it does no better, it gives `start` back and records nothing."""
        if self._parameters is None:
            self._parameters = np.append(np.zeros(2 * self._rows), self._data.layout.bias(start.theta))
        parameters = self._parameters
        costs: list[float] = []
        if self._kernel.is_rough and tol < ROUGH_GAP:
            parameters = self._descend(parameters, objective.penalty, ROUGH_GAP, steps, costs).copy()
            # The carried logits are as rough as K. From exact ones, the rest of the way is too short to matter.
            parameters[self._rows : -1] = self._centred(self._kernel.times(parameters[: self._rows], exact=True))
        parameters = self._descend(parameters, objective.penalty, tol, steps, costs)
        reached = objective.evaluate(self._to_theta(parameters)) if costs else start
        if not reached.cost < start.cost:
            return start
        self._parameters = parameters
        for cost in [*costs[:-1], reached.cost]:
            record(min(cost, start.cost))  # a lasso may have left a start that the first steps do not reach
        return reached

    def _descend(
        self, parameters: np.ndarray, penalty: Penalty, tol: float, steps: int, costs: list[float]
    ) -> np.ndarray:
        point, memory, gaps = self._evaluate(parameters, penalty), Memory(self._memory_size), []
        # This balances the bias against the weights, whose curvature varies; L-BFGS rescales both.
        typical = penalty.l2 + self._mean_squared_length / (8 * self._rows)
        if typical > WEAK_PENALTY * penalty.l2:
            self._kernel.expect_many_products()
        while len(costs) < steps:
            newton_step = -self._precondition(point.gradient, typical)
            gaps.append(abs(dot(point.gradient, newton_step)) * typical / (2 * penalty.l2))
            is_slow = len(gaps) > PATIENCE and min(gaps) > min(gaps[:-PATIENCE]) / 10
            if not gaps[-1] > tol / 4 * point.cost or is_slow:
                break
            direction = memory.direction(point, newton_step)
            if (found := line_search(lambda each: self._evaluate(each, penalty), point, direction)) is None:
                break
            point = found
            costs.append(point.cost)
        return point.theta

    def _evaluate(self, parameters: np.ndarray, penalty: Penalty) -> Point:
        m, gradient = self._rows, np.zeros_like(parameters)
        alpha, logits, slopes = parameters[:m], parameters[m:-1], gradient[m:-1]
        batch = Batch(torch.from_numpy(logits + (self._offsets + parameters[-1])), self._labels, self._shares)
        loss = float(backend_for(batch.logits).elementwise(batch, 1.0, None, torch.from_numpy(slopes)))
        gradient[-1] = slopes.sum() * self._data.layout.has_bias
        slopes += penalty.l2 * alpha
        return Point(parameters, loss + penalty.l2 / 2 * dot(alpha, logits), gradient)

    def _precondition(self, gradient: np.ndarray, typical: float) -> np.ndarray:
        """With the columns centred, which parts the weights from the bias."""
        alpha = gradient[self._rows : -1] / typical
        alpha -= alpha.sum() * self._centring
        return np.concatenate([alpha, self._centred(self._kernel.times(alpha)), 8 * gradient[-1:]])

    def _centred(self, logits: np.ndarray) -> np.ndarray:
        return logits - dot(self._centring, logits)

    def _to_theta(self, parameters: np.ndarray) -> np.ndarray:
        layout, w = (
            self._data.layout,
            self._kernel.weights(self._data.design.on_device(parameters[: self._rows])).cpu().numpy(),
        )
        return layout.join(w, (parameters[-1] - dot(layout.weights(self._data.mean), w)) * layout.has_bias)
