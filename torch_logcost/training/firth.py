"""Firth's bias-reduced estimate (1993): the least J − log det(XᵀWX) / 2m, which is finite under separation.

That cost need not be convex, so no duality gap proves its minimum. The Newton decrement decides.
"""

import math
from collections.abc import Callable

import numpy as np
import torch

from .. import formula
from .curvature.factor import Factor
from .curvature.gram import Gram
from .curvature.hessian import Hessian
from .curvature.sample import Sample
from .curvature.schedule import Curvature
from .data.dataset import Dataset
from .data.products import dot
from .objective import Objective, Point
from .penalties import Penalty
from .set_aside import Outcome
from .solver import LEAST_TOL, ROUNDING_GAP, Settings, Solver, Status
from .steps.lbfgs import MEMORY, Memory
from .steps.line_search import line_search

MAX_FIRTH_COLUMNS = 500  # each step takes two products of rows × columns²
STEPS_PER_FACTOR = 8
ROUGH_STEPS, POLISHING_STEPS = 8, 4  # towards the plain estimate, which separated data does not have
SETTLED = 1e-10  # of the log-likelihood: a height this small leaves the estimates 1e-5 standard errors from their best


class FirthCost:
    """Its cost is raised by `lift`, which keeps it positive."""

    def __init__(self, data: Dataset, free: np.ndarray) -> None:
        self.data, self.free, self.rows = data, free, data.response.weight_sum
        # Hadamard's bound on the determinant, since no row curves by more than 1/4.
        self.lift = float(np.log(self.rows * data.mean_square[free] / 4).sum()) / (2 * self.rows)
        self._latest: tuple[np.ndarray, Factor] | None = None

    def evaluate(self, theta: np.ndarray) -> Point:
        data, design = self.data, self.data.design
        plain, factor = Objective(data, Penalty()).evaluate(theta), self.factor(theta)
        if not (factor.is_full_rank and math.isfinite(plain.cost)):
            return Point(theta, math.inf, plain.gradient)
        root, adjustments = factor.unwhiten(torch.from_numpy(np.eye(factor.rank))), []
        lengths = design.squared_lengths(root, data.is_near_zero)
        for block in data.small_blocks():
            odds = (logits := data.logits(block, theta)).abs().neg_().exp_()
            leverages = lengths(block.X).mul_(formula.curvature(odds)).mul_(data.response.shares(block.rows))
            adjustments.append(design.transposed_times(block.X, leverages.mul_(logits.mul_(0.5).tanh_())))
        log_determinant = factor.log_determinant + factor.rank * math.log(self.rows)
        cost = plain.cost + self.lift - log_determinant / (2 * self.rows)
        return Point(theta, cost, plain.gradient + data.add_up(iter(adjustments)) / (2 * self.rows))

    def factor(self, theta: np.ndarray) -> Factor:
        """Of J's Hessian."""
        if self._latest is None or self._latest[0] is not theta:
            self._latest = theta, Gram(Hessian.at(Sample(self.data), theta), self.free).factor(Penalty())
        return self._latest[1]

    def descend(
        self, point: Point, goal: float, steps: int, record: Callable[[float], object], held: np.ndarray | None = None
    ) -> tuple[Point, float]:
        """By L-BFGS, until the estimated height is under `goal`; gives that height too. `held`·θ stays as it is."""
        for step in range(steps + 1):
            height = -dot(point.gradient, _newton_step(self.factor(point.theta), point, held)) / 2
            if height <= goal or step == steps:
                break
            if step % STEPS_PER_FACTOR == 0:
                factor, memory = self.factor(point.theta), Memory(MEMORY)
            found = line_search(self.evaluate, point, memory.direction(point, _newton_step(factor, point, held)))
            if found is None:
                break
            point = found
            record(point.cost - self.lift)
        return point, height


def _newton_step(factor: Factor, point: Point, held: np.ndarray | None) -> np.ndarray:
    if held is None:
        return -factor.solve(point.gradient)
    along = factor.solve(held)
    return -factor.solve(point.gradient - held * (dot(along, point.gradient) / dot(along, held)))


def minimise_firth(data: Dataset, settings: Settings, start: Point, report: Callable[[float], object]) -> Outcome:
    objective, rows = Objective(data, Penalty()), data.response.weight_sum
    # The plain estimate is a few cheap steps away, and as near to Firth's as 1/m.
    solver = Solver(objective, Curvature(data), settings._replace(max_iter=ROUGH_STEPS), start, lambda cost: None)
    theta = solver.approach(data.layout.size / rows).theta
    solver.settings = settings._replace(max_iter=solver.state.steps + POLISHING_STEPS)
    near = solver.approach(1e-3 / rows).theta
    cost = FirthCost(data, solver.curvature.free)
    point = cost.evaluate(near if solver.state.estimate <= 1e-3 / rows else theta)
    point = point if math.isfinite(point.cost) else cost.evaluate(start.theta)
    history = [point.cost - cost.lift]

    def record(value: float) -> None:
        history.append(value)
        report(value)

    goal = max(min(settings.tol * point.cost, SETTLED / rows), LEAST_TOL)
    point, height = cost.descend(point, goal, settings.max_iter, record)
    is_out_of_steps = len(history) > settings.max_iter
    is_done = math.isfinite(point.cost) and height <= (goal if is_out_of_steps else max(goal, ROUNDING_GAP / rows))
    ending = Status.CONVERGED if is_done else Status.MAX_ITER if is_out_of_steps else Status.STALLED
    solver.state.point = objective.evaluate(point.theta)
    reached = point._replace(cost=history[-1])
    return Outcome(objective, settings, ending, reached, history, height, solver.null_space, solver, is_firth=True)
