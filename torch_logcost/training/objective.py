"""J + (l2 / 2)·|w|² over all blocks and ranks, in float64 whatever X's dtype.

The parameters are θ = (w, c), with logits (x − shift)·w + c. The shift is a typical row, so a column
with a large offset loses no digits, and the user's bias is b = c − shift·w. Without a bias, c stays 0.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import formula
from .._checks import refuse
from ..kernels import backend_for, torch_ops
from .census import take_census
from .examples import Block, Examples
from .team import Team

PROBE_ROWS = 15
SCRATCH_ROWS = 2**17  # in a block for which a few numbers a row are kept


class Point(NamedTuple):
    theta: np.ndarray
    cost: float
    gradient: np.ndarray


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Long vectors stay out of NumPy's BLAS, which would start threads that spin against torch's."""
    return float(a.dot(b) if len(a) < 8192 else np.einsum("i,i", a, b))


def flat_curvature(theta: np.ndarray) -> float:
    """Every row's curvature while the weights are 0."""
    return float(formula.curvature(torch.from_numpy(np.exp(-np.abs(theta[-1:])))))


class Objective:
    def __init__(self, examples: Examples, team: Team, bias: bool) -> None:
        self.examples, self.team, self.bias = examples, team, bias
        self.census = take_census(examples, team)
        self.columns = examples.columns
        self._equal_shares = self.on_device(np.full(min(examples.rows, SCRATCH_ROWS), 1 / self.census.mass))
        self.shift = self._typical_row() if bias else np.zeros(self.columns)
        self._shift = self.on_device(self.shift) if self.shift.any() or not examples.is_sparse else None
        self.mean_square = self.moment(self.weights, squared=True)
        if not np.isfinite(self.mean_square).all():
            team.gather(self._refuse_non_finite)
            column = np.flatnonzero(~np.isfinite(self.mean_square))[0]
            raise ValueError(f"column {column} of X is too large to square in float64; rescale it")
        self.constant = self.mean_square == 0

    @cached_property
    def mean(self) -> np.ndarray:
        return self.moment(self.weights, squared=False)

    def on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.examples.device)

    def evaluate(self, theta: np.ndarray, l2: float) -> Point:
        w, sums = theta[:-1], np.zeros(self.columns + 2)
        coefficients = self.on_device(w)
        for _, X, y, weight in self.examples.blocks():
            total, gradient = backend_for(X).linear(X, y, weight, coefficients, theta[-1], self._shift, None, True)
            assert gradient is not None
            sums[:-1] += gradient.cpu().numpy()
            sums[-1] += float(total)
        sums = self.team.add(sums) / self.census.mass
        return penalised(Point(theta, float(sums[-1]), sums[:-1]), l2)

    def shifted(self, X: Tensor) -> Tensor:
        return torch_ops.shifted(X, self._shift, torch.float64)

    def logits(self, X: Tensor, theta: np.ndarray) -> Tensor:
        return self.row_products(X, theta[:-1], squared=False).add_(theta[-1])

    def curvatures(self, X: Tensor, theta: np.ndarray) -> Tensor:
        if theta[:-1].any():
            return formula.curvature(self.logits(X, theta).abs_().neg_().exp_())
        return torch.full(X.shape[:1], flat_curvature(theta), dtype=torch.float64, device=X.device)

    def row_products(self, X: Tensor, vector: np.ndarray, squared: bool) -> Tensor:
        return backend_for(X).product(X, self._shift, self.on_device(vector), squared, False)

    def weights(self, block: Block) -> Tensor:
        """Each row's share of the total weight, for a block of up to SCRATCH_ROWS. Do not write to it."""
        if block.weight is None:
            return self._equal_shares[: len(block.y)]
        return block.weight.double() / self.census.mass

    def add_up(self, row_values: Callable[[Block], Tensor]) -> float:
        total = sum(float(row_values(block).sum()) for block in self.examples.blocks(SCRATCH_ROWS))
        return float(self.team.add(np.array([total], float))[0])

    def moment(self, row_weights: Callable[[Block], Tensor], squared: bool) -> np.ndarray:
        """Each column's weighted sum of x − shift, or of its square."""
        sums = np.zeros(self.columns)
        for block in self.examples.blocks(SCRATCH_ROWS):
            sums += backend_for(block.X).product(block.X, self._shift, row_weights(block), squared, True).cpu().numpy()
        return self.team.add(sums)

    def _typical_row(self) -> np.ndarray:
        """Medians of a few rows. Unlike means, they ignore outliers and make a constant column exactly 0."""
        shift = next(row for row in self.team.gather(self._local_medians) if row is not None)
        if self.examples.is_sparse and shift.any():  # only a column with no gaps can be shifted
            stored = np.zeros(self.columns)
            for block in self.examples.blocks():
                stored += block.X.col_indices().bincount(minlength=self.columns).cpu().numpy()
            shift = np.where(self.team.add(stored) == self.census.rows, shift, 0.0)
        return np.where(np.isfinite(shift), shift, 0.0)

    def _local_medians(self) -> np.ndarray | None:
        for start in range(0, self.examples.rows, SCRATCH_ROWS):
            y, weight = self.examples.labels(start, start + SCRATCH_ROWS)
            counted = np.arange(len(y)) if weight is None else np.flatnonzero((weight > 0).cpu().numpy())
            if len(counted):
                rows = start + counted[np.arange(PROBE_ROWS) * len(counted) // PROBE_ROWS]
                probe = self.examples.take(torch.from_numpy(rows)).to_dense().cpu().double().numpy()
                medians, may_be_full = np.zeros(self.columns), probe.all(0) | (not self.examples.is_sparse)
                medians[may_be_full] = np.sort(probe[:, may_be_full], 0)[PROBE_ROWS // 2]
                return medians
        return None

    def _refuse_non_finite(self) -> None:
        for start, X, _, _ in self.examples.blocks(SCRATCH_ROWS):
            flagged = ~self.logits(X, np.zeros(self.columns + 1)).isfinite()
            for row in flagged.nonzero()[:1].cpu() + start:
                values = self.examples.take(row).to_dense()
                refuse("X", values, ~values.isfinite(), "be finite", int(row))


def penalised(point: Point, l2: float) -> Point:
    """The point with the penalty raised by `l2`, which takes no pass over the data."""
    if not l2:
        return point
    w = point.theta[:-1]
    return Point(point.theta, point.cost + l2 / 2 * dot(w, w), point.gradient + np.append(l2 * w, 0.0))
