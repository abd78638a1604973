"""Standard errors, from the exact Hessian at the optimum."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ..curvature.gram import Gram
from ..curvature.hessian import Hessian
from ..curvature.sample import Sample
from ..curvature.schedule import MAX_MATRIX_COLUMNS
from ..objective import Objective, Point
from .rank import support


class Optimum(NamedTuple):
    """Of the rows that are not separated."""

    objective: Objective
    point: Point
    free: np.ndarray
    undetermined: np.ndarray  # indices in (w, b)


@torch.no_grad()
@np.errstate(all="ignore")
def standard_errors(optimum: Optimum) -> np.ndarray:
    """For (w, b)."""
    objective, point, free, undetermined = optimum
    data = objective.data
    if len(free) > min(MAX_MATRIX_COLUMNS, data.rows):
        raise ValueError(f"standard errors need no more columns than rows, and at most {MAX_MATRIX_COLUMNS}")
    if not math.isclose(objective.evaluate(point.theta).cost, point.cost, rel_tol=1e-12):
        raise ValueError("X, y or sample_weight was changed after the fit; standard errors need them as they were")
    factor = Gram(Hessian.at(Sample(data), point.theta), free).factor(objective.penalty)
    root = data.design.to_user(factor.unwhiten(torch.from_numpy(np.eye(factor.rank))))  # the covariance is rootᵀ·root
    errors = np.linalg.norm(root, axis=0) / math.sqrt(data.response.weight_sum)
    errors[undetermined] = np.nan
    if not factor.is_full_rank:  # only rows whose curvature has underflowed hold some direction
        errors[support(data, factor.null_basis(factor.rank))] = np.nan
    return errors
