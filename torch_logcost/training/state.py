"""Everything that the loop carries from one step to the next."""

import math
from dataclasses import dataclass, field

import numpy as np

from .objective import COST_NOISE, Point

# A step gains if it takes the cost or the estimate below this share of its lowest value.
COST_GAIN, ESTIMATE_GAIN = 1 - 1e-14, 0.8
# It is slow if it leaves this much of an estimate that is this share of the cost. Down a tail, Newton leaves 1 / e².
SLOW_RATE, SLOW_GAP = 0.11, 1e-2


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

    def move_to(self, point: Point) -> None:
        self.rises += point.cost > self.point.cost * (1 + COST_NOISE)
        self.point, self.last_step, self.exact_step = point, point.theta - self.point.theta, None
        self.history.append(point.cost)

    def note_progress(self) -> None:
        """Once the new point has its estimate."""
        cost = self.point.cost
        has_gained = cost < COST_GAIN * self.lowest.cost or self.estimate < ESTIMATE_GAIN * self.least_estimate
        self.idle_steps = 0 if has_gained else self.idle_steps + 1
        self.slow_steps = self.slow_steps + 1 if self.rate > SLOW_RATE and self.estimate < SLOW_GAP * cost else 0
        self.lowest = self.point if cost < self.lowest.cost else self.lowest
        self.least_estimate = min(self.least_estimate, self.estimate)

    def forget_idleness(self) -> None:
        self.idle_steps, self.least_estimate = 0, self.estimate
