"""Changes of variables in which J is nearly round: from the whole Hessian, or from its diagonal.

`whiten` takes a gradient into those variables, where its squared length is the Newton decrement,
twice the height of J above its minimum. `unwhiten` takes a step back to θ.
"""

import numpy as np
import torch

from .examples import Block
from .hessian import Hessian
from .objective import SCRATCH_ROWS, Objective, curvature_at, dot

EPSILON = 2.0**-52
FADED = 1e-3
MAX_FADED_ROWS = 1024


class FullMetric:
    def __init__(self, hessian: Hessian, l2: float) -> None:
        self.hessian, self.factor = hessian, hessian.factor(l2)
        self._objective, self._free = hessian.sample.objective, hessian.free

    def _solve(self, triangle: torch.Tensor, vector: np.ndarray, upper: bool) -> np.ndarray:
        solution = torch.linalg.solve_triangular(triangle, torch.from_numpy(vector[:, None]), upper=upper)
        return self._objective.team.agree(solution.numpy()[:, 0])

    def whiten(self, gradient: np.ndarray) -> np.ndarray:
        return self._solve(self.factor.R.T, gradient[self._free] / self.factor.scale, upper=False)

    def unwhiten(self, step: np.ndarray) -> np.ndarray:
        full = np.zeros(self._objective.columns + 1)
        full[self._free] = self._solve(self.factor.R, step, upper=True) / self.factor.scale
        return full

    def noise(self, theta: np.ndarray) -> float:
        """The decrement that rounding alone causes, in the logits and in the gradient."""
        return (4 * EPSILON * (dot(np.abs(theta[self._free]), self.factor.scale) + 1 / self.factor.least_pivot)) ** 2

    def holds(self, theta: np.ndarray, newton_step: np.ndarray) -> bool:
        """Whether a small decrement in this metric means that a finite minimum is near.

        A row has faded if it has lost most of the curvature that the Hessian counted, or if the step
        would still move it far. Where the other rows hold every direction, the step can be made up by
        reweighting their residuals without a change of sign, which proves that they are not separated.
        """
        objective, hessian, faded_rows = self._objective, self.hessian, []
        for X, weights in hessian.sample:
            counted, moves = hessian.factors(X), objective.logits(X, newton_step).abs_()
            faded = curvature_at(objective.logits(X, theta)) < counted * moves.mul_(10).clamp_(min=FADED)
            if faded.any():
                faded_rows.append(hessian.rows(X[faded], (weights * counted)[faded]).cpu())
            if sum(map(len, faded_rows)) > MAX_FADED_ROWS:
                break
        faded_rows = [rows for shard in objective.team.gather(lambda: faded_rows) for rows in shard]
        if not faded_rows or sum(map(len, faded_rows)) > MAX_FADED_ROWS:
            return not faded_rows
        whitened = hessian.whiten_rows(torch.cat(faded_rows), self.factor)
        excess = -(whitened @ whitened.T if len(whitened) < len(self._free) else whitened.T @ whitened)
        excess.diagonal().add_(0.8)  # positive definite if they hold under 80% of every direction
        return not objective.team.agree(np.array([float(torch.linalg.cholesky_ex(excess)[1])]))[0]


class DiagonalMetric:
    """Centres and scales each column by its curvature-weighted moments. It takes O(n) memory."""

    def __init__(self, objective: Objective, theta: np.ndarray, l2: float) -> None:
        self._objective, self._l2, mass = objective, l2, np.zeros(1)

        def row_weights(block: Block) -> torch.Tensor:
            weights = objective.weights(block) * curvature_at(objective.logits(block.X, theta))
            mass[0] += float(weights.sum())
            return weights

        if theta[:-1].any():
            first, second = objective.moments(row_weights)
            total = objective.team.add(mass)[0]
        else:
            total = float(curvature_at(torch.from_numpy(theta[-1:])))
            first, second = total * objective.mean, total * objective.mean_square
        self._centre = first / total if objective.bias and total else np.zeros_like(first)
        diagonal = np.append(np.maximum(second - self._centre * first, 1e-12 * second) + l2, total)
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

    def holds(self, theta: np.ndarray, newton_step: np.ndarray) -> bool:
        """A penalty makes the minimum finite. Without one, the step must leave every logit nearly alone."""
        if self._l2:
            return True
        objective = self._objective
        blocks = objective.examples.blocks(SCRATCH_ROWS)
        moving = sum(float(objective.weights(b) @ (objective.logits(b.X, newton_step).abs() > 0.01).double()) for b in blocks)
        return not objective.team.add(np.array([moving], float))[0]
