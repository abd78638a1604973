"""Solves the lasso on the few columns that may matter, and then checks the rest (Johnson and Guestrin, 2015)."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from .continuation import Predictor, stronger_penalties
from .curvature.schedule import LassoCurvature
from .data.dataset import Dataset
from .objective import Objective, Point
from .set_aside import Outcome, minimise
from .solver import Settings, Solver, Status

ALL_COLUMNS = 256  # up to here a Gram matrix of all costs less than choosing among them
LEAST_SPARE, SPARE_SHARE = 64, 0.2  # room for columns still at 0: larger matrices, but fewer; 0.1 to 0.5 tied
MOST_GROWTH, MOST_NEW_PER_ROW = 3, 0.25  # a support with more columns than X has rows is slow to thin out
ROUGH_GAP = 3e-3  # as a share of the cost, while columns that belong in the set are known to be left out
IDLE_CHOICES = 2  # that gain less than that, after which the set doubles; tied columns could take turns for ever
# The set's columns are copied if they are a quarter of X at most, or small, and never past the last limit.
ALWAYS_COPIED, MOST_COPIED = 2**23, 2**28


class WorkingSet:
    """Keeps its columns and their Gram matrix from one penalty to the next."""

    def __init__(self, data: Dataset) -> None:
        self._data = self._part = data
        self._is_chosen, self._sizes = np.zeros(data.layout.size, bool), np.sqrt(data.mean_square)
        self._kept = np.arange(data.layout.size)  # the parameters of `_part`
        self._costs: list[float] = []  # at each choice, for this penalty
        self._curvature: LassoCurvature | None = None
        self._predictor = Predictor(data)
        self._guess: Point | None = None  # whose gradient is only predicted outside the set

    def minimise(
        self, objective: Objective, settings: Settings, point: Point, report: Callable[[float], object]
    ) -> Outcome:
        history, self._costs = [point.cost], []
        for ahead in islice(self._head_start(objective, settings, point), settings.max_iter):
            point = ahead
            history.append(point.cost)
            report(point.cost)
        wanted = self._is_wanted(objective, point)
        while True:
            part, curvature, start = self._narrowed(objective, point, wanted)
            rest = settings._replace(max_iter=settings.max_iter - len(history) + 1)
            if rest.max_iter and self._lacks(wanted):  # then the set's own minimum is not worth a proof
                solver = Solver(part, curvature, rest, start, report)
                point = self._widened(objective, solver.approach(ROUGH_GAP * point.cost, 1), start, point)
                history += solver.state.history[1:]
                wanted = self._is_wanted(objective, point)
                continue
            outcome = minimise(part, curvature, rest, start, report)
            point, history = self._widened(objective, outcome.point, start, point), history + outcome.history[1:]
            if outcome.ending is Status.CONVERGED:
                wanted = self._is_wanted(objective, point, outcome.gap)
            if outcome.ending is not Status.CONVERGED or not self._lacks(wanted):
                self._predictor.add(objective.penalty.l1, point)
                return replace(outcome, objective=objective, settings=settings, point=point, history=history)

    def _head_start(self, objective: Objective, settings: Settings, point: Point) -> Iterator[Point]:
        """Ever lower points, each of which counts as a step."""
        if guess := self._predictor.guess(objective.penalty.l1):
            part, _, start = self._narrowed(objective, guess, self._is_wanted(objective, guess))
            if (found := part.evaluate(start.theta)).cost < point.cost:
                guess.gradient[self._kept] = found.gradient
                self._guess = guess._replace(cost=found.cost)
                yield self._guess
                return
        for penalty in stronger_penalties(objective, point) if self._data.layout.size > ALL_COLUMNS else []:
            stage = objective._replace(penalty=penalty)
            before = stage.repriced(point, objective.penalty)
            part, curvature, start = self._narrowed(stage, before, self._is_wanted(stage, before))
            reached = Solver(part, curvature, settings, start, lambda _: None).approach(ROUGH_GAP * start.cost, 1)
            if (found := objective.repriced(self._widened(stage, reached, start, before), penalty)).cost < point.cost:
                yield (point := found)

    def _lacks(self, wanted: np.ndarray) -> bool:
        return bool((wanted & ~self._is_chosen).any())

    def _narrowed(
        self, objective: Objective, point: Point, wanted: np.ndarray
    ) -> tuple[Objective, LassoCurvature, Point]:
        """The problem on the set's columns, which are chosen anew if they lack any that is wanted."""
        is_new = self._lacks(wanted)
        if self._curvature is None or is_new:
            self._curvature = self._choose(point, objective.penalty.thresholds(self._data.layout), wanted)
        part = Objective(self._part, objective.penalty.of_columns(self._kept[:-1]))
        start = Point(point.theta[self._kept], point.cost, point.gradient[self._kept])
        if point is self._guess and is_new:
            start = part.evaluate(start.theta)
        return part, self._curvature, start

    def _widened(self, objective: Objective, reached: Point, start: Point, before: Point) -> Point:
        """The point with all columns' gradients."""
        if reached is start and before is not self._guess:
            return before
        if reached is not start and self._part is self._data:
            return reached
        theta = np.zeros_like(before.theta)
        theta[self._kept] = reached.theta
        return objective.evaluate(theta)

    def _is_wanted(self, objective: Objective, point: Point, gap: float = 0.0) -> np.ndarray:
        """The parameters that are not proved to be 0 at the set's own minimum, which lies `gap` below this point.

        No loss curves by more than 1/4, so on the way there a gradient changes by at most √(gap·mean square / 2).
        """
        reach = np.abs(point.gradient) + self._sizes * math.sqrt(gap / 2) if gap else np.abs(point.gradient)
        thresholds = objective.penalty.thresholds(self._data.layout)
        return self._data.is_variable & ((reach >= thresholds) | (point.theta != 0))

    def _choose(self, point: Point, thresholds: np.ndarray, wanted: np.ndarray) -> LassoCurvature:
        """The support, and the columns whose gradients come nearest to moving them."""
        data, layout = self._data, self._data.layout
        is_held = (point.theta != 0) | (thresholds == 0)
        urgency = np.where(is_held, math.inf, np.abs(point.gradient) / thresholds + wanted) * data.is_variable
        held = int(is_held.sum())
        most = min(int(wanted.sum()), MOST_GROWTH * held, held + int(MOST_NEW_PER_ROW * data.rows))
        count = max(int(held * (1 + SPARE_SHARE)), most) + LEAST_SPARE
        self._costs.append(point.cost)
        if len(self._costs) > IDLE_CHOICES and point.cost > (1 - ROUGH_GAP) * self._costs[-1 - IDLE_CHOICES]:
            count = max(count, 2 * int(self._is_chosen.sum()))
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
        return LassoCurvature(self._part, np.flatnonzero(self._is_chosen[self._kept]), self._curvature)
