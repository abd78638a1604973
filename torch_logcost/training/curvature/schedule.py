"""Decides which preconditioner the solver gets, and what a new one costs."""

import math
from typing import Any

import numpy as np
import torch

from ..data.dataset import Dataset
from ..penalties import Penalty
from .gram import Gram
from .hessian import Hessian
from .preconditioners import Diagonal, Factored
from .proximal import ProximalByGram, ProximalByRows
from .sample import Sample, usual_size
from .submatrices import Submatrices

MAX_MATRIX_COLUMNS = 8192
WORTH_PASSES = 40  # about what a factor saves over a diagonal on correlated columns
EVEN_BUILDS = 2  # after these, slow progress may be the sample's fault
SLOW_PATH_PASSES = 6  # for one penalty; a new factor then serves all that follow
MAX_GROWN_SAMPLE = 2**18
# What a matrix may cost the lasso. Sparse columns are near orthogonal, so conjugate gradients do well on them.
SPARSE_LASSO_PASSES, DENSE_LASSO_PASSES = 200, 600
QUICK_LASSO_BUILDS = 8  # for one penalty; more suggest columns that float32 cannot tell apart
MATRICES_PER_FIT = 5
MAX_LASSO_COLUMNS = 4096  # a new support may need a new factor


class Curvature:
    """Keeps the preconditioner for one dataset, from one penalty to the next."""

    preconditioner: Any = None  # `Factored` or `Diagonal`; for the lasso, `Proximal`

    def __init__(self, data: Dataset, is_singular: bool = False) -> None:
        """`is_singular` saves trying a plain factor where columns are known to be dependent."""
        self.data, self._is_singular = data, is_singular
        self.free = np.flatnonzero(data.is_variable)
        self.age = 0  # passes since the preconditioner was built
        self._age_at_begin = 0
        self._passes = 0  # for this penalty, under earlier preconditioners
        self._built_at: np.ndarray | None = None
        self._gram: Gram | None = None
        self._whole: tuple[np.ndarray, Hessian] | None = None
        self._builds, self._evenly = 0, True
        self._single = data.fast_dtype == torch.float32
        self._sample_size = usual_size(data)

    def of(self, data: Dataset) -> "Curvature":
        """A new one of the same kind, for other weights on the same X."""
        return Curvature(data)

    def flat_gram(self, sample_factor: float) -> Gram:
        """At θ = 0, from a sample of that many times the usual size."""
        self._sample_size *= sample_factor
        return self._sampled_gram(np.zeros(self.data.layout.size))

    def pass_time(self) -> float:
        """In nanoseconds on a CPU, with the calls around it."""
        return (0.6 if self.data.X.is_sparse else 0.08) * self.data.entries + self.data.rows + 1e5

    def matrix_price(self) -> float:
        """The time to build a factor, in passes over X."""
        data, n = self.data, len(self.free)
        if n > MAX_MATRIX_COLUMNS:
            return math.inf
        one_pass = self.pass_time()
        one_row = 20 + (data.entries / data.rows) ** 2 if data.X.is_sparse else n * (0.4 + n / 350)
        if 2 * self._sample_size >= data.rows:
            choosing, rows = 0.0, float(data.rows)
        else:
            is_even = self._evenly and self._builds < EVEN_BUILDS
            choosing, rows = one_pass if is_even else 2 * one_pass + 3 * data.rows, self._sample_size
        return (choosing + rows * one_row + n**3 / 150 + 2e5) / one_pass

    def affords_matrix(self) -> bool:
        """Whether a factor is worth building for what only it can tell, such as the rank."""
        n = int(self.data.is_variable.sum())
        return n <= MAX_MATRIX_COLUMNS and (n <= self.data.rows or self.matrix_price() <= WORTH_PASSES)

    def fresh_rate(self) -> float:
        """The factor by which a new preconditioner would cut the gap in each step, given its sampling error."""
        return len(self.free) / self._sample_size if 2 * self._sample_size < self.data.rows else 0.0

    def is_fresh(self, theta: np.ndarray) -> bool:
        return self._built_at is theta

    def has_paid_for_matrix(self) -> bool:
        """Whether the passes made without a new factor have cost as much as one would."""
        return self.age + self._passes * (self._gram is None) >= self.matrix_price()

    def has_outlived_diagonal(self) -> bool:
        """Whether so many passes have been made without a factor that the columns must be strongly coupled."""
        return self._gram is None and self.age + self._passes >= WORTH_PASSES

    def whole_hessian(self, theta: np.ndarray) -> Hessian:
        """A diagonal and a step at the same θ share it."""
        if self._whole is None or self._whole[0] is not theta:
            self._whole = theta, Hessian.for_steps(Sample(self.data), theta)
        return self._whole[1]

    def begin(self, theta: np.ndarray, penalty: Penalty) -> None:
        """Sets up for one penalty, from the Gram matrix of the one before where there is one."""
        was_slow = self.age - self._age_at_begin >= SLOW_PATH_PASSES
        self._passes = 0
        if self._gram is None:
            self.age, layout = 0, self.data.layout
            # A first diagonal is taken where all rows curve alike, which costs no pass.
            is_diagonal = self.matrix_price() > WORTH_PASSES and not (
                self.data.is_flat(theta) or self.data.response.has_offset
            )
            self.rebuild(np.zeros(layout.size) if is_diagonal else theta, penalty)
        elif was_slow and self.has_paid_for_matrix():
            self.rebuild(theta, penalty)
        else:
            self.preconditioner, self._built_at = Factored(self._gram, self._gram.factor(penalty)), None
        self._age_at_begin = self.age

    def begin_if_full_rank(self, theta: np.ndarray) -> bool:
        """`begin` with no penalty, if the Hessian shows that no columns are dependent."""
        if self._is_singular:
            return False
        gram = self._sampled_gram(theta)
        if (factor := gram.cholesky(Penalty())) is None:
            return False
        if self.matrix_price() <= WORTH_PASSES:
            self._builds += 1
            self._install(Factored(gram, factor), theta)
        else:
            self.rebuild(theta, Penalty())
        return True

    def hold_fixed(self, parameters: np.ndarray) -> None:
        self.free, self._gram = np.setdiff1d(self.free, parameters), None

    def rebuild(self, theta: np.ndarray, penalty: Penalty, exact: bool = False) -> None:
        """`exact` asks for the best that can be had, whatever it costs."""
        is_worth_it = self._gram is not None or self.matrix_price() <= WORTH_PASSES or self.has_paid_for_matrix()
        if not (is_worth_it or (exact and self.affords_matrix())):
            self._install(Diagonal(self.data, *self._moments(theta), penalty, self.free), theta)
            return
        self._builds += 1
        if self._builds > EVEN_BUILDS:
            self._evenly = False
            self._sample_size = min(1.5 * self._sample_size, max(self._sample_size, MAX_GROWN_SAMPLE))
        gram = Gram(self.whole_hessian(theta), self.free, self._single) if exact else self._sampled_gram(theta)
        built = Factored(gram, gram.factor(penalty))
        if built.resolves or gram.hessian.sample.is_whole:
            self._install(built, theta)
        else:
            self._sample_size = math.inf
            self.rebuild(theta, penalty)

    def _install(self, preconditioner: Any, theta: np.ndarray) -> None:
        self.preconditioner, self._built_at = preconditioner, theta
        self._passes, self.age = self._passes + self.age, 0
        if isinstance(preconditioner, Factored):
            self._gram, self._single = preconditioner.gram, preconditioner.gram.is_single

    def _moments(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        data = self.data
        if data.is_flat(theta):
            return data.flat_curvature(theta) * data.mean, data.flat_curvature(theta) * data.mean_square
        return self.whole_hessian(theta).moment(squared=False), self.whole_hessian(theta).moment(squared=True)

    def _sampled_gram(self, theta: np.ndarray) -> Gram:
        data = self.data
        sample = Sample(data, self._sample_size, None if self._evenly else theta)
        gram = Gram(Hessian.for_steps(sample, theta), self.free, self._single)
        if self._evenly and not sample.is_whole:
            # An even sample serves if it sees each column's true size, in rows that still curve.
            curvature = gram.diagonal() / data.mean_square[self.free]
            low, high = np.array([0.5, 2]) * data.flat_curvature(theta) if data.is_flat(theta) else (0.03, 0.5)
            if not ((curvature > low) & (curvature < high)).all():
                self._evenly = False
                return self._sampled_gram(theta)
        return gram


class LassoCurvature(Curvature):
    """Keeps the model of J on a working set of columns."""

    def __init__(self, data: Dataset, free: np.ndarray, before: "LassoCurvature | None" = None) -> None:
        """`before` served the last set."""
        super().__init__(data)
        self.free, self._sample_size = free, usual_size(data, len(free))
        self._is_thorough = False
        self._system: Submatrices | None = None
        self._has_crawled: bool = before is not None and before._has_crawled
        self._spent: int = before._spent if before else 0  # passes by conjugate gradients, on all sets so far

    def of(self, data: Dataset) -> "LassoCurvature":
        return LassoCurvature(data, np.intersect1d(self.free, np.flatnonzero(data.is_variable)))

    def begin(self, theta: np.ndarray, penalty: Penalty) -> None:
        was_slow, self._builds = self.age - self._age_at_begin >= SLOW_PATH_PASSES, 0
        if self._gram is None or (was_slow and self.has_paid_for_matrix()):
            self.rebuild(theta, penalty)
        else:
            self.preconditioner, self._built_at = self._model(self._gram, penalty), None
        self._age_at_begin = self.age

    def has_paid_for_matrix(self) -> bool:
        """Without one, a new model costs two passes. With one, its steps may cost more than their passes."""
        if self._gram is None or self.preconditioner.is_crawling:
            return True
        return self.age + self.preconditioner.time / self.pass_time() >= self.matrix_price()

    def rebuild(self, theta: np.ndarray, penalty: Penalty, exact: bool = False) -> None:
        self._spent += self.preconditioner.passes if self.preconditioner else 0
        worth = (SPARSE_LASSO_PASSES if self.data.X.is_sparse else DENSE_LASSO_PASSES) + self._spent / MATRICES_PER_FIT
        if len(self.free) > MAX_LASSO_COLUMNS or (self.matrix_price() > worth and self._gram is None and not exact):
            self._install(ProximalByRows(self.whole_hessian(theta), penalty, self.free), theta)
            return
        self._builds += 1
        self._has_crawled |= bool(self.preconditioner and self.preconditioner.is_crawling)
        if exact or self._builds > QUICK_LASSO_BUILDS or self._has_crawled:
            self._is_thorough, self._single = True, False
        self._gram = Gram(self.whole_hessian(theta), self.free) if exact else self._sampled_gram(theta)
        self._install(self._model(self._gram, penalty), theta)

    def _model(self, gram: Gram, penalty: Penalty) -> ProximalByGram:
        if self._system is None or self._system.gram is not gram or not self._system.serves(penalty):
            self._system = Submatrices(gram, penalty)
        return ProximalByGram(self._system, penalty, self._is_thorough)
