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
MAX_DECADES = 16  # past where every column has room
MODEST_EFFECT = 0.3  # on the logit, of one standard deviation
PATIENCE = 3  # penalties past the best, before the curve may count as turned or as flat
LONG_PAST = 1.4  # decades
FLAT = 1e-6  # a change in the held-out cost, as a share of it, that is not worth going on for
FOLD_TOL = 1e-8  # a held-out cost is then right to about 1e-6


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
        self._costs: dict[float, np.ndarray] = {}  # each fold's, for each penalty

    def run(self) -> Validation:
        start = max(map(self._strongest, self._folds))
        self._walk(start, -1)
        if self._name == "l2" and self._best() == start:
            self._walk(start, +1)
        penalties = sorted(self._costs, reverse=True)
        means, errors = zip(*(self._mean_and_error(self._costs[each]) for each in penalties), strict=True)
        return Validation(self._name, np.array(penalties), np.array(means), np.array(errors))

    def _strongest(self, fold: _Fold) -> float:
        """For l1, the least that keeps all weights at 0. For l2, one that at least halves each."""
        penalty = fold.shared.penalty(1, 1)
        if self._name == "l1":
            return max(path.strongest_l1(penalty) for path in fold.paths) or 1.0
        return float((fold.shared.data.variance / penalty.ridge).sum()) / 4 or 1.0

    def _reach(self) -> float:
        """A penalty that leaves even the column of the smallest scale room for a modest effect."""
        data, penalty = self._folds[0].shared.data, self._folds[0].shared.penalty(1, 1)
        sizes = np.maximum(data.layout.weights(data.typical_size), np.sqrt(data.variance)) / penalty.lasso
        size = max(float(sizes[data.variance > 0].min(initial=math.inf)), 1e-140)
        return size / math.sqrt(data.rows) if self._name == "l1" else (size / MODEST_EFFECT) ** 2 / data.rows

    def _walk(self, start: float, way: int) -> None:
        per_decade = STEPS_PER_DECADE[self._name]
        walked: list[float] = []
        reach = min(start, self._reach()) if way < 0 else math.inf
        for step in range(int((MAX_DECADES + max(math.log10(start) - math.log10(reach), 0)) * per_decade)):
            penalty = start * 10 ** (way * step / per_decade)
            if penalty not in self._costs and not self._try(penalty):
                return
            walked.append(penalty)
            if penalty <= reach and self._has_ended(walked) and (way > 0 or not self._has_signal_left()):
                return

    def _pair(self, penalty: float) -> tuple[float, float]:
        return (penalty, self._other) if self._name == "l1" else (self._other, penalty)

    def _try(self, penalty: float) -> bool:
        """False if some fit found no minimum, as may be where the penalty is next to nothing."""
        self._problem.announce(f"Cross-validating {self._name} = {penalty:.3g}")
        costs = np.array([fold.held_out_costs(*self._pair(penalty), self._forgets) for fold in self._folds])
        costs = costs[:, self._counted].mean(1)
        if np.isfinite(costs).all():
            self._costs[penalty] = costs
        elif not self._costs or (any(fold.is_cut_short for fold in self._folds) and self._is_best_next_to(penalty)):
            raise ValueError(f"cross-validation found no minimum at {self._name} = {penalty:g}; raise max_iter")
        return penalty in self._costs

    def _mean_and_error(self, costs: np.ndarray) -> tuple[float, float]:
        mean = float(self._shares @ costs)
        return mean, math.sqrt(self._shares @ (costs - mean) ** 2 / (len(costs) - 1))

    def _best(self) -> float:
        return min(self._costs, key=lambda penalty: self._shares @ self._costs[penalty])

    def _is_best_next_to(self, penalty: float) -> bool:
        """Then the curve has not turned, and a choice would be no minimum of it."""
        return self._best() == min(self._costs, key=lambda each: abs(math.log(each / penalty)))

    def _has_ended(self, walked: list[float]) -> bool:
        """Whether the last few costs are flat, or above the best: by their paired standard error, or for long."""
        if len(walked) <= PATIENCE:
            return False
        best, recent = self._best(), np.array([self._costs[penalty] for penalty in walked[-PATIENCE:]])
        means = recent @ self._shares
        rises = (self._mean_and_error(each - self._costs[best]) for each in recent)
        is_long_past = abs(math.log10(walked[-1] / best)) >= LONG_PAST
        return np.ptp(means) <= FLAT * means[0] or is_long_past or all(rise > error for rise, error in rises)

    def _has_signal_left(self) -> bool:
        """Whether some column's gradient is still far beyond chance, as where its small scale has kept it out."""
        fold = self._folds[0]
        data = fold.shared.data
        chance = math.sqrt(2 * math.log(data.layout.size * len(fold.paths))) + 2
        for path in fold.paths:
            point = path.point(Penalty())
            share = path.data.response.positive_share
            noise = np.sqrt(data.variance * share * (1 - share) / data.rows)
            if (
                not path.has_one_class
                and (np.abs(data.layout.weights(point.gradient)) > chance * noise)[noise > 0].any()
            ):
                return True
        return False
