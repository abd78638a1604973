"""Changes of variables in which J is nearly round: from the whole Hessian, or from its diagonal.

`whiten` takes a gradient into those variables, where its squared length is the Newton decrement,
twice the height of J above its minimum. `unwhiten` takes a step back to θ.
"""

import numpy as np
import torch

from .._arrays import take_rows
from .examples import Block
from .flat import SINGULAR
from .hessian import Hessian
from .objective import Objective, dot, flat_curvature

EPSILON = 2.0**-52
FADED = 1e-3
MAX_FADED_ROWS = 1024
SCALE_STEP = 16.0


class FullMetric:
    crowding = 1.0  # the typical curvature in the whitened variables

    def __init__(self, hessian: Hessian, l2: float) -> None:
        self.hessian, self.factor, self._l2 = hessian, hessian.factor(l2), l2
        self._objective, self._free = hessian.sample.objective, hessian.free

    def _solve(self, triangle: torch.Tensor, vector: np.ndarray, upper: bool) -> np.ndarray:
        column = torch.from_numpy(vector[:, None]).to(triangle.dtype)
        solution = torch.linalg.solve_triangular(triangle, column, upper=upper)
        return self._objective.team.agree(solution.numpy()[:, 0].astype(np.float64))

    def whiten(self, gradient: np.ndarray) -> np.ndarray:
        return self._solve(self.factor.R.T, gradient[self._free] / self.factor.scale, upper=False)

    def unwhiten(self, step: np.ndarray) -> np.ndarray:
        full = np.zeros(self._objective.columns + 1)
        full[self._free] = self._solve(self.factor.R, step, upper=True) / self.factor.scale
        return full

    def noise(self, theta: np.ndarray) -> float:
        """The decrement that rounding alone causes, in the logits and in the gradient."""
        return (4 * EPSILON * (dot(np.abs(theta[self._free]), self.factor.scale) + 1 / self.factor.thinnest)) ** 2

    def holds(self, theta: np.ndarray, newton_step: np.ndarray) -> bool:
        """Whether a small decrement in this metric means that a finite minimum is near.

        A row has faded if it has lost most of the curvature that the Hessian counted, or if the step
        would still move it far. Where the other rows hold every direction, the step can be made up by
        reweighting their residuals without a change of sign, which proves that they are not separated.
        """
        if self._l2 == 0 and self.factor.thinnest < SINGULAR:
            return False
        objective, hessian, faded_rows = self._objective, self.hessian, []
        for X, weights, counted in hessian.terms():
            least_share = FADED if self._l2 else objective.logits(X, 10 * newton_step).abs_().clamp_(min=FADED)
            faded = objective.curvatures(X, theta) < counted * least_share
            places = faded.nonzero()[:, 0][: MAX_FADED_ROWS + 1]
            if len(places):
                faded_rows.append(hessian.rows(take_rows(X, places), (weights * counted)[places]).cpu())
            if sum(map(len, faded_rows)) > MAX_FADED_ROWS:
                break
        faded_rows = [rows for shard in objective.team.gather(lambda: faded_rows) for rows in shard]
        if not faded_rows or sum(map(len, faded_rows)) > MAX_FADED_ROWS:
            return not faded_rows
        whitened = hessian.whiten_rows(torch.cat(faded_rows), self.factor)
        excess = -(whitened @ whitened.T if len(whitened) < len(self._free) else whitened.T @ whitened)
        excess.diagonal().add_(0.8)  # positive definite if they hold under 80% of every direction
        return not objective.team.agree_on(float(torch.linalg.cholesky_ex(excess)[1]))


class DiagonalMetric:
    """Centres and scales each column by its curvature-weighted moments. It takes O(n) memory."""

    def __init__(self, objective: Objective, theta: np.ndarray, l2: float) -> None:
        self._objective = objective

        def row_weights(block: Block) -> torch.Tensor:
            return objective.weights(block) * objective.curvatures(block.X, theta)

        if theta[:-1].any():
            first, second = (objective.moment(row_weights, squared) for squared in (False, True))
            total = objective.add_up(row_weights)
        else:
            total = flat_curvature(theta)
            first, second = total * objective.mean, total * objective.mean_square
        self._centre = first / total if objective.bias and total else np.zeros_like(first)
        diagonal = np.maximum(second - self._centre * first, 1e-12 * second) + l2
        if l2 and objective.columns > objective.census.rows:
            # Columns of one scale keep the steps in the span of the rows, where the optimum lies.
            typical = np.median(diagonal)
            diagonal = typical * SCALE_STEP ** np.round(np.log(diagonal / typical) / np.log(SCALE_STEP))
        # Fewer rows than columns share the same trace among fewer directions. The bias is scaled to match them.
        self.crowding = max(1.0, (1 - l2 / diagonal[diagonal > 0]).clip(0).sum() / objective.census.rows)
        diagonal = np.append(diagonal, total / self.crowding)
        movable = np.append(~objective.constant, objective.bias) & (diagonal > 0)
        self._scale = np.sqrt(diagonal)
        self._inverse = movable / np.where(movable, self._scale, 1)

    def whiten(self, gradient: np.ndarray) -> np.ndarray:
        return np.append(gradient[:-1] - self._centre * gradient[-1], gradient[-1]) * self._inverse

    def unwhiten(self, step: np.ndarray) -> np.ndarray:
        full = step * self._inverse
        full[-1] -= dot(self._centre, full[:-1])
        return full

    def noise(self, theta: np.ndarray) -> float:
        return (4 * EPSILON * (dot(np.abs(theta), self._scale) + 1)) ** 2
