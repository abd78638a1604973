"""Inexact Newton steps by conjugate gradients (Dembo, Eisenstat and Steihaug, 1982), where no matrix is formed."""

import math

import numpy as np

from ..curvature.conjugate_gradient import conjugate_gradient
from ..objective import Point
from ..state import State
from .line_search import NEWTON_WOLFE, WOLFE, line_search
from .rule import StepRule

MAX_ITERATIONS = 500
LOOSEST = 0.1  # the most of the squared residual that a solve may leave
PASSES_PER_DIAGONAL = 20  # a new one costs a pass


class NewtonCG(StepRule):
    def step(self, state: State) -> Point | None:
        direction = self._direction(state) if state.exact_step is None else state.exact_step
        return line_search(self.evaluate, state.point, direction, NEWTON_WOLFE if state.is_careful else WOLFE)

    def _direction(self, state: State) -> np.ndarray:
        """The nearer the minimum, the more exactly it solves, which keeps the convergence superlinear."""
        curvature, point = self.curvature, state.point
        forcing = min(LOOSEST, math.sqrt(state.estimate / point.cost))
        enough = max(forcing * state.estimate, min(state.goal, state.estimate) / 4)
        limit = min(MAX_ITERATIONS, curvature.matrix_price())
        hessian = curvature.whole_hessian(point.theta)
        iterates = conjugate_gradient(hessian, self.objective.penalty, curvature.preconditioner.solve, point.gradient)
        for count, iterate in enumerate(iterates):
            if iterate.remaining / 2 <= enough or count >= limit:
                break
        curvature.age += count
        return iterate.step if count else state.newton_step

    def wants_preconditioner(self, state: State) -> bool:
        return self.curvature.age >= PASSES_PER_DIAGONAL or self.curvature.has_paid_for_matrix()
