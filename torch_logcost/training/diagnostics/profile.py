"""Intervals and p values from the profile of Firth's penalised likelihood (Heinze and Schemper, 2002).

The penalty stays that of the whole model while one coefficient is held.
"""

import math
from statistics import NormalDist

import numpy as np

from ..data.products import dot
from ..firth import FirthCost
from ..objective import Point
from .covariance import Optimum

MAX_WORK = 1e12  # rows × parameters³, at which the profile takes minutes
HEIGHT = 1e-8  # of the log-likelihood, that a held fit may stay above its best
SETTLED_SHARE = 1e-5  # of a bound's distance from the estimate; Newton's next error is about its square
# With a smaller loss than this for each parameter, as near separation, the profile may have several valleys.
LITTLE_INFORMATION = 5.0
RESTART_SCALES = (0.5, 2.0, 4.0)  # of the estimate
MAX_STEPS, MAX_TRIALS = 200, 60


class _Profile:
    """For one of the user's coefficients, by its distance from the estimate."""

    def __init__(self, cost: FirthCost, best: Point, held: np.ndarray, along: np.ndarray) -> None:
        """`along` is the change in θ that adds 1 to the coefficient at the least cost, to second order."""
        self._cost, self._best, self._held, self._along = cost, best, held, along
        self._found = {0.0: best.theta}
        self._may_have_valleys = cost.rows * best.cost < LITTLE_INFORMATION * len(cost.free)

    def deviance(self, distance: float, restarts: bool = False) -> tuple[float, float]:
        """Twice the fall in the log-likelihood, and its slope. Both are NaN if the held fit fails."""
        best, nearest = self._best.theta, min(self._found, key=lambda known: abs(known - distance))
        # Past the known points, their own line follows a bent valley better than the tangent does.
        along = (self._found[nearest] - best) / nearest if nearest * distance > 0 else self._along
        starts = [self._found[nearest] + (distance - nearest) * along]
        if restarts and self._may_have_valleys:
            value, own = dot(self._held, best), self._held / dot(self._held, self._held)
            scales = [*RESTART_SCALES, 1 + distance / value] if value * (value + distance) > 0 else RESTART_SCALES
            starts += [scale * best + (distance + (1 - scale) * value) * own for scale in scales]
        found = [each for start in starts if (each := self._held_fit(start))]
        if not found:
            return math.nan, math.nan
        deviance, slope, theta = min(found, key=lambda each: each[0])
        if deviance < found[0][0] - math.sqrt(HEIGHT):  # the known points lie in a higher valley
            self._found = {0.0: best}
        self._found[distance] = theta
        return deviance, slope

    def _held_fit(self, start: np.ndarray) -> tuple[float, float, np.ndarray] | None:
        cost = self._cost
        if not math.isfinite((point := cost.evaluate(start)).cost):
            return None
        point, height = cost.descend(point, HEIGHT / cost.rows, MAX_STEPS, lambda _: None, self._held)
        if not height * cost.rows <= math.sqrt(HEIGHT):
            return None
        solved = cost.factor(point.theta).solve(self._held)
        slope = dot(solved, point.gradient) / dot(solved, self._held)
        return max(2 * cost.rows * (point.cost - height - self._best.cost), 0.0), 2 * cost.rows * slope, point.theta

    def bound(self, guess: float, quantile: float) -> float:
        """By Newton's method on the deviance's root, which is nearly straight, inside a bracket."""
        inside, outside, distance = 0.0, math.copysign(math.inf, guess), guess
        for _ in range(MAX_TRIALS):
            deviance, slope = self.deviance(distance)
            root = math.sqrt(deviance)
            inside, outside = (distance, outside) if root < quantile else (inside, distance)
            after = distance + (quantile - root) * 2 * root / slope if slope * guess > 0 else math.nan
            if abs(after - distance) <= SETTLED_SHARE * abs(distance):
                if not (self._may_have_valleys and self.deviance(distance, True)[0] < deviance - math.sqrt(HEIGHT)):
                    return after
                inside, outside = distance, math.copysign(math.inf, guess)
                continue
            limit = min(abs(outside), 4 * abs(distance))
            is_safe = abs(inside) < after * math.copysign(1, guess) < limit
            distance = after if is_safe else math.copysign((abs(inside) + limit) / 2, guess)
        return math.nan


def profile(optimum: Optimum, errors: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The p values and the intervals' ends, for each of (w, b) that has a standard error."""
    data, theta = optimum.objective.data, optimum.point.theta
    if data.rows * len(optimum.free) ** 3 > MAX_WORK:
        raise ValueError(f"Firth's intervals need rows × parameters³ of at most {MAX_WORK:g}, or would take hours")
    cost, quantile = FirthCost(data, optimum.free), NormalDist().inv_cdf((1 + level) / 2)
    best, factor, estimates = cost.evaluate(theta), cost.factor(theta), data.design.to_user(theta)
    p_values, lower, upper = np.full((3, len(theta)), np.nan)
    for j, held in enumerate(data.design.to_user(np.eye(len(theta))).T):
        if errors[j] > 0:
            along = factor.solve(held)
            curve = _Profile(cost, best, held, along / dot(along, held))
            lower[j], upper[j] = (estimates[j] + curve.bound(side * quantile * errors[j], quantile) for side in (-1, 1))
            p_values[j] = math.erfc(math.sqrt(curve.deviance(-estimates[j], True)[0] / 2))
    return p_values, lower, upper
