"""Names the parameters that have no finite best value, because they separate the classes."""

import math

import numpy as np
import torch
from torch import Tensor

from .conditioner import Conditioner
from .flat import find_flat
from .hessian import Hessian
from .metrics import FullMetric
from .objective import SCRATCH_ROWS, Objective, curvature_at


def splits_all_rows(objective: Objective, theta: np.ndarray) -> bool:
    """Whether some threshold on these logits (0, without a bias) has the classes strictly on its two sides."""
    highest_negative, lowest_positive = -math.inf, math.inf
    for block in objective.examples.blocks(SCRATCH_ROWS):
        logits, counted = objective.logits(block.X, theta), objective.weights(block) > 0
        highest_negative = max(highest_negative, float(logits.where(counted & (block.y < 1), -math.inf).max()))
        lowest_positive = min(lowest_positive, float(logits.where(counted & (block.y > 0), math.inf).min()))
    highs, lows = zip(*objective.team.gather(lambda: (highest_negative, lowest_positive)), strict=True)
    return max(highs) < min(lows) if objective.bias else max(highs) < 0 < min(lows)


def enough_to_split(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """Under complete separation, a few leading columns that split the rows without the rest."""
    effects = np.abs(theta[:-1]) * np.sqrt(objective.mean_square)
    order, count = np.argsort(-effects, kind="stable")[: np.count_nonzero(effects)], 1
    while count < len(order):
        leading = np.zeros_like(theta)
        leading[order[:count]] = theta[order[:count]]
        if splits_all_rows(objective, leading):
            break
        count += 1 + count // 4
    return np.sort(order[:count])


def held_by_saturated_rows(conditioner: Conditioner, theta: np.ndarray, gap: float) -> np.ndarray:
    """Parameters that no row pins down, apart from rows whose loss is already as small as `gap`."""
    objective, metric = conditioner.objective, conditioner.metric
    if not isinstance(metric, FullMetric):
        return one_sided_columns(objective)
    level = min(1e-3, max(1e-30, 100 * gap * objective.census.mass / objective.census.lightest))

    def unsaturated(X: Tensor) -> Tensor:
        return (curvature_at(objective.logits(X, theta)) > level).double()

    hessian = Hessian(metric.hessian.sample, unsaturated, conditioner.free)
    flat = find_flat(hessian, hessian.factor(0.0))
    return np.empty(0, int) if flat is None else flat.involved


def one_sided_columns(objective: Objective) -> np.ndarray:
    """Columns that separate alone: raising the weight, or else lowering it, harms no row."""
    harmed = np.zeros((2, objective.columns))
    for block in objective.examples.blocks(max(1, 2**22 * objective.examples.rows // max(objective.examples.entries, 1))):
        entries = block.X.to_sparse_coo().coalesce()
        (rows, columns), signs = entries.indices(), entries.values().double().sign()
        counted = objective.weights(block)[rows] > 0
        for side, counts in zip((1, -1), harmed, strict=True):
            harms = counted & torch.where(signs == side, block.y[rows] < 1, (signs != 0) & (block.y[rows] > 0))
            counts += columns[harms].bincount(minlength=objective.columns).cpu().numpy()
    return np.flatnonzero((objective.team.add(harmed) == 0).any(0) & ~objective.constant)
