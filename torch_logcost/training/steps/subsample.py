"""A head start for very tall data: the fit of a sixteenth of the rows, which saves the first passes over all."""

import numpy as np
import torch

from ..curvature.sample import evenly_spread
from ..curvature.schedule import Curvature
from ..likelihood import bias_only
from ..objective import Objective, Point
from ..penalties import Penalty
from ..solver import Settings, Solver

SHARE = 1 / 16
LEAST_ENTRIES = 2**23  # with fewer, a pass costs less than the small fit's fixed millisecond
MOST_ENTRIES = 2**22  # that are copied
EVENTS_PER_COLUMN = 50  # in the rarer class; the small fit then ends within about 1/500 of the minimum
STEPS = 8


def suits(objective: Objective, settings: Settings) -> bool:
    (data, penalty), share = objective, objective.data.response.positive_share
    events = _share(objective) * data.rows * min(share, 1 - share)
    is_tall = data.entries >= LEAST_ENTRIES and events >= EVENTS_PER_COLUMN * data.layout.size
    is_tall = is_tall and data.X.device.type == "cpu"  # a card is bound by its waits, of which this adds ten
    return is_tall and penalty.is_smooth and settings.solver == "auto" and settings.max_iter > STEPS


def _share(objective: Objective) -> float:
    return min(SHARE, MOST_ENTRIES / max(objective.data.entries, 1))


def approach(objective: Objective, flat: np.ndarray) -> tuple[Point, list[float]] | None:
    """The point and the cost at `flat`, if the point is the lower."""
    data, penalty = objective
    rows = evenly_spread(data.X.rows, int(_share(objective) * data.X.rows) + 1) if data.X.rows else torch.arange(0)
    part = data.of_rows(rows)
    if part.response.has_one_class:
        return None
    # As much penalty as one row has weight keeps finite the columns that only the sample separates.
    scales = np.sqrt(data.layout.weights(part.mean_square) / part.rows + penalty.ridge)
    small = Objective(part, Penalty(1.0, scales=np.where(scales > 0, scales, 1)))
    sampling_error = data.layout.size / (2 * part.rows)
    solver = Solver(small, Curvature(part), Settings("auto", None, STEPS, 0.0), small.evaluate(flat), lambda cost: None)
    point, start = (
        objective.evaluate(solver.approach(sampling_error / 2).theta),
        bias_only(data, float(data.layout.bias(flat)))[0],
    )
    return (point, [start]) if point.cost < start else None
