"""What the loop asks of a step rule."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from ..curvature.schedule import Curvature
from ..objective import Objective, Point
from ..state import State


class StepRule(ABC):
    """A rule lasts as long as one preconditioner."""

    patience: float = 3  # idle steps that show it to be stuck
    is_adaptive = True  # False where the user has asked for these very steps
    dtype = torch.float64  # of its passes

    def __init__(self, objective: Objective, curvature: Curvature) -> None:
        self.objective, self.curvature = objective, curvature

    @abstractmethod
    def step(self, state: State) -> Point | None:
        """The next point, or None if it finds none."""

    @abstractmethod
    def wants_preconditioner(self, state: State) -> bool:
        """Whether a new one would repay its cost."""

    def has_diverged(self, state: State, is_last_step: bool) -> bool:
        return False

    def evaluate(self, theta: np.ndarray) -> Point:
        self.curvature.age += 1
        return self.objective.evaluate(theta, self.dtype)
