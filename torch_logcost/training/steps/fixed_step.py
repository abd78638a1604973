"""The textbook update: w ← w − lr·∂J/∂w and b ← b − lr·∂J/∂b, in the user's own units."""

import math

import numpy as np

from ..curvature.schedule import Curvature
from ..objective import COST_NOISE, Objective, Point
from ..state import State
from .rule import StepRule

DIVERGED_RISES = 50
DIVERGED_COST = 1e100
RECENT_STEPS = 10


class FixedStep(StepRule):
    patience, is_adaptive = math.inf, False

    def __init__(self, objective: Objective, curvature: Curvature, lr: float) -> None:
        super().__init__(objective, curvature)
        self._lr, self._overflowed = lr, False

    def step(self, state: State) -> Point | None:
        design = self.objective.data.design
        step = design.from_user(-self._lr * design.gradient_to_user(state.point.gradient))
        point = self.evaluate(state.point.theta + step)
        self._overflowed = not point.cost < DIVERGED_COST
        return None if self._overflowed else point

    def wants_preconditioner(self, state: State) -> bool:
        return False

    def has_diverged(self, state: State, is_last_step: bool) -> bool:
        if self._overflowed or state.rises >= DIVERGED_RISES:
            return True
        recent = np.array(state.history[-RECENT_STEPS:])
        return is_last_step and bool(
            (recent[1:] > recent[:-1] * (1 + COST_NOISE)).any() or recent[-1] > state.history[0]
        )
