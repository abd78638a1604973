"""The lasso's counterpart of a preconditioner: the minimum of a quadratic model of J plus the L1 term."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from ...kernels import backend_for
from ..data.products import dot, times
from ..objective import Point
from ..penalties import Penalty
from .conjugate_gradient import conjugate_gradient
from .hessian import Hessian
from .preconditioners import EPSILON, Diagonal
from .submatrices import Submatrices

ROUNDS = 10  # of finding a support and solving on it; the outer loop goes on from whatever they reach
THOROUGH_ROUNDS = 5  # times as many
# Of coordinate descent in a round: 5 to 8 tied on wide paths. A small matrix gets as many more as fit in that time.
SWEEPS, SWEEPS_TIME = 8, 3e4
ROUND_TIME = 2e5  # of its calls; times are in nanoseconds
DEAR_SUPPORT = 300  # columns, from which a factor costs more than a step
UNSETTLED_SUPPORT = 0.05  # the share of its columns that the sweeps have changed
SETTLED_SWEEP = 1e-6  # a sweep that adds less than this share to the gain needs no factor after it
# A step that owes this share of its curvature to the damping has met nearly dependent columns: in float32, in float64.
CRAWL, LOST = 0.1, 0.9
# Levenberg's, as shares of the diagonal. It grows while steps are cut back, as on a support with dependent columns.
LEAST_DAMPING, FIRST_DAMPING, MOST_DAMPING = 1e-7, 1e-2, 1.0
LENGTHS = (1, 1 / 2, 1 / 4, 1 / 16, 1 / 64)
SOLVED = 1e-4  # of a squared residual, that conjugate gradients may leave
MAX_ITERATIONS = 300


class _Move(NamedTuple):
    step: np.ndarray
    is_cut: bool  # stopped short of the Newton step
    is_minimum: bool  # of the model, on the support that is left


def _clipped(x: np.ndarray, step: np.ndarray, crossings: np.ndarray, length: float) -> _Move:
    return _Move(np.where(crossings <= length, -x, length * step), length < 1, bool(crossings.min() > 1))


class Proximal(ABC):
    """Newton steps on a support with its signs fixed, cut back at 0 (Bertsekas, 1982; Byrd et al., 2016)."""

    noise = EPSILON**2
    _is_thorough = False
    is_crawling = is_lost = False
    passes = 0  # over the rows, that it has made
    time = 0.0  # of its steps, as all ranks reckon it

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
        is_minimum = True
        for _ in range(ROUNDS * (THOROUGH_ROUNDS if self._is_thorough else 1)):
            # After a clipped step the sweeps would bring straight back the columns that it took out.
            if is_minimum or not self._is_thorough:
                before = x.copy()
                is_settled = self._find_support(x, slopes)
                step += x - before
                if not (exactly or self._is_thorough) and (is_settled or _is_unsettled(before, x)):
                    break
            move, is_cut, is_minimum = self._descend_on_support(x, slopes)
            step += move
            if not (is_cut or exactly or self._is_thorough):  # the outer loop mends the rest as quickly
                break
            if is_minimum and not self._entering(x, slopes).any():
                break
        return self._data.ranks.broadcast(np.where(x == 0, -theta, step))

    def resolves(self) -> bool:
        """Whether the last solve is known to have seen every direction on its support."""
        return False

    def _entering(self, x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        return self.is_free & (x == 0) & (np.abs(slopes) > self.thresholds)

    def _descend_on_support(self, x: np.ndarray, slopes: np.ndarray) -> _Move:
        """Moves x and its slopes."""
        signs = self._signs(x, slopes) * (self.thresholds > 0)
        support = self.is_free & ((signs != 0) | (self.thresholds == 0))
        downhill = (slopes + self.thresholds * signs) * support
        step = self._solve(support, downhill)
        crossings = np.where(signs * (x + step) < 0, -x / step, math.inf)
        for move in self._moves(x, step, crossings, support, downhill):
            taken, change = move.step, self._times(move.step)
            if dot(downhill + change / 2, taken) < 0:
                break
        else:  # rounding, or columns that were held back at 0, have bent the step
            share = np.clip(np.nan_to_num(-np.float64(dot(downhill, taken)) / dot(change, taken)), 0, 1)
            taken, change = share * taken, share * change
        self._note_step(move.is_cut)
        x += taken
        slopes += change
        return move._replace(step=taken)

    def _note_step(self, is_cut: bool) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _moves(
        self, x: np.ndarray, step: np.ndarray, crossings: np.ndarray, support: np.ndarray, gradient: np.ndarray
    ) -> Iterator[_Move]:
        """Those to try in turn, given the lengths at which the Newton step takes each column past 0."""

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


def _is_unsettled(before: np.ndarray, after: np.ndarray) -> bool:
    """While a large support changes this much, its factor would serve once, and the sweeps alone do as well."""
    size = np.count_nonzero(after)
    return bool(size > DEAR_SUPPORT and np.count_nonzero((before == 0) != (after == 0)) > UNSETTLED_SUPPORT * size)


class ProximalByGram(Proximal):
    """Coordinate descent finds the support (Friedman et al., 2010), and a Cholesky factor solves on it."""

    def __init__(self, system: Submatrices, penalty: Penalty, is_thorough: bool) -> None:
        super().__init__(system.gram.hessian, penalty, system.gram.free)
        # Between nearly dependent columns the sweeps crawl, and seem to have settled.
        self._is_thorough = is_thorough
        self._system, self._matrix, self._scale = system, system.matrix, system.scale

    def newton_step(self, point: Point) -> np.ndarray:
        self.time += ROUND_TIME + SWEEPS * self._sweep_time(point.theta)
        step = super().newton_step(point)
        move = step[self._free] * self._scale
        damped, fall = self._data.ranks.from_first(
            lambda: (self._system.damping * dot(move, move), abs(self.fall(point, step)))
        )
        self.is_crawling |= not self._is_thorough and damped > CRAWL * fall
        self.is_lost = self._is_thorough and damped > LOST * fall
        return step

    def _sweep_time(self, x: np.ndarray) -> float:
        return (len(self._free) + 1) * (5 + 0.08 * np.count_nonzero(x))

    def _find_support(self, x: np.ndarray, slopes: np.ndarray) -> bool:
        support = self.is_free & ((x != 0) | (self.thresholds == 0))
        if self._system.has_solved_on(support[self._free]) and not self._entering(x, slopes).any():
            return False
        free, scale = self._free, self._scale
        before = x[free] * scale
        values, gradient = before.copy(), slopes[free] / scale
        limits, at, slopes_at = map(torch.from_numpy, (self.thresholds[free] / scale, values, gradient))
        sweeps = SWEEPS + int(SWEEPS_TIME / self._sweep_time(x))
        share = backend_for(self._matrix).descend_coordinates(
            self._matrix, limits, at, slopes_at, sweeps, SETTLED_SWEEP
        )
        x[free], slopes[free] = np.where(values == before, x[free], values / scale), gradient * scale
        return share <= SETTLED_SWEEP

    def resolves(self) -> bool:
        return self._system.resolves()

    def _signs(self, x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        return np.sign(x)

    def _solve(self, support: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        step, free = np.zeros_like(gradient), self._free
        solved = self._system.solve(support[free], gradient[free] / self._scale, may_border=not self._is_thorough)
        step[free] = -solved / self._scale
        return step

    def _moves(
        self, x: np.ndarray, step: np.ndarray, crossings: np.ndarray, support: np.ndarray, gradient: np.ndarray
    ) -> Iterator[_Move]:
        yield (clipped := _clipped(x, step, crossings, 1))
        if not clipped.is_minimum:
            # Among correlated columns a shorter step would stop one at 0, and the next sweep would free it again.
            move, free, scale = np.zeros_like(x), self._free, self._scale
            bounded = (x * (self.thresholds > 0))[free] * scale
            found = self._system.descend_to_face(support[free], bounded, gradient[free] / scale)
            move[free] = np.where((found == -bounded) & (bounded != 0), -x[free], found / scale)
            yield _Move(move, is_cut=False, is_minimum=True)

    def _times(self, vector: np.ndarray) -> np.ndarray:
        product = np.zeros_like(vector)
        product[self._free] = times(self._matrix.numpy(), vector[self._free] * self._scale) * self._scale
        return product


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

    def _moves(
        self, x: np.ndarray, step: np.ndarray, crossings: np.ndarray, support: np.ndarray, gradient: np.ndarray
    ) -> Iterator[_Move]:
        first = crossings[crossings > 0].min(initial=1)
        return (_clipped(x, step, crossings, length) for length in [*(each for each in LENGTHS if each > first), first])

    def _times(self, vector: np.ndarray) -> np.ndarray:
        return self._penalty.add_gradient(vector, self.hessian.times(vector))
