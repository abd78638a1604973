"""Chooses a penalty by the cost on held-out rows. A fold is the same X with weight 0 on those rows."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from .data.dataset import Dataset
from .data.response import stacked_labels
from .folds import held_out_rows
from .path import Paths, Shared, keeps_matrices
from .penalties import Penalty
from .problem import Problem
from .result import Validation
from .solver import Status

STEPS_PER_DECADE = {"l1": 10, "l2": 4}
MAX_DECADES = 16  # of one walk
PATIENCE = 3  # penalties past the best, before the curve may count as turned or as flat
LONG_PAST = 1.4  # decades
FLAT = 1e-6  # a change in the held-out cost, as a share of it, that is not worth going on for
FOLD_TOL = 1e-8  # a held-out cost is then right to about 1e-6

# The search for a second valley.
STRIDE = {"l1": 5, "l2": 4}  # rungs, which make room for an effect on a scale √10 times smaller
LEAST_SCALE = 3e-6  # beside the smallest column's; a duration of minutes, as two times within a year, has 1e-5
# With this many rows and columns a weak penalty takes seconds, so the held-out cost may rise only so far.
LARGE, LARGE_HOPE = 1000, 1.03
OVERFITTED = 0.5  # a training cost this far under the best held-out one leaves nothing to learn
LEVEL = 3e-3  # a stride that takes less off the training cost is followed by a double one
NOTICED = 1e-4  # the share of the held-out cost that a stride must gain


def cross_validate(problem: Problem, folds: Any, l1: Any, l2: Any) -> Validation:
    """One of l1 and l2 is "cv"."""
    return _Search(problem, folds, *(("l1", l2) if l1 == "cv" else ("l2", l1))).run()


class _Fold:
    def __init__(self, problem: Problem, held_out: Tensor, labels: list[list[Dataset]]) -> None:
        data, settings = problem.data, problem.settings._replace(tol=max(problem.settings.tol, FOLD_TOL))
        held = data.response.without(~held_out, data.ranks)
        if not 0 < held.weight_sum < data.response.weight_sum * (1 - 1e-15):
            raise ValueError("each fold must hold some of the rows that have weight, but not all; use fewer folds")
        self.weight, self._test = held.weight_sum, data.with_response(held)
        self.shared = Shared(data.without(held_out), problem.label_count, problem.standardize)
        self.groups = [
            Paths(self.shared, [self.shared.data.with_labels_of(each) for each in group], settings, problem.report)
            for group in labels
        ]
        self.paths = [path for group in self.groups for path in group.each]
        self.is_cut_short = False  # by max_iter

    def held_out_costs(self, l1: float, l2: float, forget: bool) -> np.ndarray:
        """For each label; NaN where its fit did not end at a minimum."""
        found = []
        for group in self.groups:
            statuses = [outcome.status for outcome in group.solve(l1, l2, forget)]
            is_solved = [status is Status.CONVERGED for status in statuses]
            self.is_cut_short |= Status.MAX_ITER in statuses
            thetas = np.array([path.theta for path in group.each])
            Y = stacked_labels([path.data.response for path in group.each])
            found.append(np.where(is_solved, self._test.many_costs(Y, thetas, differentiate=False)[0], np.nan))
        return np.concatenate(found)

    def training_cost(self, labels: np.ndarray) -> float:
        """J at the last fits of these labels."""
        return float(np.array([path.point(Penalty()).cost for path in self.paths])[labels].mean())


class _Search:
    def __init__(self, problem: Problem, folds: Any, name: str, other: float) -> None:
        """`name` is the penalty to choose, and `other` the value of the one that is fixed."""
        self._problem, self._name, self._other = problem, name, other
        labels = list(problem.groups())
        held_out = held_out_rows(problem.data, (each.response for group in labels for each in group), folds)
        self._folds = [_Fold(problem, rows, labels) for rows in held_out]
        self._shares = np.array([fold.weight for fold in self._folds]) / sum(fold.weight for fold in self._folds)
        self._counted = ~np.any([[path.has_one_class for path in fold.paths] for fold in self._folds], 0)
        if not self._counted.any():
            raise ValueError("without one of the folds, y has only one class; cross-validation needs both in the rest")
        self._forgets = not keeps_matrices(problem.data, len(held_out) * problem.label_count)
        self._start = max(map(self._strongest, self._folds))
        self._costs: dict[int, np.ndarray] = {}  # each fold's, for each rung: the steps down from the start

    def run(self) -> Validation:
        self._walk(0, +1)
        if self._scout():
            valley = self._best()
            self._walk(valley, -1)
            self._walk(valley, +1)
        if self._name == "l2" and self._best() == 0:
            self._walk(0, -1)
        rungs = sorted(self._costs)
        means, errors = zip(*(self._mean_and_error(self._costs[rung]) for rung in rungs), strict=True)
        return Validation(self._name, np.array(list(map(self._penalty, rungs))), np.array(means), np.array(errors))

    def _penalty(self, rung: int) -> float:
        return self._start * 10 ** (-rung / STEPS_PER_DECADE[self._name])

    def _strongest(self, fold: _Fold) -> float:
        """For l1, the least that keeps all weights at 0. For l2, one that at least halves each."""
        penalty = fold.shared.penalty(1, 1)
        if self._name == "l1":
            return max(path.strongest_l1(penalty) for path in fold.paths) or 1.0
        return float((fold.shared.data.variance / penalty.ridge).sum()) / 4 or 1.0

    def _room_for(self, share: float) -> float:
        """A penalty that lets in an effect whose scale is this share of the smallest column's."""
        data, penalty = self._folds[0].shared.data, self._folds[0].shared.penalty(1, 1)
        sizes = np.maximum(data.layout.weights(data.typical_size), np.sqrt(data.variance)) / penalty.lasso
        size = max(share * float(sizes[data.variance > 0].min(initial=1e140)), 1e-140)
        return size if self._name == "l1" else size**2

    def _walk(self, first: int, way: int) -> None:
        """Rung by rung, until the curve has turned or is flat."""
        walked: list[int] = []
        for rung in range(first, first + way * MAX_DECADES * STEPS_PER_DECADE[self._name], way):
            if rung not in self._costs and not self._try(rung):
                return
            walked.append(rung)
            if self._has_ended(walked):
                return

    def _scout(self) -> bool:
        """Strides on past the walk's end with one fold, and says whether the curve has a lower valley there.

        An effect on a small scale, in a column or in the difference of correlated ones, needs a far weaker penalty.
        """
        fold, data, end = self._folds[0], self._problem.data, max(self._costs)
        rung, held_out, training, is_level = end, self._costs[end][0], fold.training_cost(self._counted), False
        weakest, is_large = self._room_for(LEAST_SCALE), min(data.rows, int(data.is_variable.sum())) > LARGE
        dear = self._room_for(data.rows**-0.5) if is_large else 0.0  # from here on, each column has had its chance
        while self._penalty(rung) > weakest:
            best, hope = self._best(), LARGE_HOPE if self._penalty(rung) < dear else math.inf
            if not (training > OVERFITTED * self._mean(best) and held_out < hope * self._costs[best][0]):
                break
            rung += STRIDE[self._name] * (1 + is_level)
            before, (held_out,) = held_out, self._held_out_costs(rung, [fold])
            if held_out < (1 - NOTICED) * before:
                costs = np.append(held_out, self._held_out_costs(rung, self._folds[1:]))
                if self._shares @ costs < (1 - NOTICED) * self._mean(best):
                    self._costs[rung] = costs
            before, training = training, fold.training_cost(self._counted)
            is_level = training > (1 - LEVEL) * before
        return self._best() > end

    def _held_out_costs(self, rung: int, folds: list[_Fold]) -> np.ndarray:
        penalty = self._penalty(rung)
        pair = (penalty, self._other) if self._name == "l1" else (self._other, penalty)
        self._problem.announce(f"Cross-validating {self._name} = {penalty:.3g}")
        return np.array([fold.held_out_costs(*pair, self._forgets) for fold in folds])[:, self._counted].mean(1)

    def _try(self, rung: int) -> bool:
        """False if some fit found no minimum, as may be where the penalty is next to nothing."""
        if np.isfinite(costs := self._held_out_costs(rung, self._folds)).all():
            self._costs[rung] = costs
        elif not self._costs or (any(fold.is_cut_short for fold in self._folds) and abs(self._best() - rung) == 1):
            # The curve has not turned, so a choice would be no minimum of it.
            raise ValueError(
                f"cross-validation found no minimum at {self._name} = {self._penalty(rung):g}; raise max_iter"
            )
        return rung in self._costs

    def _mean(self, rung: int) -> float:
        return float(self._shares @ self._costs[rung])

    def _mean_and_error(self, costs: np.ndarray) -> tuple[float, float]:
        mean = float(self._shares @ costs)
        return mean, math.sqrt(self._shares @ (costs - mean) ** 2 / (len(costs) - 1))

    def _best(self) -> int:
        return min(self._costs, key=self._mean)

    def _has_ended(self, walked: list[int]) -> bool:
        """Whether the last few costs are flat, or above the best: by their paired standard error, or for long."""
        if len(walked) <= PATIENCE:
            return False
        best, recent = self._best(), np.array([self._costs[rung] for rung in walked[-PATIENCE:]])
        means = recent @ self._shares
        rises = (self._mean_and_error(each - self._costs[best]) for each in recent)
        is_long_past = abs(walked[-1] - best) >= LONG_PAST * STEPS_PER_DECADE[self._name]
        return np.ptp(means) <= FLAT * means[0] or is_long_past or all(rise > error for rise, error in rises)
