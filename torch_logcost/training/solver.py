"""The one loop that every solver runs, with the one rule that stops it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from . import separation
from .conditioner import Conditioner
from .metrics import FullMetric
from .objective import Objective, Point, dot
from .steps import COST_NOISE, Directions, line_search

MEMORY = 10
GD_STEPS_PER_METRIC = 50
# Gaps, as shares of J.
FREE_STEP_GAP = 1e-9  # below this, a last step is taken without a pass to confirm it
SEPARATION_GAP = 1e-12  # below this, a step that still moves a logit is suspect
BLIND_TOL = 1e-18  # how far to go on where only drift can show separation
DOUBTS = 3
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
        self._anchor: np.ndarray | None = None  # where J first stopped falling
        self._restart()
        while (status := self._iterate()) is None:
            report(self.point.cost)
        if self._is_blind and status not in (Status.SEPARATED, Status.DIVERGED) and self._shows_separation():
            status = Status.SEPARATED
        if status == Status.DIVERGED:
            self.point = self._best
        self.status = status

    @property
    def _is_blind(self) -> bool:
        """Whether the minimum may be at infinity, with no Hessian to tell."""
        return self.l2 == 0 and not isinstance(self.conditioner.metric, FullMetric)

    def _restart(self) -> None:
        metric = self.conditioner.metric
        self._directions = Directions(MEMORY if self.settings.solver == "auto" else 0, 1 / metric.crowding)
        self._gradient = metric.whiten(self.point.gradient)
        self._last_gap = math.inf

    def _refresh(self) -> None:
        self.conditioner.refresh(self.point.theta)
        self._restart()

    def _iterate(self) -> Status | None:
        """One step, or one change of metric, or the reason to stop."""
        conditioner, point, settings = self.conditioner, self.point, self.settings
        metric, census, is_fresh = conditioner.metric, self.objective.census, conditioner.age == 0
        direction = self._directions.propose(self._gradient)
        self.gap = max(dot(self._gradient, self._gradient), -dot(self._gradient, direction)) / 2
        noise = metric.noise(point.theta)
        target = (min(settings.tol, BLIND_TOL) if self._is_blind else settings.tol) * point.cost + noise
        may_run_away = self.l2 == 0 and self.gap <= SEPARATION_GAP * point.cost + noise
        if may_run_away and self._anchor is None:
            self._anchor = point.theta

        # Below this cost no row can be on the wrong side.
        if self.l2 == 0 and point.cost * census.mass < math.log(2) * census.lightest and self._splits_all_rows():
            return Status.SEPARATED
        if self.gap <= target or (may_run_away and (is_fresh or self._doubts)):
            if isinstance(metric, FullMetric) and not metric.holds(point.theta, metric.unwhiten(-self._gradient)):
                if not is_fresh:
                    self._refresh()
                    return None
                if may_run_away and (status := self._judge_running_logits(metric, target)):
                    return status
            elif self.gap <= target:
                if settings.lr is None and self.gap <= FREE_STEP_GAP * point.cost:
                    self.last_step = metric.unwhiten(direction)
                return Status.CONVERGED
        elif not is_fresh and self._wants_new_metric(target):
            self._refresh()
            return None
        if len(self.history) > settings.max_iter:
            return Status.DIVERGED if settings.lr and self._rose_lately() else Status.MAX_ITER
        self._last_gap = self.gap
        return self._search(direction) if settings.lr is None else self._textbook_step(settings.lr)

    def _wants_new_metric(self, target: float) -> bool:
        conditioner, settings = self.conditioner, self.settings
        if settings.lr is not None or not conditioner.is_due():
            return False
        if settings.solver == "gd":
            return conditioner.age >= GD_STEPS_PER_METRIC
        # Is progress slower than a new metric would make it, and the rest of the way dearer than building one?
        rate = min(self.gap / self._last_gap, 1) if self._last_gap else 1
        is_slow = rate > min(0.25, 3 * conditioner.fresh_rate())
        return is_slow and self.gap * rate ** (min(conditioner.matrix_price(), 10) + 1) > target

    def _judge_running_logits(self, metric: FullMetric, target: float) -> Status | None:
        """Newton steps go on moving some logits although J no longer falls. Do they ever stop?"""
        self._doubts += 1
        if self._doubts % DOUBTS or not (
            flat := separation.held_by_saturated_rows(metric.hessian, self.point.theta, self.gap)
        ):
            return None
        if separation.can_run_away(metric.hessian.sample, self.point.theta, flat):
            self.unbounded = flat.involved
            return Status.SEPARATED
        # They stop, but perhaps where float64 can no longer see the rows that stop them.
        return Status.CONVERGED if self.gap <= target and self._doubts >= 5 * DOUBTS else None

    def _splits_all_rows(self) -> bool:
        self.fully_separated = separation.splits_all_rows(self.objective, self.point.theta)
        if self.fully_separated:
            self.unbounded = separation.enough_to_split(self.objective, self.point.theta)
        return self.fully_separated

    def _shows_separation(self) -> bool:
        if not self._splits_all_rows():
            self.unbounded = separation.one_sided_columns(self.objective)
        if not len(self.unbounded) and self._anchor is not None:
            self.unbounded = separation.drifting_columns(self.objective, self.point.theta - self._anchor)
        return len(self.unbounded) > 0

    def _evaluate(self, theta: np.ndarray) -> Point:
        self.conditioner.age += 1
        return self.objective.evaluate(theta, self.l2)

    def _move(self, point: Point) -> None:
        self.point, self._gradient = point, self.conditioner.metric.whiten(point.gradient)
        self.history.append(point.cost)

    def _search(self, direction: np.ndarray) -> Status | None:
        was_fresh, before = self.conditioner.age == 0, self._gradient
        if not self.point.theta[:-1].any():
            # From zero weights the decrement is R², and 1 / (1 − R²) stretches the step to Fisher's discriminant.
            direction = direction / (1 - min(2 * self.gap, 0.8))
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
