"""The one loop that every solver runs, with the one rule that stops it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from . import separation
from .conditioner import Conditioner
from .flat import SINGULAR
from .metrics import FullMetric
from .objective import Objective, Point, dot
from .steps import COST_NOISE, Directions, line_search

MEMORY = 10
GD_STEPS_PER_METRIC = 50
SEPARATION_GAP = 1e-12
DIVERGED_RISES = 50


class Status(StrEnum):
    CONVERGED = "converged"
    MAX_ITER = "max_iter"
    SEPARATED = "separated"
    DIVERGED = "diverged"
    STALLED = "stalled"

    def __repr__(self) -> str:
        return repr(self.value)


class Settings(NamedTuple):
    solver: str
    lr: float | None
    max_iter: int
    tol: float


@dataclass
class Run:
    """Minimises the objective for one penalty. `minimise` leaves its findings in the fields."""

    conditioner: Conditioner
    settings: Settings
    l2: float
    point: Point
    history: list[float] = field(default_factory=list)
    status: Status = Status.MAX_ITER
    gap: float = math.inf  # the estimated height of J above its minimum
    unbounded: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    fully_separated: bool = False
    last_step: np.ndarray | float = 0.0  # too small to be worth another pass

    @property
    def objective(self) -> Objective:
        return self.conditioner.objective

    def minimise(self, report: Callable[[float], object]) -> None:
        self.history.append(self.point.cost)
        self.conditioner.begin(self.point.theta, self.l2)
        self._best, self._rises, self._doubts = self.point, 0, 0
        self._restart()
        while (status := self._iterate()) is None:
            report(self.point.cost)
        if status in (Status.MAX_ITER, Status.STALLED) and self.l2 == 0 and self._is_plainly_separated():
            status = Status.SEPARATED
        if status == Status.DIVERGED:
            self.point = self._best
        self.status = status

    def _restart(self) -> None:
        self._directions = Directions(MEMORY if self.settings.solver == "auto" else 0)
        self._gradient = self.conditioner.metric.whiten(self.point.gradient)
        self._last_gap = math.inf

    def _refresh(self) -> None:
        self.conditioner.refresh(self.point.theta)
        self._restart()

    def _iterate(self) -> Status | None:
        """One step, or one change of metric, or the reason to stop."""
        conditioner, point, settings = self.conditioner, self.point, self.settings
        metric, census = conditioner.metric, self.objective.census
        direction = self._directions.propose(self._gradient)
        self.gap = max(dot(self._gradient, self._gradient), -dot(self._gradient, direction)) / 2
        noise = metric.noise(point.theta)
        target = settings.tol * point.cost + noise
        if self.gap <= target and self._has_converged(direction):
            return Status.CONVERGED
        if self.l2 == 0 and point.cost * census.mass < math.log(2) * census.lightest and self._splits_all_rows():
            return Status.SEPARATED
        negligible = self.gap <= SEPARATION_GAP * point.cost + noise
        if conditioner.age and (self.gap <= target or (negligible and self._doubts) or self._wants_new_metric(target)):
            self._refresh()
            return None
        if self.l2 == 0 and negligible and self._keeps_running(target):
            return Status.SEPARATED
        if len(self.history) > settings.max_iter:
            return Status.DIVERGED if settings.lr and self._rose_lately() else Status.MAX_ITER
        self._last_gap = self.gap
        return self._search(direction) if settings.lr is None else self._textbook_step(settings.lr)

    def _has_converged(self, direction: np.ndarray) -> bool:
        metric = self.conditioner.metric
        if self.l2 == 0 and isinstance(metric, FullMetric) and metric.factor.least_pivot < SINGULAR:
            return False
        if not metric.holds(self.point.theta, metric.unwhiten(-self._gradient)):
            return False
        if self.settings.lr is None and self.gap <= 1e-9 * self.point.cost:
            self.last_step = metric.unwhiten(direction)
        return True

    def _wants_new_metric(self, target: float) -> bool:
        conditioner, settings = self.conditioner, self.settings
        if settings.lr is not None:
            return False
        if settings.solver == "gd":
            return conditioner.age >= GD_STEPS_PER_METRIC and conditioner.is_due()
        # At the present rate, would the rest of the way cost less than a new metric?
        rate = min(self.gap / self._last_gap, 1) if self._last_gap else 1
        return conditioner.is_due() and self.gap * rate ** (min(conditioner.matrix_price(), 10) + 2) > target

    def _keeps_running(self, target: float) -> bool:
        """Whether Newton steps go on moving some logits although J no longer falls."""
        if self.gap > target and (self.conditioner.age or self._is_settled()):
            return False
        self._doubts += 1
        if self._doubts >= 3:
            self.unbounded = separation.held_by_saturated_rows(self.conditioner, self.point.theta, self.gap)
        return len(self.unbounded) > 0

    def _is_settled(self) -> bool:
        metric = self.conditioner.metric
        return metric.holds(self.point.theta, metric.unwhiten(-self._gradient))

    def _splits_all_rows(self) -> bool:
        self.fully_separated = separation.splits_all_rows(self.objective, self.point.theta)
        if self.fully_separated:
            self.unbounded = separation.enough_to_split(self.objective, self.point.theta)
        return self.fully_separated

    def _is_plainly_separated(self) -> bool:
        if isinstance(self.conditioner.metric, FullMetric):
            return False
        if not self._splits_all_rows():
            self.unbounded = separation.one_sided_columns(self.objective)
        return len(self.unbounded) > 0

    def _evaluate(self, theta: np.ndarray) -> Point:
        self.conditioner.age += 1
        return self.objective.evaluate(theta, self.l2)

    def _move(self, point: Point) -> None:
        self.point, self._gradient = point, self.conditioner.metric.whiten(point.gradient)
        self.history.append(point.cost)

    def _search(self, direction: np.ndarray) -> Status | None:
        was_fresh, before = self.conditioner.age == 0, self._gradient
        found = line_search(self._evaluate, self.point, self.conditioner.metric.unwhiten(direction))
        if found is None or np.array_equal(found[0].theta, self.point.theta):
            if was_fresh:
                return Status.STALLED
            self._refresh()
        else:
            self._move(found[0])
            self._directions.learn(found[1] * direction, self._gradient - before)
        return None

    def _textbook_step(self, lr: float) -> Status | None:
        """w ← w − lr·∂J/∂w and b ← b − lr·∂J/∂b, in the user's own units."""
        objective, before = self.objective, self.point
        in_bias = before.gradient[-1] * objective.bias
        in_weights = before.gradient[:-1] + objective.shift * in_bias
        point = self._evaluate(before.theta - lr * np.append(in_weights, in_bias + dot(objective.shift, in_weights)))
        if not point.cost < 1e100:
            return Status.DIVERGED
        self._move(point)
        self._rises += point.cost > before.cost * (1 + COST_NOISE)
        self._best = min(self._best, point, key=lambda candidate: candidate.cost)
        return Status.DIVERGED if self._rises >= DIVERGED_RISES else None

    def _rose_lately(self) -> bool:
        recent = np.array(self.history[-10:])
        return bool((recent[1:] > recent[:-1] * (1 + COST_NOISE)).any()) or recent[-1] > self.history[0]
