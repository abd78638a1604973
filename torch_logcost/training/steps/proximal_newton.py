"""Steps for the lasso (Lee, Sun and Saunders, 2014), which L-BFGS corrects while no weight changes sign."""

import math

import numpy as np

from ..curvature.schedule import Curvature
from ..objective import Objective, Point
from ..state import State
from .lbfgs import MEMORY, Lbfgs, Memory
from .line_search import line_search


class ProximalNewton(Lbfgs):
    def __init__(self, objective: Objective, curvature: Curvature) -> None:
        super().__init__(objective, curvature)
        self._thresholds = objective.penalty.thresholds(objective.data.layout)
        self._signs = np.empty(0)

    def step(self, state: State) -> Point | None:
        if self.curvature.preconditioner.is_lost and not state.is_careful:
            return None  # each step would gain next to nothing, and careful ones have a limit
        start, direction = state.point, self._direction(state.point, state.newton_step)
        found: dict[int, Point] = {}

        def along(theta: np.ndarray) -> Point:
            """With the slope of the L1 term on the way there."""
            found[id(theta)] = point = self.evaluate(theta)
            return self._with_signs(point, np.sign(np.where(theta == 0, -direction, theta)))

        leaving = self._with_signs(start, np.sign(np.where(start.theta == 0, direction, start.theta)))
        best = line_search(along, leaving, direction, wolfe=math.inf)  # a longer step would lose the exact zeros
        return best and found[id(best.theta)]

    def _direction(self, point: Point, newton_step: np.ndarray) -> np.ndarray:
        """Within one orthant the cost is smooth."""
        is_penalised = self._thresholds > 0
        signs = np.sign(point.theta + newton_step) * is_penalised
        if not np.array_equal(signs, self._signs):
            self._memory, self._signs = Memory(MEMORY), signs
        if (point.theta * (np.sign(point.theta) != signs))[is_penalised].any():
            return newton_step
        smooth = self._with_signs(point, signs)
        smooth.gradient[is_penalised & (signs == 0)] = 0
        direction = self._memory.direction(smooth, newton_step)
        return direction if np.array_equal(np.sign(point.theta + direction) * is_penalised, signs) else newton_step

    def _with_signs(self, point: Point, signs: np.ndarray) -> Point:
        return point._replace(gradient=point.gradient + self._thresholds * signs)
