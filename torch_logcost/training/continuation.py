"""Good starts for the lasso, from the path of its minima as l1 falls."""

import math

import numpy as np

from .data.dataset import Dataset
from .objective import Objective, Point
from .penalties import Penalty

FURTHEST = 2  # that the path is extrapolated, in lengths of its last piece
STAGE, MOST_STAGES = 2.5, 12  # the factor from one penalty to the next; 2 to 3.5 tied


class Predictor:
    """Extends the line through the last two minima, in log l1."""

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._minima: list[tuple[float, Point]] = []

    def add(self, l1: float, minimum: Point) -> None:
        self._minima = [*self._minima[-1:], (l1, minimum)]

    def guess(self, l1: float) -> Point | None:
        """It reads no data, so its gradient is a guess too, and it has no cost."""
        if len(self._minima) < 2:
            return None
        (older, before), (newer, last) = self._minima
        pieces = np.diff(self._data.ranks.broadcast(np.log([older, newer, l1])))
        if not (pieces[0] and 0 < (reach := pieces[1] / pieces[0]) <= FURTHEST):
            return None
        theta, weights = last.theta + reach * (last.theta - before.theta), self._data.layout.weights
        weights(theta)[weights(theta * last.theta <= 0)] = 0
        # In units of l1, a gradient on the support is constant.
        gradient = last.gradient * (l1 / newer * (1 + reach)) - before.gradient * (l1 / older * reach)
        return Point(theta, math.nan, gradient)


def stronger_penalties(objective: Objective, point: Point) -> list[Penalty]:
    """Those to pass through on the way from this point (Friedman et al., 2010).

    On wide data, a weak penalty at once would separate the rows with the first columns at hand, and leave too few
    rows that curve to choose better ones. Tall or sparse data took up to twice as long by this road.
    """
    data, penalty = objective
    if data.X.is_sparse or 2 * data.layout.columns <= data.rows:
        return []
    excess = min((np.abs(data.layout.weights(point.gradient)) / penalty.lasso).max(initial=1), STAGE**MOST_STAGES)
    factors = data.ranks.from_first(lambda: np.geomspace(excess, 1, round(math.log(excess, STAGE)) + 1)[1:-1].tolist())
    return [Penalty(penalty.l2, penalty.l1 * factor, penalty.scales) for factor in factors]
