"""Solves with the rows and columns of one Gram matrix that a changing support picks out."""

import numpy as np
import torch
from torch import Tensor

from ..data.products import dot, times
from ..penalties import Penalty
from .factor import Factor
from .gram import Gram

DAMPING = {torch.float32: 1e-6, torch.float64: 1e-15}  # on a unit diagonal, so that dependent columns have a factor
RESOLVED_DAMPINGS = 10
LEAST_BORDERED = 150  # columns; the factor of fewer takes less time than the calls that a border needs
MOST_BORDER = 1 / 6  # of the factor's columns; such a border has cost about half of a new factor


class Submatrices:
    """`matrix` has a unit diagonal. A support is a mask of its rows."""

    def __init__(self, gram: Gram, penalty: Penalty) -> None:
        self.gram, self._ridge = gram, penalty.ridge
        self.matrix, self.scale = gram.symmetric(penalty)
        self._last: _Cholesky | _Bordered | None = None
        self._factor: _Cholesky | None = None

    @property
    def damping(self) -> float:
        """That the last factor needed."""
        return self._factor.damping if self._factor else 0.0

    def serves(self, penalty: Penalty) -> bool:
        return np.array_equal(penalty.ridge, self._ridge)

    def has_solved_on(self, support: np.ndarray) -> bool:
        return self._last is not None and np.array_equal(self._last.support, support)

    def solve(self, support: np.ndarray, right: np.ndarray, may_border: bool = True) -> np.ndarray:
        """The solution on the support. Both it and `right` are 0 off it. A border costs digits, and saves time."""
        if self._last is None or not self.has_solved_on(support):
            self._last = (self._bordered(support) if may_border else None) or self._factored(support)
        size = np.abs(right).max(initial=0) or 1.0  # lengths near 1 keep float32 from underflow
        return self._last.solve((right / size).astype(self.matrix.numpy().dtype)).astype(float) * size

    def descend_to_face(self, support: np.ndarray, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The move that follows the Newton step, holds each x that reaches 0, and goes on without it, to a minimum.

        An x that is 0 now has no bound. This is Lawson and Hanson's inner loop (1974), on one factor: in whitened
        coordinates, to hold a column is to project its edge out of the step.
        """
        factor, size = self._factored(support), np.abs(gradient).max(initial=0) or 1.0
        dtype, count = self.matrix.numpy().dtype, len(factor.places)
        rest = factor.whiten((gradient[None, factor.places] / -size).astype(dtype)).numpy()[0].astype(float)
        move, is_held, basis = np.zeros_like(x), np.zeros_like(support), np.empty((count, count))
        for held in range(count):
            step = factor.unwhiten(torch.from_numpy(rest[None].astype(dtype))).astype(float) * size * ~is_held
            crossings = np.where(np.sign(x) * step < 0, np.maximum((x + move) / -step, 0), np.inf)
            if not crossings[first := int(crossings.argmin())] < 1:
                return move + step
            move += crossings[first] * step
            move[first], is_held[first] = -x[first], True
            edge = factor.edges([first]).numpy()[0].astype(float)
            for _ in range(2 if held else 0):  # Gram-Schmidt needs a second round
                edge -= times(basis[:held].T, times(basis[:held], edge))
            basis[held] = edge / np.sqrt(dot(edge, edge))
            rest = (rest - dot(rest, basis[held]) * basis[held]) * (1 - crossings[first])
        return move

    def resolves(self) -> bool:
        """Whether the last support has no direction that the damping drowns."""
        if self._last is None:
            return False
        found, data = self._factored(self._last.support), self.gram.hessian.data.alone()
        factor = Factor(data, self.gram.free[found.places], self.scale[found.places], found.lower.T)
        return factor.least_singular_value**2 > RESOLVED_DAMPINGS * DAMPING[self.matrix.dtype]

    def _factored(self, support: np.ndarray) -> "_Cholesky":
        if self._factor is None or not np.array_equal(self._factor.support, support):
            self._factor = _Cholesky(self.matrix, support)
        return self._factor

    def _bordered(self, support: np.ndarray) -> "_Bordered | None":
        factor = self._factor
        if factor is None or len(factor.places) < LEAST_BORDERED:
            return None
        if not 0 < np.count_nonzero(support != factor.support) <= MOST_BORDER * len(factor.places):
            return None
        bordered = _Bordered(factor, support)
        return None if bordered.is_singular else bordered


class _Cholesky:
    def __init__(self, matrix: Tensor, support: np.ndarray) -> None:
        self.matrix, self.support, self.places = matrix, support, np.flatnonzero(support)
        chosen = torch.from_numpy(self.places)
        part = matrix.index_select(0, chosen).gather(1, chosen.expand(len(chosen), -1))
        self.lower, self.damping = _damped_cholesky(part)
        self._edges: dict[int, np.ndarray] = {}

    def solve(self, right: np.ndarray) -> np.ndarray:
        return self.unwhiten(self.whiten(right[None, self.places]))

    def whiten(self, rows: np.ndarray) -> Tensor:
        # MKL took two to four times as long to solve from the right.
        return torch.linalg.solve_triangular(self.lower, torch.from_numpy(rows.T), upper=False).T

    def unwhiten(self, row: Tensor) -> np.ndarray:
        solution = np.zeros(len(self.support), row.numpy().dtype)
        solution[self.places] = torch.linalg.solve_triangular(self.lower, row, upper=False, left=False).numpy()[0]
        return solution

    def edges(self, places: list[int]) -> Tensor:
        """Whitened rows of a border: the matrix's own for a column that joins, the identity's for one that leaves."""
        if new := [place for place in places if place not in self._edges]:
            own = self.matrix.numpy()[new][:, self.places]
            rows = np.where(self.support[new, None], np.equal.outer(new, self.places), own)
            self._edges.update(zip(new, self.whiten(rows).numpy(), strict=True))
        return torch.from_numpy(np.array([self._edges[place] for place in places]))


class _Bordered:
    """A factor serves a support near its own by a Schur complement (Gill, Murray, Saunders and Wright, 1990).

    Each column that has joined adds an unknown, and each that has left a multiplier that holds it at 0.
    """

    def __init__(self, factor: _Cholesky, support: np.ndarray) -> None:
        self.support, self._factor = support, factor
        self._changed = changed = np.flatnonzero(support != factor.support)
        self._edges, joined = factor.edges(changed.tolist()), torch.from_numpy(support[changed])
        corner = torch.from_numpy(factor.matrix.numpy()[np.ix_(changed, changed)])
        corner.diagonal().add_(DAMPING[corner.dtype])
        schur = corner.mul_(joined.outer(joined)).addmm_(self._edges, self._edges.T, alpha=-1)
        *self._schur, self.is_singular = torch.linalg.lu_factor_ex(schur)

    def solve(self, right: np.ndarray) -> np.ndarray:
        whitened = self._factor.whiten(right[None, self._factor.places])
        outer = torch.linalg.lu_solve(
            *self._schur, torch.from_numpy(right[self._changed, None]) - self._edges @ whitened.T
        )
        solution = self._factor.unwhiten(whitened - outer.T @ self._edges)
        solution[self._changed] = outer.numpy()[:, 0]
        return solution * self.support


def _damped_cholesky(matrix: Tensor) -> tuple[Tensor, float]:
    damping = DAMPING[matrix.dtype]
    while True:
        matrix.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if not failed or damping > 1:
            return lower, damping
        damping *= 30
