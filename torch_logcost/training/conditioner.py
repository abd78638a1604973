"""Decides which metric the solver works in, and when a new one is worth what it costs."""

import math

import numpy as np

from .examples import is_narrow
from .flat import SINGULAR, Flat, find_flat
from .hessian import Hessian
from .metrics import DiagonalMetric, FullMetric
from .objective import Objective, flat_curvature
from .sample import Sample

MAX_MATRIX_COLUMNS = 8192
SAMPLE_ROWS_PER_COLUMN = 20
DIAGONAL_PASSES = 20  # a new diagonal costs the solver its memory, so they come ever more rarely
WORTH_PASSES = 40  # about what a full metric saves over a diagonal one on correlated columns


class Conditioner:
    metric: FullMetric | DiagonalMetric

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.free = np.flatnonzero(np.append(~objective.constant, objective.bias))
        self.dependence: Flat | None = None
        self.age = 0  # passes since the metric was built
        self._hessian: Hessian | None = None
        self._builds, self._evenly = 0, True
        self._rough = objective.examples.device.type == "cpu"  # a GPU might use TF32
        m, n = objective.census.rows, len(self.free)
        self._sample_size: float = max(SAMPLE_ROWS_PER_COLUMN * n, 2048, min(m / 18, 2**14))

    def matrix_price(self) -> float:
        """The time to build a full metric, in passes over X. The rates are nanoseconds on a CPU."""
        census, n = self.objective.census, len(self.free)
        if n > MAX_MATRIX_COLUMNS:
            return math.inf
        if self.objective.examples.is_sparse:
            one_pass, one_row = 0.6 * census.entries, 150 + 2 * (census.entries / census.rows) ** 2
        else:
            one_pass, one_row = 0.08 * census.entries, n * (0.4 + n / 350)
        one_pass += census.rows + 1e5
        if 2 * self._sample_size >= census.rows:
            choosing, rows = 0.0, float(census.rows)
        else:
            choosing, rows = one_pass if self._evenly else 2 * one_pass + 3 * census.rows, self._sample_size
        return (choosing + rows * one_row + n**3 / 150 + 2e5) / one_pass

    def fresh_rate(self) -> float:
        """The factor by which a new metric would cut the gap in each step, given its sampling error."""
        return len(self.free) / self._sample_size if 2 * self._sample_size < self.objective.census.rows else 0.0

    def begin(self, theta: np.ndarray, l2: float) -> None:
        """Sets up for one penalty, from the Hessian of the one before where there is one."""
        self._l2 = l2
        m, n = self.objective.census.rows, len(self.free)
        # Without a penalty it takes the matrix to find dependent columns and to rule out separation.
        if l2 == 0 and n <= MAX_MATRIX_COLUMNS and (n <= m or self.matrix_price() <= WORTH_PASSES):
            self._drop_dependent_columns(theta)
        elif self._hessian is not None:
            self.metric = FullMetric(self._hessian, l2)
        else:
            self.refresh(theta)

    def _drop_dependent_columns(self, theta: np.ndarray) -> None:
        # A sum of columns that was rounded to float32 is as dependent as float32 can say.
        threshold = 3e-7 if is_narrow(self.objective.examples.dtype) else SINGULAR
        self._builds += 1
        self._build(np.append(0 * theta[:-1], theta[-1] * (not theta[:-1].any())))
        assert isinstance(self.metric, FullMetric)
        if found := find_flat(self.metric.hessian, self.metric.factor, threshold):
            self.dependence, self.free = found, np.setdiff1d(self.free, found.pivots)
        if self.metric.factor.thinnest < threshold or found or theta[:-1].any():
            self.refresh(theta)

    def is_due(self) -> bool:
        """Whether the passes made in this metric have cost as much as a new one would."""
        if self._hessian is None:
            if len(self.free) > self.objective.census.rows:  # scales are rounded there, and hardly change
                return self.age >= min(self.matrix_price(), 10 * DIAGONAL_PASSES)
            return self.age >= min(self.matrix_price(), DIAGONAL_PASSES * 2**self._builds)
        return self.age >= self.matrix_price()

    def refresh(self, theta: np.ndarray) -> None:
        self._builds += 1
        if self._hessian is None and self.matrix_price() > max(WORTH_PASSES, self.age):
            self.metric, self.age = DiagonalMetric(self.objective, theta, self._l2), 0
            return
        if self._builds > 2:  # slow progress may be the sample's fault
            self._evenly = False
            self._sample_size = min(1.5 * self._sample_size, max(self._sample_size, 2**18))
        if self._build(theta).factor.thinnest < SINGULAR and self._sample_size < math.inf:
            self._sample_size = math.inf
            self._build(theta)

    def _build(self, theta: np.ndarray) -> FullMetric:
        objective = self.objective

        def hessian(evenly: bool) -> Hessian:
            sample = Sample(objective, theta, self._sample_size, evenly)
            return Hessian(sample, lambda X: objective.curvatures(X, theta), self.free, self._rough)

        self._hessian = hessian(self._evenly)
        if self._evenly and not self._hessian.sample.is_whole:
            # An even sample serves if it sees each column's true size, in rows that still curve.
            curvature = self._hessian.diagonal() / np.append(objective.mean_square, 1)[self.free]
            low, high = (0.03, 0.5) if theta[:-1].any() else np.array([0.5, 2]) * flat_curvature(theta)
            if not ((curvature > low) & (curvature < high)).all():
                self._evenly, self._hessian = False, hessian(False)
        self.metric, self.age = FullMetric(self._hessian, self._l2), 0
        self._rough = self._hessian.is_rough
        return self.metric
