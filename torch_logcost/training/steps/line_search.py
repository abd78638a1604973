"""How far to go along a direction (Nocedal and Wright, Numerical Optimization, chapter 3)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..data.products import dot
from ..objective import Point

MAX_TRIALS = 40
ARMIJO = 1e-4
WOLFE = 0.9
NEWTON_WOLFE = 0.25  # a Newton step down an exponential tail leaves 1/e of the slope, so this lengthens it
GROWTH = 4
# As shares of the cost.
WORST_COST_NOISE = 1e-7
SLOPE_NOISE = 1e-27


def line_search(
    evaluate: Callable[[np.ndarray], Point], start: Point, direction: np.ndarray, wolfe: float = WOLFE
) -> Point | None:
    """A lower point along `direction`, with at most `wolfe` times the starting slope if a longer step gives that."""
    start_slope = dot(start.gradient, direction)
    if not start_slope < 0:
        return None
    # J cannot fall below 0, so a step that promises far more than that is cut at once.
    best, length, shortened = None, min(1.0, 10 * start.cost / -start_slope), False
    for _ in range(MAX_TRIALS):
        point = evaluate(start.theta + length * direction)
        slope, rise = dot(point.gradient, direction), point.cost - start.cost
        if best is not None and not (slope <= 0 or point.cost < best.cost):
            break
        if is_lower(rise / start.cost, slope / start.cost, start_slope / start.cost, length, point.noise):
            best = point
            if slope >= wolfe * start_slope or shortened:
                break
            length *= GROWTH
        elif best is not None:
            break
        else:
            flat_at = start_slope / (start_slope - slope) if slope > 0 else 0.0
            length, shortened = length * (min(0.5, max(0.1, flat_at)) if rise < start.cost else 0.1), True
    return None if best is None or np.array_equal(best.theta, start.theta) else best


def is_lower(rise: Any, slope: Any, start_slope: Any, length: float, noise: float) -> Any:
    """Near the minimum, changes in J drown in rounding long before its slope does, so there the slope decides.

    All are shares of the cost: numbers, or arrays with one for each label.
    """
    armijo = rise <= ARMIJO * length * start_slope
    still_falling = (slope <= 0) & (rise <= WORST_COST_NOISE)  # J is convex, so it fell all the way
    is_flat_enough = (slope <= -0.8 * start_slope) | (slope <= SLOPE_NOISE)
    return armijo | still_falling | ((rise <= noise) & is_flat_enough)  # approximate Wolfe (Hager and Zhang, 2005)
