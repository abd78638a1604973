"""Runs the solver to a verdict, setting aside the rows that would keep it from one.

Separated rows have no finite optimum, and the rest is solved without them. A row with a huge entry
has so much curvature that it hides the minimum; the rest is solved without it, and it is then put back.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from torch import Tensor

from .curvature.preconditioners import Diagonal
from .curvature.schedule import WORTH_PASSES, Curvature
from .data.dataset import Block, Dataset, RowSet
from .diagnostics import separation
from .diagnostics.rank import NullSpace
from .diagnostics.separation import Separation
from .objective import Objective, Point
from .solver import ROUNDING_GAP, Doubt, Settings, Solver, Status
from .steps.row_space import RowSpace

SATURATED = 1e-12  # a row's share·|ŷ − y|, below which rounding in the gradient can hide it
RUNNING = 0.05  # of a logit; a row runs away if a step gains it this much, and more than any row loses
LEAST_TAIL_STEP = 0.2  # of a logit; slow steps that move none as far are not running down a tail
MAX_LOGIT_ROUNDING = 1e-3  # that the user's (w, b) may carry and still stand for the minimum
LEAPS, LEAP_STEPS = 3, 50


class _Leap(Enum):
    FAILED = auto()
    LOWER = auto()
    PROVED = auto()


@dataclass
class Outcome:
    """`last` solved the rows that were left after each of the `separations`. A label of one class has no solver."""

    objective: Objective
    settings: Settings
    ending: Status  # of the last solver
    point: Point
    history: list[float]
    gap: float = math.inf
    null_space: NullSpace | None = None  # of all rows
    last: Solver | None = None
    separations: list[Separation] = field(default_factory=list)
    is_firth: bool = False

    @property
    def status(self) -> Status:
        return Status.SEPARATED if self.separations else self.ending


def minimise(
    objective: Objective,
    curvature: Curvature,
    settings: Settings,
    start: Point,
    report: Callable[[float], object],
    row_space: RowSpace | None = None,
) -> Outcome:
    history, share = [start.cost], 1.0

    def record(cost: float) -> None:
        history.append(share * cost)
        report(history[-1])

    def remaining() -> Settings:
        return settings._replace(max_iter=settings.max_iter - len(history) + 1)

    if row_space is not None:
        start = row_space.approach(objective, start, settings.tol, settings.max_iter, record)
    first = solver = Solver(objective, curvature, remaining(), start, record)
    stages: list[tuple[Dataset, Separation]] = []
    while isinstance(verdict := _run(solver), Separation):
        stages.append((solver.objective.data, verdict))
        if verdict.is_complete:
            break
        rest = Objective(solver.objective.data.without(verdict.rows), objective.penalty)
        share = rest.data.response.weight_sum / objective.data.response.weight_sum
        curvature = Curvature(rest.data, is_singular=solver.null_space is not None)
        solver = Solver(rest, curvature, remaining(), rest.evaluate(solver.state.point.theta), record)

    point, ending = solver.state.point, verdict if isinstance(verdict, Status) else Status.SEPARATED
    if ending is Status.CONVERGED and objective.data.design.rounding_in_bias(point.theta) > MAX_LOGIT_ROUNDING:
        ending, solver.state.gap = Status.STALLED, math.inf
    if stages:
        theta = point.theta
        for data, found in reversed(stages):  # a later direction may harm the rows of an earlier one
            theta = theta if found.direction is theta else found.followed(data, theta)
        point = objective.evaluate(theta)
        history[max(len(history) - 1, 1) :] = [point.cost]
    separations = [found for _, found in stages]
    return Outcome(objective, settings, ending, point, history, solver.state.gap, first.null_space, solver, separations)


def _run(solver: Solver) -> Status | Separation:
    while isinstance(verdict := solver.run(), Doubt) or verdict is Status.STALLED:
        doubt = verdict if isinstance(verdict, Doubt) else Doubt(solver.state.newton_step, after_proof=True)
        if not (doubt.after_proof or _largest_move(solver.objective.data, doubt.step) > LEAST_TAIL_STEP):
            continue
        suspects = _suspects(solver, doubt.step)
        if found := _find_separation(solver, suspects, doubt.step):
            return found
        leap = _leap(solver, suspects) if doubt.after_proof and solver.may_be_steered else _Leap.FAILED
        if leap is _Leap.PROVED:
            return _find_separation(solver, _suspects(solver, doubt.step), doubt.step) or Status.CONVERGED
        if leap is _Leap.FAILED and verdict is Status.STALLED:
            return verdict
    # A factor's proof shows that the minimum is attained. Without one, saturated rows could still be separated.
    is_open = isinstance(solver.curvature.preconditioner, Diagonal) and not solver.objective.penalty.guarantees_minimum
    if verdict is Status.CONVERGED and is_open and (suspects := _suspects(solver, solver.state.newton_step)).size:
        return _find_separation(solver, suspects, solver.state.newton_step) or verdict
    return verdict


def _largest_move(data: Dataset, step: np.ndarray) -> float:
    return data.largest(lambda block: data.design.times(block.X, step).abs_())


def _suspects(solver: Solver, step: np.ndarray) -> RowSet:
    """The rows that are saturated, or that this step sends further out on their tails."""
    objective, theta = solver.objective, solver.state.point.theta
    data = objective.data

    def gains(block: Block) -> Tensor:
        return data.response.gains(block.rows, data.design.times(block.X, step))

    def is_saturated(block: Block) -> Tensor:
        return (objective.residuals(block, theta) <= SATURATED) & (data.response.sides(block.rows) != 0)

    least_gain = max(RUNNING, 2 * data.largest(lambda block: gains(block).neg_().masked_fill_(is_saturated(block), 0)))
    return data.rows_where(lambda block: (gains(block) > least_gain) | is_saturated(block))


def _find_separation(solver: Solver, suspects: RowSet, step: np.ndarray) -> Separation | None:
    (data, penalty), theta = solver.objective, solver.state.point.theta
    if penalty.guarantees_minimum:
        return None
    found = (separation.checked(data, theta) if step is theta else None) or separation.by_single_columns(data)
    if found or not suspects.size:
        return found
    curvature, hints = solver.curvature, [step, theta]
    if curvature.matrix_price() > WORTH_PASSES:
        found = separation.among_rows(data, suspects.mask, hints, use_matrix=False)
    return found or (
        separation.among_rows(data, suspects.mask, hints, use_matrix=True) if curvature.affords_matrix() else None
    )


def _leap(solver: Solver, suspects: RowSet) -> _Leap:
    """Solves without the suspects. No loss is negative, so that minimum is a lower bound on the whole one."""
    objective, state, data = solver.objective, solver.state, solver.objective.data
    for _ in range(LEAPS if state.steps < solver.settings.max_iter else 0):
        if not suspects.size or not (others := data.without(suspects.mask)).response.weight_sum:
            break
        share = others.response.weight_sum / data.response.weight_sum
        rest = Objective(others, objective.penalty.scaled(1 / share))
        inner = Solver(
            rest, solver.curvature.of(others), solver.settings, rest.evaluate(state.point.theta), lambda cost: None
        )
        while isinstance(verdict := inner.run(), Doubt) and not verdict.after_proof and inner.state.steps < LEAP_STEPS:
            pass
        point, tolerated = objective.evaluate(inner.state.point.theta), share * inner.tolerated_gap()
        harmless = _with_no_loss(objective, point.theta, suspects, tolerated)
        if verdict is Status.CONVERGED and harmless.size == suspects.size:
            solver.jump_to(point)
            state.gap = share * inner.state.gap + tolerated
            return _Leap.PROVED
        if point.cost < state.point.cost * (1 - ROUNDING_GAP):
            solver.jump_to(point)
            return _Leap.LOWER
        if harmless.size == suspects.size:
            break
        suspects = harmless  # the others bear on the minimum, so they go back
    return _Leap.FAILED


def _with_no_loss(objective: Objective, theta: np.ndarray, rows: RowSet, total: float) -> RowSet:
    """Those of the rows whose losses are so small that they add up to less than `total`."""

    def rule(block: Block) -> Tensor:
        # On the right side a loss is at most twice |ŷ − y|.
        shares, residuals = objective.data.response.shares(block.rows), objective.residuals(block, theta)
        return rows.mask[block.rows] & (2 * residuals <= shares.clamp(max=total / rows.size))

    return objective.data.rows_where(rule)
