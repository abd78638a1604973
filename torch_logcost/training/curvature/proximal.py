"""The lasso's counterpart of a preconditioner: the minimum of a quadratic model of J plus the L1 term."""

import math
from abc import ABC, abstractmethod
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ...kernels import backend_for
from ..data.products import dot, times
from ..objective import Point
from ..penalties import Penalty
from .conjugate_gradient import conjugate_gradient
from .factor import Factor
from .gram import Gram
from .hessian import Hessian
from .preconditioners import EPSILON, Diagonal

ROUNDS = 10  # of finding a support and solving on it; the outer loop goes on from whatever they reach
THOROUGH_ROUNDS = 5  # times as many
SWEEPS = 20  # of coordinate descent in a round: about the time of a factor; 5 to 40 tied on a wide path
DEAR_SUPPORT = 300  # columns, from which a factor costs more than a step
# Steps that gain more of the cost than this may be slow for want of a new matrix; smaller ones are slow by the sweeps.
LONG_STEP = 1e-4
SETTLED_SWEEP = 1e-6  # a sweep that adds less than this share to the gain needs no factor after it
DAMPING = {torch.float32: 1e-6, torch.float64: 1e-15}  # on a unit diagonal, so that dependent columns have a factor
# Levenberg's, as shares of the diagonal. It grows while steps are cut back, as on a support with dependent columns.
LEAST_DAMPING, FIRST_DAMPING, MOST_DAMPING = 1e-7, 1e-2, 1.0
RESOLVED_DAMPINGS = 10
LENGTHS = (1, 1 / 2, 1 / 4, 1 / 16, 1 / 64)
SOLVED = 1e-4  # of a squared residual, that conjugate gradients may leave
MAX_ITERATIONS = 300


class Proximal(ABC):
    """Newton steps on a support with its signs fixed, cut back at 0 (Bertsekas, 1982; Byrd et al., 2016)."""

    noise = EPSILON**2
    _is_thorough = False
    passes = 0  # over the rows, that it has made
    sweep_time = 0.0  # of its long steps, in nanoseconds, as all ranks reckon it

    def __init__(self, hessian: Hessian, penalty: Penalty, free: np.ndarray) -> None:
        self.hessian, self._penalty, self._free, self._data = hessian, penalty, free, hessian.data
        self.thresholds = penalty.thresholds(self._data.layout)
        self.is_free = np.zeros(self._data.layout.size, bool)
        self.is_free[free] = True
        self.looseness = 1 / hessian.sample.share

    def newton_step(self, point: Point) -> np.ndarray:
        return self.step(point.theta, point.gradient)

    def fall(self, point: Point, step: np.ndarray) -> float:
        """What the step gains to first order, with no cancellation where a sign is kept."""
        signs, after = np.sign(point.theta), point.theta + step
        crossing = dot(self.thresholds, np.abs(after) - signs * after)
        return -dot(point.gradient + self.thresholds * signs, step) - crossing

    def step(self, theta: np.ndarray, gradient: np.ndarray, exactly: bool = False) -> np.ndarray:
        """To the minimum of the model that has this gradient at θ. It is summed apart from θ, which would round it."""
        x, slopes, step = theta.copy(), gradient.copy(), np.zeros_like(theta)
        is_whole = True
        for _ in range(ROUNDS * (THOROUGH_ROUNDS if self._is_thorough else 1)):
            # After a cut step the sweeps would bring straight back the column that it took out.
            if is_whole or not self._is_thorough:
                before = x.copy()
                is_settled = self._find_support(x, slopes) and not self._is_thorough
                step += x - before
                # While a large support is changing, its factor would serve once, and an inexact step does as well.
                if not exactly and (is_settled or (self._is_dear(x) and ((before == 0) != (x == 0)).any())):
                    break
            move, is_whole = self._descend_on_support(x, slopes)
            step += move
            if is_whole and not self._entering(x, slopes).any():
                break
        return self._data.ranks.broadcast(np.where(x == 0, -theta, step))

    def resolves(self) -> bool:
        """Whether the last solve is known to have seen every direction on its support."""
        return False

    def _is_dear(self, x: np.ndarray) -> bool:
        return bool(np.count_nonzero(x) > DEAR_SUPPORT)

    def _entering(self, x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        return self.is_free & (x == 0) & (np.abs(slopes) > self.thresholds)

    def _descend_on_support(self, x: np.ndarray, slopes: np.ndarray) -> tuple[np.ndarray, bool]:
        """Moves x and its slopes. Gives the move, and whether that was the whole step."""
        signs = self._signs(x, slopes) * (self.thresholds > 0)
        support = self.is_free & ((signs != 0) | (self.thresholds == 0))
        downhill = (slopes + self.thresholds * signs) * support
        step = self._solve(support, downhill)
        crossings = np.where(signs * (x + step) < 0, -x / step, math.inf)
        first = crossings[crossings > 0].min(initial=1)
        for length in [*(length for length in LENGTHS if length > first), first]:
            move = np.where(crossings <= length, -x, length * step)
            change = self._times(move)
            if dot(downhill + change / 2, move) < 0:
                break
        else:  # columns that were held back at 0 have bent the step, but up to the first crossing it is straight
            share = np.clip(np.nan_to_num(-np.float64(dot(downhill, move)) / dot(change, move)), 0, 1)
            move, change = share * move, share * change
        self._note_step(is_cut=length < 1)
        x += move
        slopes += change
        return move, bool(crossings.min() > 1)

    def _note_step(self, is_cut: bool) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _find_support(self, x: np.ndarray, slopes: np.ndarray) -> bool:
        """May move x and its slopes, and says whether that has as good as solved the model."""

    @abstractmethod
    def _signs(self, x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Those that the next step keeps; 0 off its support."""

    @abstractmethod
    def _solve(self, support: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The Newton step on the support."""

    @abstractmethod
    def _times(self, vector: np.ndarray) -> np.ndarray: ...


class ProximalByGram(Proximal):
    """Coordinate descent finds the support (Friedman et al., 2010), and a Cholesky factor solves on it."""

    def __init__(self, gram: Gram, penalty: Penalty, is_thorough: bool) -> None:
        super().__init__(gram.hessian, penalty, gram.free)
        # Between nearly dependent columns the sweeps crawl, and seem to have settled.
        self._is_thorough = is_thorough
        self._matrix, self._scale = gram.symmetric(penalty)
        self._factored: tuple[np.ndarray, Factor] | None = None

    def newton_step(self, point: Point) -> np.ndarray:
        step = super().newton_step(point)
        if self.fall(point, step) > LONG_STEP * point.cost:
            self.sweep_time += 0.15 * SWEEPS * np.count_nonzero(point.theta) * len(self._free)
        return step

    def _find_support(self, x: np.ndarray, slopes: np.ndarray) -> bool:
        support = self.is_free & ((x != 0) | (self.thresholds == 0))
        if self._factored and np.array_equal(self._factored[0], support) and not self._entering(x, slopes).any():
            return False
        free, scale = self._free, self._scale
        before = x[free] * scale
        values, gradient = before.copy(), slopes[free] / scale
        limits, at, slopes_at = map(torch.from_numpy, (self.thresholds[free] / scale, values, gradient))
        share = backend_for(self._matrix).descend_coordinates(
            self._matrix, limits, at, slopes_at, SWEEPS, SETTLED_SWEEP
        )
        x[free], slopes[free] = np.where(values == before, x[free], values / scale), gradient * scale
        return share <= SETTLED_SWEEP

    def resolves(self) -> bool:
        least = RESOLVED_DAMPINGS * DAMPING[self._matrix.dtype]
        return self._factored is not None and self._factored[1].least_singular_value ** 2 > least

    def _signs(self, x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        return np.sign(x)

    def _solve(self, support: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        if self._factored is None or not np.array_equal(self._factored[0], support):
            places = np.flatnonzero(support[self._free])
            chosen = torch.from_numpy(places)
            lower = _damped_cholesky(self._matrix.index_select(0, chosen).index_select(1, chosen))
            self._factored = support, Factor(self._data.alone(), self._free[places], self._scale[places], lower.T)
        return -self._factored[1].solve(gradient)

    def _times(self, vector: np.ndarray) -> np.ndarray:
        product = np.zeros_like(vector)
        product[self._free] = times(self._matrix.numpy(), vector[self._free] * self._scale) * self._scale
        return product


def _damped_cholesky(matrix: Tensor) -> Tensor:
    damping = DAMPING[matrix.dtype]
    while True:
        matrix.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if not failed or damping > 1:
            return lower
        damping *= 30


class ProximalByRows(Proximal):
    """Where a matrix is too dear: conjugate gradients, on the support and the columns that are about to join it."""

    def __init__(self, hessian: Hessian, penalty: Penalty, free: np.ndarray) -> None:
        super().__init__(hessian, penalty, free)
        self._moments = hessian.moment(squared=False), hessian.moment(squared=True)
        self._damping = FIRST_DAMPING

    def _note_step(self, is_cut: bool) -> None:
        self._damping = min(max(self._damping * (8 if is_cut else 1 / 4), LEAST_DAMPING), MOST_DAMPING)

    def _find_support(self, x: np.ndarray, slopes: np.ndarray) -> bool:
        return False

    def _signs(self, x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        return np.where(self._entering(x, slopes), -np.sign(slopes), np.sign(x))

    def _solve(self, support: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        damping = self._damping * self._data.layout.weights(self._moments[1])
        damped = Penalty(1.0, scales=np.sqrt(self._penalty.ridge + damping))
        jacobi = Diagonal(self._data, *self._moments, damped, np.flatnonzero(support))
        iterates = conjugate_gradient(self.hessian, damped, jacobi.solve, gradient)
        iterate = first = next(iterates)
        for iterate in islice(iterates, MAX_ITERATIONS):
            self.passes += 1
            if iterate.remaining <= SOLVED * first.remaining:
                break
        return iterate.step

    def _times(self, vector: np.ndarray) -> np.ndarray:
        return self._penalty.add_gradient(vector, self.hessian.times(vector))
