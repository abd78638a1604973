"""Names the parameters that have no finite best value, because they separate the classes."""

import math

import numpy as np
import torch
from torch import Tensor

from .flat import Flat, find_flat
from .hessian import Hessian
from .objective import SCRATCH_ROWS, Objective
from .sample import Sample

LEAST_EFFECT = 1e-7  # on a logit, of a direction of unit length; less is rounding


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


def held_by_saturated_rows(counted: Hessian, theta: np.ndarray, gap: float) -> Flat | None:
    """Directions that no row pins down, apart from rows whose loss is already as small as `gap`."""
    objective = counted.sample.objective
    level = min(1e-3, max(1e-30, 100 * gap * objective.census.mass / objective.census.lightest))

    def unsaturated(X: Tensor) -> Tensor:
        return (objective.curvatures(X, theta) > level).double()

    hessian = Hessian(counted.sample, unsaturated, counted.free)
    return find_flat(hessian, hessian.factor(0.0))


def can_run_away(sample: Sample, theta: np.ndarray, flat: Flat) -> bool:
    """Whether some mix of the flat directions helps some of the saturated rows and harms none: a linear program."""
    from scipy.optimize import linprog

    objective, parts = sample.objective, [np.empty((0, flat.basis.shape[1]))]
    basis = objective.on_device(flat.basis)
    for X, weights in sample:
        moves = objective.shifted(X) @ basis[:-1] + basis[-1]
        effects = (moves * (objective.logits(X, theta).sign() * (weights > 0))[:, None]).cpu().numpy()
        effects[np.abs(effects) < LEAST_EFFECT] = 0
        effects = effects[effects.any(1)]
        parts.append(np.unique(effects / np.abs(effects).max(1, keepdims=True), axis=0))
    gains = np.concatenate([part for shard in objective.team.gather(lambda: parts) for part in shard])
    best = linprog(-gains.sum(0), -gains, np.zeros(len(gains)), bounds=(-1, 1)) if len(gains) else None
    return bool(objective.team.agree_on(best is None or not best.success or best.fun < -1e-5))


def drifting_columns(objective: Objective, drift: np.ndarray) -> np.ndarray:
    """The columns behind a move that changed logits but not J. It is the sign of separation where no Hessian fits."""
    if not objective.add_up(lambda block: objective.weights(block) * (objective.logits(block.X, drift).abs() > 0.5)):
        return np.empty(0, int)
    effects = np.abs(drift[:-1]) * np.sqrt(objective.mean_square)
    return np.flatnonzero(effects > 1e-3 * effects.max())


def one_sided_columns(objective: Objective) -> np.ndarray:
    """Columns that separate alone: raising the weight, or else lowering it, harms no row."""
    harmed = np.zeros((2, objective.columns))
    block_rows = min(SCRATCH_ROWS, 1 + 2**22 * objective.examples.rows // max(objective.examples.entries, 1))
    for block in objective.examples.blocks(block_rows):
        entries = block.X.to_sparse_coo().coalesce()
        (rows, columns), signs = entries.indices(), entries.values().double().sign()
        counted = objective.weights(block)[rows] > 0
        for side, counts in zip((1, -1), harmed, strict=True):
            harms = counted & torch.where(signs == side, block.y[rows] < 1, (signs != 0) & (block.y[rows] > 0))
            counts += columns[harms].bincount(minlength=objective.columns).cpu().numpy()
    return np.flatnonzero((objective.team.add(harmed) == 0).any(0) & ~objective.constant)
