"""A head start for many labels: L-BFGS on all at once, with two matmuls a step.

In the basis that diagonalises the centred Gram matrix, a label's Hessian is near its mean curvature times the
eigenvalues, plus the penalty. So one decomposition preconditions every label.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..curvature.schedule import Curvature
from ..data.dataset import Dataset
from ..data.response import Response, stacked_labels
from ..objective import COST_NOISE, FLOAT32_COST_NOISE, FLOAT32_GAP, Point
from ..penalties import Penalty
from ..solver import MARGIN, Settings
from .lbfgs import MEMORY
from .line_search import is_lower

LEAST_LABELS = 7  # at 20,000 × 384, six labels took as long together as one by one
EIGEN_ROWS = 0.25  # the decomposition takes as long as a label's fit to this many rows for each column squared
MAX_STEPS, MAX_UNPENALISED_STEPS = 150, 30  # by then a label's own Hessian does better; it may also be separated
PASSES_ALONE = 12  # that a label takes by itself, besides its Hessian
LEAST_EIGENVALUE = 1e-6  # on a unit diagonal; the Gram matrix is in float32
SHORTENING, LEAST_LENGTH = 0.25, 1e-4


class _Basis(NamedTuple):
    """θ = u·vectors, and the Gram matrix in u is diag(eigenvalues). The last entry of u is the centred bias."""

    vectors: Tensor
    eigenvalues: Tensor
    penalised: Tensor  # 1 for the entries of u that the penalty sees, each with the weight l2


class Together:
    def __init__(self, data: Dataset, labels: int) -> None:
        self._data, self._labels = data, labels
        self._bases: dict[bool, _Basis] = {}
        self._too_weak = -1.0  # an l2 at which most labels were left to go on alone

    def suits(self, penalty: Penalty, labels: int, settings: Settings) -> bool:
        data, n = self._data, self._data.layout.columns
        if (
            labels < LEAST_LABELS
            or penalty.l2 <= self._too_weak
            or data.X.is_sparse
            or not penalty.is_smooth
            or settings.solver != "auto"
            or settings.firth
        ):
            return False
        return n <= data.rows and Curvature(data).affords_matrix() and EIGEN_ROWS * n**2 <= self._labels * data.rows

    def approach(
        self,
        responses: list[Response],
        thetas: np.ndarray,
        penalty: Penalty,
        settings: Settings,
        report: Callable[[float], object],
    ) -> list[tuple[Point, list[float]] | None]:
        """For each label a point, evaluated in float64, and the costs on the way. None where it is of no help."""
        key = penalty.guarantees_minimum
        basis = self._bases[key] = self._bases.get(key) or self._diagonalise(penalty)
        descent = _Descent(self._data, responses, thetas, penalty, basis, settings.tol)
        steps = min(settings.max_iter, MAX_STEPS if penalty.guarantees_minimum else MAX_UNPENALISED_STEPS)
        if self._data.fast_dtype == torch.float32:
            steps = descent.run(torch.float32, steps, report)
        descent.run(torch.float64, steps, report)
        is_done = self._data.ranks.broadcast(1 * descent.is_done(0.0)) > 0
        if 2 * is_done.sum() < len(is_done):
            self._too_weak = penalty.l2
        is_useful = is_done | penalty.guarantees_minimum
        found = zip(
            descent.thetas, descent.costs.tolist(), descent.gradients, descent.histories, is_useful, strict=True
        )
        return [(Point(theta, cost, gradient), costs) if ok else None for theta, cost, gradient, costs, ok in found]

    def _diagonalise(self, penalty: Penalty) -> _Basis:
        data, layout = self._data, self._data.layout
        gram = Curvature(data.without_offset()).flat_gram(1 + self._labels / 8)
        unit, scale = gram.symmetric(Penalty())
        matrix, columns = (
            4 * unit.double().numpy() * np.outer(scale, scale),
            np.array(layout.columns_among(gram.free), int),
        )
        count, means = len(columns), np.zeros(len(columns))
        if layout.has_bias:
            means = matrix[-1, :count] / matrix[-1, -1]
        centred = matrix[:count, :count] - np.outer(means, means) * matrix[-1, -1]
        units = np.sqrt(np.maximum(centred.diagonal(), 1e-300))
        if penalty.guarantees_minimum:
            units = np.ones(count) if penalty.scales is None else penalty.scales[columns]
        centred[np.diag_indices(count)] *= 1 + LEAST_EIGENVALUE
        eigenvalues, rotation = torch.linalg.eigh(torch.from_numpy(centred / np.outer(units, units)))
        vectors = np.zeros((count + 1, layout.size))
        vectors[:count, columns] = rotation.numpy().T / units
        layout.bias(vectors)[...] = np.append(-np.einsum("kj,j", vectors[:count, columns], means), layout.has_bias)
        parts = vectors, np.append(eigenvalues.clamp(min=1e-300), 1), np.append(np.ones(count), 0)
        return _Basis(*(torch.from_numpy(data.ranks.broadcast(part)) for part in parts))


class _Descent:
    """Arrays have a leading axis of labels. A label whose step fails tries a shorter one with the others' next."""

    def __init__(
        self, data: Dataset, responses: list[Response], thetas: np.ndarray, penalty: Penalty, basis: _Basis, tol: float
    ) -> None:
        self._data, self._responses, self._penalty, self._basis, self._tol = data, responses, penalty, basis, tol
        self.thetas, self.gradients, self.costs = thetas, np.zeros_like(thetas), np.zeros(len(thetas))
        self.histories: list[list[float]] = [[] for _ in thetas]
        shares = torch.from_numpy(np.array([[response.positive_share] for response in responses]))
        self._curvatures = (shares * (1 - shares)).clamp(min=1e-6)
        alone = Curvature(data)
        self._time_alone, self._steps = (PASSES_ALONE + alone.matrix_price()) * alone.pass_time(), 0
        self._pairs: list[tuple[Tensor, Tensor, Tensor]] = []  # steps, changes of the gradient, 1 / their products
        self._targets: tuple[np.ndarray, Tensor] = np.empty(0), torch.from_numpy(np.empty(0))

    def run(self, dtype: torch.dtype, steps: int, report: Callable[[float], object]) -> int:
        """Until each label is as near as this precision can bring it. Gives the steps that are left."""
        floor, noise = (FLOAT32_GAP, FLOAT32_COST_NOISE) if dtype == torch.float32 else (0.0, COST_NOISE)
        broadcast, lengths = self._data.ranks.broadcast, np.ones(len(self.thetas))
        self.costs, self.gradients = self._evaluate(np.arange(len(self.thetas)), self.thetas, dtype)
        while steps and len(active := np.flatnonzero(broadcast(1 * (~self.is_done(floor) & (lengths > LEAST_LENGTH))))):
            if not self._pays(len(active)):
                break
            gradient = self._in_basis(self.gradients)
            step = self._direction(gradient) * torch.from_numpy(lengths[:, None])
            moves = broadcast((step @ self._basis.vectors).numpy()[active])
            costs, gradients = self._evaluate(active, self.thetas[active] + moves, dtype)
            start_slopes, slopes = (np.einsum("kj,kj->k", each, moves) for each in (self.gradients[active], gradients))
            before = self.costs[active]
            fell = is_lower(costs / before - 1, slopes / before, start_slopes / before, 1, noise) & (start_slopes < 0)
            for label in (moved := active[fell]):
                self.histories[label].append(float(self.costs[label]))
            self.thetas[moved] += moves[fell]
            self.costs[moved], self.gradients[moved] = costs[fell], gradients[fell]
            lengths[active] = np.where(fell, 1, SHORTENING * lengths[active])
            self._learn(step, self._in_basis(self.gradients) - gradient)
            report(float(self.costs.mean()))
            steps, self._steps = steps - 1, self._steps + 1
        return steps

    def _pays(self, labels: int) -> bool:
        """Whether as many steps again would take less time than these labels need alone.

        A weak penalty leaves a label's curvature on few rows, which the shared basis does not know. The rates are
        nanoseconds, from 1,797 × 64 and 20,000 × 384.
        """
        data = self._data
        step_time = 5e5 + labels * (0.02 * data.entries + 2 * data.rows + 0.1 * data.layout.size**2)
        return self._steps * step_time < labels * self._time_alone

    def is_done(self, floor: float) -> np.ndarray:
        """Whether a label's proof is in reach, or its estimated height is under `floor`, as a share of its cost."""
        gradient, layout, penalty = self._in_basis(self.gradients), self._data.layout, self._penalty
        estimates = (gradient.square() / self._diagonal()).sum(1).numpy() / (2 * self.costs)
        if not penalty.guarantees_minimum:  # the proof will be on a sample of the rows
            return estimates <= max(floor, self._tol / 100 / MARGIN)
        squares = np.square(self.gradients) + np.square(layout.bias(self.gradients))[:, None] * self._data.mean_square
        gaps = (layout.weights(squares) / penalty.ridge).sum(1) / (2 * self.costs)
        # float32 leaves room for its own rounding, so that float64 has only to confirm.
        return (gaps <= self._tol / (MARGIN if floor else 1.5)) | (estimates <= max(floor, self._tol * 1e-6))

    def _evaluate(self, labels: np.ndarray, thetas: np.ndarray, dtype: torch.dtype) -> tuple[np.ndarray, np.ndarray]:
        if not np.array_equal(labels, self._targets[0]):
            self._targets = labels, stacked_labels([self._responses[label] for label in labels])
        costs, gradients = self._data.many_costs(self._targets[1], thetas, dtype)
        penalties = (self._penalty.ridge * np.square(self._data.layout.weights(thetas))).sum(1) / 2
        return costs + penalties, self._penalty.add_gradient(thetas, gradients)

    def _in_basis(self, gradients: np.ndarray) -> Tensor:
        return torch.from_numpy(gradients) @ self._basis.vectors.T

    def _diagonal(self) -> Tensor:
        return self._curvatures * self._basis.eigenvalues + self._penalty.l2 * self._basis.penalised

    def _direction(self, gradient: Tensor) -> Tensor:
        """The two-loop recursion."""
        rest, shares = -gradient, []
        for step, change, inverse in reversed(self._pairs):
            shares.append(_dots(step, rest) * inverse)
            rest.addcmul_(change, shares[-1], value=-1)
        direction = rest.div_(self._diagonal())
        for (step, change, inverse), share in zip(self._pairs, reversed(shares), strict=True):
            direction.addcmul_(step, share - _dots(change, direction) * inverse)
        return direction

    def _learn(self, step: Tensor, change: Tensor) -> None:
        """A label that did not move has no change, and its pair counts for nothing."""
        product, eigenvalues = _dots(step, change), self._basis.eigenvalues
        is_curved = product > 0
        step, change = step.where(is_curved, 0), change.where(is_curved, 0)
        self._pairs = [*self._pairs[1 - MEMORY :], (step, change, product.reciprocal().where(is_curved, 0))]
        of_loss = change - self._penalty.l2 * self._basis.penalised * step
        curvatures = _dots(of_loss, step) / _dots(step * eigenvalues, step)
        self._curvatures = curvatures.clamp(max=0.25).where(curvatures > 0, self._curvatures)


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)
