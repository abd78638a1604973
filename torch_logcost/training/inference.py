"""Standard errors and what follows from them, from the exact Hessian at the optimum."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .conditioner import MAX_MATRIX_COLUMNS
from .hessian import Hessian
from .objective import Objective, Point
from .sample import Sample


class Inference(NamedTuple):
    """Wald statistics in float64, the bias first where there is one. NaN marks a value that is not valid."""

    estimates: Tensor
    std_errors: Tensor
    z_values: Tensor
    p_values: Tensor
    lower: Tensor
    upper: Tensor


class Optimum(NamedTuple):
    objective: Objective
    point: Point
    free: np.ndarray
    undetermined: np.ndarray  # indices in (w, b)


@torch.no_grad()
def infer(optimum: Optimum, estimates: np.ndarray, level: float) -> Inference:
    objective, point, free, undetermined = optimum
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, but is {level!r}")
    if len(free) > min(MAX_MATRIX_COLUMNS, objective.census.rows):
        raise ValueError(f"standard errors need no more columns than rows, and at most {MAX_MATRIX_COLUMNS}")
    if not math.isclose(objective.evaluate(point.theta, 0.0).cost, point.cost, rel_tol=1e-12):
        raise ValueError("X, y or sample_weight was changed after the fit; standard errors need them as they were")
    sample = Sample(objective, point.theta, math.inf)
    R, scale, _ = Hessian(sample, lambda X: objective.curvatures(X, point.theta), free).factor(0.0)
    # The covariance is root · rootᵀ / (the sum of the weights), once the last row is turned from c into b.
    root = np.zeros((objective.columns + 1, len(free)))
    root[free] = (
        torch.linalg.solve_triangular(R, torch.from_numpy(np.eye(len(free))), upper=True).numpy() / scale[:, None]
    )
    root[-1] -= (root[:-1] * objective.shift[:, None]).sum(0)
    errors = np.linalg.norm(root, axis=1) / math.sqrt(objective.census.mass)
    errors[undetermined] = np.nan
    values, std_errors = (torch.from_numpy(np.roll(x, 1)[int(not objective.bias) :]) for x in (estimates, errors))
    z_values, margin = values / std_errors, NormalDist().inv_cdf((1 + level) / 2) * std_errors
    return Inference(
        values, std_errors, z_values, torch.erfc(z_values.abs() / math.sqrt(2)), values - margin, values + margin
    )
