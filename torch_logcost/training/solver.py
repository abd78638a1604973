"""The one loop that every solver runs. Estimates steer it, and only a duality gap lets it say "converged"."""

import math
import sys
from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import torch

from .curvature.preconditioners import Diagonal
from .curvature.schedule import Curvature
from .diagnostics.certificate import NEAR_MISS, SETTLED_MOVE, by_penalty, certify
from .diagnostics.lasso_gap import certify_lasso
from .diagnostics.rank import CANCELS, CANCELS_IN_FLOAT32, NullSpace, null_space
from .objective import FLOAT32_GAP, Objective, Point
from .state import State
from .steps.fixed_step import FixedStep
from .steps.lbfgs import GradientDescent, Lbfgs
from .steps.newton_cg import NewtonCG
from .steps.proximal_newton import ProximalNewton
from .steps.rule import StepRule

# Gaps, as shares of the cost.
ROUNDING_GAP = 1e-9  # counts as converged where rounding keeps a smaller tol out of reach
LEAST_TOL = 1e-26

NOISE_MARGIN = 64  # over the gap that rounding in the gradient can feign
MOVE_PER_ROOT_TOL = 100  # a loose tol also excuses logits that have not settled
MARGIN = 3.0  # a proof is tried this far inside the tolerance, so that the first try nearly always succeeds
SLOW_STEPS = 3  # in a row suggest rows that run away
# L-BFGS takes fewer passes than Newton-CG while the going is easy, but it also sweeps θ some sixty times a step.
LBFGS_ENTRIES_PER_COLUMN = 30
MAX_CAREFUL_STEPS, MAX_FLOAT32_STEPS = 300, 100


class Status(StrEnum):
    """How a fit ended. Each equals its value as a string.

    CONVERGED: a duality gap shows that J is at its minimum.
    MAX_ITER: J was still falling.
    SEPARATED: there is no finite minimum.
    DIVERGED: `lr` is too large.
    STALLED: no step lowers J, and float64 cannot prove that this is the minimum.

    >>> fit([[1], [2], [3]], [0, 1, 0]).status == Status.CONVERGED == "converged"
    True
    """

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
    firth: bool = False


class Doubt(NamedTuple):
    """A pause: a few rows may be separated, or hide the minimum. `step` is likely to move them."""

    step: np.ndarray
    after_proof: bool  # that failed; else the doubt comes from slow progress


class Solver:
    """Minimises one objective. After a `Doubt`, `run` may be called again to go on."""

    def __init__(
        self,
        objective: Objective,
        curvature: Curvature,
        settings: Settings,
        point: Point,
        report: Callable[[float], object],
    ) -> None:
        self.objective, self.curvature, self.settings, self._report = objective, curvature, settings, report
        self.state = State(point, history=[point.cost], lowest=point)
        self.null_space: NullSpace | None = None
        self._has_begun = False

    def run(self) -> Status | Doubt:
        # A start that is good enough needs no preconditioner.
        if not self._has_begun and (proof := by_penalty(self.objective, self.state.point, self.tolerated_gap(), 1)):
            self.state.gap = proof.gap
            return Status.CONVERGED
        if not self._has_begun:
            self._begin_once()
            self._approach_in_float32()
        while (verdict := self._check_divergence() or self._prove() or self._doubt() or self._check_steps()) is None:
            self._renew_preconditioner()
            self._step()
        return verdict

    def approach(self, height: float, least_steps: int = 0) -> Point:
        """Steps until the estimate is below `height`, with no verdict."""
        self._begin_once()
        state = self.state
        while (state.estimate > height or state.steps < least_steps) and not (self._check_steps() or state.idle_steps):
            self._renew_preconditioner()
            self._step()
        return self.state.point

    def _approach_in_float32(self) -> None:
        """Most cards are tens of times slower in float64, which only the last steps and the proof need."""
        state, data, start = self.state, self.objective.data, self.state.point
        if not (data.X.device.type == "cuda" and data.X.is_rounded and self.may_be_steered):
            return
        while state.steps < min(self.settings.max_iter, MAX_FLOAT32_STEPS) and not state.idle_steps:
            is_nearly_there = state.estimate * (state.rate or 1) <= max(state.goal, FLOAT32_GAP * state.point.cost)
            if is_nearly_there or (state.slow_steps >= SLOW_STEPS and not self.objective.penalty.guarantees_minimum):
                break
            self._renew_preconditioner()
            self._rule.dtype = torch.float32
            self._step()
            self._rule.dtype = torch.float64
        if state.point is not start:
            exact = self.objective.evaluate(state.point.theta)
            state.point = state.lowest = exact if exact.cost < start.cost else start
            state.history[-1] = state.point.cost
            self._estimate()
            state.rate = state.rate_before
        state.forget_idleness()

    def jump_to(self, point: Point) -> None:
        """Goes on from a lower point that was found some other way."""
        self._move(point)
        self.state.is_careful = False
        self._rebuild()

    @property
    def may_be_steered(self) -> bool:
        """Whether θ may move by other means than the rule's own steps."""
        return self._rule.is_adaptive

    def tolerated_gap(self) -> float:
        preconditioner = self.curvature.preconditioner
        rounding = (
            min(ROUNDING_GAP, NOISE_MARGIN * preconditioner.looseness * preconditioner.noise) if self._has_begun else 0
        )
        return (max(self.settings.tol, LEAST_TOL) + rounding) * self.state.point.cost + sys.float_info.min

    def _begin_once(self) -> None:
        if not self._has_begun:
            self.null_space, self._has_begun = self._begin(), True
            self._restart()

    def _begin(self) -> NullSpace | None:
        """Builds the first preconditioner. Where the minimum may not be unique, it holds dependent columns fixed."""
        (data, penalty), curvature, theta, null = self.objective, self.curvature, self.state.point.theta, None
        if not penalty.guarantees_minimum and curvature.affords_matrix():
            if curvature.begin_if_full_rank(theta):
                return None
            null = null_space(data, curvature.free, CANCELS_IN_FLOAT32 if data.X.is_rounded else CANCELS)
            curvature.hold_fixed(null.pivots)
        curvature.begin(theta, penalty)
        return null if null and len(null.pivots) else None

    def _choose_rule(self) -> StepRule:
        if self.settings.lr is not None:
            return FixedStep(self.objective, self.curvature, self.settings.lr)
        if not self.objective.penalty.is_smooth:
            return ProximalNewton(self.objective, self.curvature)
        if self.settings.solver == "gd" and not self.state.is_careful:
            return GradientDescent(self.objective, self.curvature)
        data = self.objective.data
        is_thin = data.entries < LBFGS_ENTRIES_PER_COLUMN * data.layout.size
        is_hard = self.state.is_careful or self.curvature.has_outlived_diagonal()
        if isinstance(self.curvature.preconditioner, Diagonal) and (is_hard or is_thin):
            return NewtonCG(self.objective, self.curvature)
        return Lbfgs(self.objective, self.curvature)

    def _restart(self) -> None:
        """After a change of preconditioner."""
        self._rule = self._choose_rule()
        self.state.looseness = self.curvature.preconditioner.looseness
        self._estimate()
        self.state.rate, self.state.exact_step = 0.0, None

    def _rebuild(self) -> None:
        self.curvature.rebuild(self.state.point.theta, self.objective.penalty, exact=self.state.is_careful)
        self._restart()

    def _estimate(self) -> None:
        state, preconditioner = self.state, self.curvature.preconditioner
        state.newton_step = preconditioner.newton_step(state.point)
        before, state.estimate = state.estimate, abs(preconditioner.fall(state.point, state.newton_step)) / 2
        state.rate_before, state.rate = state.rate, state.estimate / before if before else 1.0
        state.goal = self.tolerated_gap() / (MARGIN * state.looseness)

    def _renew_preconditioner(self) -> None:
        if not self.curvature.is_fresh(self.state.point.theta) and self._rule.wants_preconditioner(self.state):
            self._rebuild()

    def _step(self) -> None:
        if (point := self._rule.step(self.state)) is None:
            self.state.idle_steps = math.inf
            return
        self._move(point)
        if self.state.is_careful:
            self.state.careful_steps += 1
            self._rebuild()

    def _move(self, point: Point) -> None:
        self.state.move_to(point)
        self._estimate()
        self.state.note_progress()
        self._report(point.cost)

    def _check_divergence(self) -> Status | None:
        if not self._rule.has_diverged(self.state, is_last_step=self.state.steps >= self.settings.max_iter):
            return None
        self.state.point = self.state.lowest
        return Status.DIVERGED

    def _check_steps(self) -> Status | None:
        return Status.MAX_ITER if self.state.steps >= self.settings.max_iter else None

    def _prove(self) -> Status | Doubt | None:
        """Tries for a proof when one is in reach, or when steps no longer help."""
        state, tol, tolerated = self.state, self.settings.tol, self.tolerated_gap()
        is_stuck = state.idle_steps >= self._rule.patience
        if state.estimate > state.goal and not (is_stuck or state.is_careful):
            return None
        prove = certify if self.objective.penalty.is_smooth else certify_lasso
        state.gap, state.exact_step, largest_move = prove(self.objective, self.curvature, state.point, tolerated)
        unsettled = largest_move / max(SETTLED_MOVE, MOVE_PER_ROOT_TOL * math.sqrt(tol))
        shortfall = max(state.gap / tolerated, unsettled**2)
        is_at_rounding = is_stuck and state.is_careful and state.gap <= max(ROUNDING_GAP, tol) * state.point.cost
        if shortfall <= 1 or is_at_rounding:
            return Status.CONVERGED
        if shortfall <= NEAR_MISS and not (is_stuck or state.is_careful):
            state.looseness = max(2 * state.looseness, shortfall * tolerated / (state.estimate or math.inf))
            return None
        return self._escalate(is_stuck)

    def _escalate(self, is_stuck: bool) -> Status | Doubt | None:
        """After a failed proof, in turn: a new preconditioner, a look at the rows in the way, exact Newton steps."""
        state = self.state
        if not self.curvature.is_fresh(state.point.theta):
            self._rebuild()
            if state.estimate > ROUNDING_GAP * state.point.cost:
                state.forget_idleness()
            return self._prove()
        if not self.may_be_steered:
            state.looseness *= NEAR_MISS
            return self._pause(state.exact_step)
        if not state.is_careful:
            return self._pause(state.exact_step) or self._become_careful()
        # Rows far out on a tail take one step for each unit of logit, with no visible gain.
        is_on_the_way = state.gap == math.inf and state.exact_step is not None and state.idle_steps < math.inf
        if state.careful_steps >= MAX_CAREFUL_STEPS or (is_stuck and not is_on_the_way):
            return Status.STALLED
        return self._pause(state.exact_step) if state.gap == math.inf else None

    def _become_careful(self) -> Status | Doubt | None:
        self.state.is_careful = True
        self._rebuild()
        self.state.forget_idleness()
        return self._prove()

    def _doubt(self) -> Doubt | None:
        """Without a penalty, looks for separation long before J has stopped falling."""
        state, (data, penalty) = self.state, self.objective
        if penalty.guarantees_minimum:
            return None
        # Below this cost no row can be on the wrong side.
        if state.point.cost * data.response.weight_sum < math.log(2) * data.response.least_weight:
            return self._pause(state.point.theta, after_proof=False)
        if state.slow_steps >= SLOW_STEPS and self.may_be_steered:
            return self._pause(state.last_step, after_proof=False)
        return None

    def _pause(self, step: np.ndarray | None, after_proof: bool = True) -> Doubt | None:
        """Doubts are dear to look into, so they come ever more rarely."""
        state = self.state
        if state.steps < state.next_doubt:
            return None
        state.next_doubt = state.steps + 1 + state.steps // 3
        return Doubt(state.newton_step if step is None else step, after_proof)
