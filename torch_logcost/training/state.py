"""Everything that the loop carries from one step to the next."""

import math
from dataclasses import dataclass, field

import numpy as np

from .objective import Point


@dataclass
class State:
    point: Point
    history: list[float]  # the cost at the start and after each step
    lowest: Point  # of the points so far
    last_step: np.ndarray | None = None
    rises: int = 0  # steps on which the cost rose

    # What steers. None of it decides the status.
    newton_step: np.ndarray = field(default_factory=lambda: np.empty(0))  # by the preconditioner
    estimate: float = math.inf  # of the cost's height above its minimum: half the squared Newton decrement
    rate: float = 0.0  # the factor by which the last step cut the estimate
    rate_before: float = 0.0
    least_estimate: float = math.inf
    goal: float = 0.0  # the estimate at which a proof is worth trying
    looseness: float = 1.0  # how far the last proof fell short of the estimate
    slow_steps: int = 0
    idle_steps: float = 0  # in a row that lowered neither the cost nor the estimate; infinite if none was possible
    next_doubt: int = 0  # the step before which no more doubts are raised
    is_careful: bool = False  # taking exact Newton steps, after the quick ones failed
    careful_steps: int = 0

    # What decides.
    gap: float = math.inf  # proved: the cost is at most this far above its minimum
    exact_step: np.ndarray | None = None  # the Newton step that a failed proof solved for

    @property
    def steps(self) -> int:
        return len(self.history) - 1
