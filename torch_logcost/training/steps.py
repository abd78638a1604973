"""Which way to step, and how far."""

from collections import deque
from collections.abc import Callable

import numpy as np

from .objective import Point, dot

MAX_TRIALS = 40
COST_NOISE = 1e-11


class Directions:
    """L-BFGS in whitened variables. With no memory it is gradient descent with Barzilai and Borwein's step."""

    def __init__(self, memory: int, rate: float) -> None:
        self._pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=memory)
        self._rate = rate

    def learn(self, step: np.ndarray, gradient_change: np.ndarray) -> None:
        curvature = dot(step, gradient_change)
        if curvature > 0 and (length := dot(gradient_change, gradient_change)) > 0:
            self._pairs.append((step, gradient_change, curvature))
            self._rate = curvature / length

    def propose(self, gradient: np.ndarray) -> np.ndarray:
        direction, shares = -gradient, []
        for step, change, curvature in reversed(self._pairs):
            shares.append(dot(step, direction) / curvature)
            direction -= shares[-1] * change
        direction *= self._rate
        for step, change, curvature in self._pairs:
            direction += (shares.pop() - dot(change, direction) / curvature) * step
        return direction


def line_search(
    evaluate: Callable[[np.ndarray], Point], start: Point, direction: np.ndarray
) -> tuple[Point, float] | None:
    """A lower point along `direction`, and the multiple of it that leads there.

    Near the minimum, changes in J drown in rounding long before its slope does, so the slope decides.
    """
    start_slope = dot(start.gradient, direction)
    if not start_slope < 0:
        return None
    # J cannot fall below 0, so a step that promises far more than that is cut at once.
    best, length, shortened = None, min(1.0, 10 * start.cost / -start_slope), False
    for _ in range(MAX_TRIALS):
        point = evaluate(start.theta + length * direction)
        slope, rise = dot(point.gradient, direction), point.cost - start.cost
        if rise <= 1e-4 * length * start_slope or (rise <= COST_NOISE * start.cost and slope <= -0.8 * start_slope):
            best = point, length
            if slope >= 0.9 * start_slope or shortened:
                break
            length *= 4
        elif best is not None:
            break
        else:
            flat_at = start_slope / (start_slope - slope) if slope > 0 else 0.0
            length, shortened = length * (min(0.5, max(0.1, flat_at)) if rise < start.cost else 0.1), True
    return best
