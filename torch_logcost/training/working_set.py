"""Solves the lasso on the few columns that may matter, and then checks the rest (Johnson and Guestrin, 2015)."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .curvature.schedule import LassoCurvature
from .data.dataset import Dataset
from .objective import Objective, Point
from .set_aside import Outcome, minimise
from .solver import Settings, Solver, Status

ALL_COLUMNS = 256  # up to here a Gram matrix of all costs less than choosing among them
LEAST_SPARE, SPARE_SHARE = 64, 0.2  # room for columns still at 0: larger matrices, but fewer; 0.1 to 0.5 tied
MOST_GROWTH = 3
ROUGH_GAP = 1e-3  # as a share of the cost, while columns that belong in the set are known to be left out
# The set's columns are copied if they are a quarter of X at most, or small, and never past the last limit.
ALWAYS_COPIED, MOST_COPIED = 2**23, 2**28


class WorkingSet:
    """Keeps its columns and their Gram matrix from one penalty to the next."""

    def __init__(self, data: Dataset) -> None:
        self._data = self._part = data
        self._is_chosen, self._sizes = np.zeros(data.layout.size, bool), np.sqrt(data.mean_square)
        self._kept = np.arange(data.layout.size)  # the parameters of `_part`
        self._chosen_at: Point | None = None
        self._curvature: LassoCurvature | None = None

    def minimise(
        self, objective: Objective, settings: Settings, point: Point, report: Callable[[float], object]
    ) -> Outcome:
        history, thresholds = [point.cost], objective.penalty.thresholds(self._data.layout)
        wanted = self._is_wanted(point, thresholds, 0.0)
        # Most columns that a weaker penalty seems to want are not, once those in the set have made room for it.
        is_last_set = self._curvature is not None
        while True:
            if self._curvature is None or ((wanted & ~self._is_chosen).any() and not is_last_set):
                self._curvature = self._choose(point, thresholds, wanted)
            rest = settings._replace(max_iter=settings.max_iter - len(history) + 1)
            part = Objective(self._part, objective.penalty.of_columns(self._kept[:-1]))
            start = Point(point.theta[self._kept], point.cost, point.gradient[self._kept])
            height, steps = (0.0, min(1, rest.max_iter)) if is_last_set else (ROUGH_GAP * point.cost, rest.max_iter)
            is_last_set = False
            if (wanted & ~self._is_chosen).any():  # the set is too small, so its own minimum is not worth a proof
                solver = Solver(part, self._curvature, rest._replace(max_iter=steps), start, report)
                point = self._widened(objective, solver.approach(height), start, point)
                history += solver.state.history[1:]
                wanted = self._is_wanted(point, thresholds, 0.0)
                continue
            outcome = minimise(part, self._curvature, rest, start, report)
            point, history = self._widened(objective, outcome.point, start, point), history + outcome.history[1:]
            if outcome.ending is Status.CONVERGED:
                wanted = self._is_wanted(point, thresholds, outcome.gap)
            if outcome.ending is not Status.CONVERGED or not (wanted & ~self._is_chosen).any():
                return replace(outcome, objective=objective, settings=settings, point=point, history=history)

    def _widened(self, objective: Objective, reached: Point, start: Point, before: Point) -> Point:
        """The point with all columns' gradients."""
        if reached is start or self._part is self._data:
            return before if reached is start else reached
        theta = np.zeros_like(before.theta)
        theta[self._kept] = reached.theta
        return objective.evaluate(theta)

    def _is_wanted(self, point: Point, thresholds: np.ndarray, gap: float) -> np.ndarray:
        """The parameters that are not proved to be 0 at the set's own minimum, which lies `gap` below this point.

        No loss curves by more than 1/4, so on the way there a gradient changes by at most √(gap·mean square / 2).
        """
        reach = np.abs(point.gradient) + self._sizes * math.sqrt(gap / 2) if gap else np.abs(point.gradient)
        return self._data.is_variable & ((reach >= thresholds) | (point.theta != 0))

    def _choose(self, point: Point, thresholds: np.ndarray, wanted: np.ndarray) -> LassoCurvature:
        """The support, and the columns whose gradients come nearest to moving them."""
        data, layout = self._data, self._data.layout
        is_held = (point.theta != 0) | (thresholds == 0)
        urgency = np.where(is_held, math.inf, np.abs(point.gradient) / thresholds + wanted) * data.is_variable
        held = int(is_held.sum())
        count = max(int(held * (1 + SPARE_SHARE)), min(int(wanted.sum()), MOST_GROWTH * held)) + LEAST_SPARE
        if point is self._chosen_at:  # nothing has moved since the last choice
            count = 2 * int(self._is_chosen.sum())
        self._chosen_at = point
        self._is_chosen = data.is_variable.copy()
        if layout.size > max(ALL_COLUMNS, 1.25 * count):
            self._is_chosen[data.ranks.broadcast(np.argpartition(np.nan_to_num(urgency), -count)[:-count])] = False
        columns = np.flatnonzero(layout.weights(self._is_chosen))
        entries = data.rows * len(columns)
        is_small = entries <= min(MOST_COPIED, max(ALWAYS_COPIED, data.entries // 4))
        if 0 < 2 * len(columns) <= layout.columns and (data.X.is_sparse or is_small):
            self._part, self._kept = data.of_columns(columns), np.append(columns, layout.bias_index)
        else:
            self._part, self._kept = data, np.arange(layout.size)
        return LassoCurvature(self._part, np.flatnonzero(self._is_chosen[self._kept]))
