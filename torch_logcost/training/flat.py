"""Directions in θ that change no logit: dependent columns, and what only saturated rows pin down."""

import math
from typing import NamedTuple

import numpy as np
import torch

from .examples import Block
from .hessian import Factor, Hessian
from .objective import Objective
from .sample import Sample

SINGULAR = 1e-10
NEGLIGIBLE = 1e-5


class Flat(NamedTuple):
    basis: np.ndarray  # a column for each direction, in θ's units
    involved: np.ndarray  # the indices in the user's (w, b) that they change
    pivots: np.ndarray  # indices in θ which, held fixed, leave no flat direction


def find_flat(hessian: Hessian, factor: Factor, threshold: float = SINGULAR) -> Flat | None:
    """The null space of the Hessian over all rows, found from its sample where that suffices."""
    objective, free = hessian.sample.objective, hessian.free
    if factor.thinnest > 30 * threshold:
        return None
    _, values, vectors = torch.linalg.svd(factor.R)
    values, vectors = (objective.team.agree(part.numpy()) for part in (values, vectors))
    null = vectors[values < threshold].T
    if null.size == 0:
        return None
    basis = np.zeros((objective.columns + 1, null.shape[1]))
    basis[free] = null / factor.scale[:, None]
    if not hessian.sample.is_whole and _largest_effect(hessian, basis) > 4 * threshold:
        whole = Hessian(Sample(objective, basis[:, 0], math.inf), hessian.factors, free)
        return find_flat(whole, whole.factor(0.0), threshold)
    # The bias is never held fixed: a flat direction always moves a weight too.
    permutation = torch.linalg.lu(torch.from_numpy(null[free < objective.columns]))[0].numpy()
    involved = free[(np.linalg.norm(null, axis=1) > NEGLIGIBLE) & (free < objective.columns)]
    in_bias = basis[-1] - (basis[involved] * objective.shift[involved, None]).sum(0)
    if objective.bias and np.linalg.norm(in_bias) * factor.scale[-1] > NEGLIGIBLE:
        involved = np.append(involved, objective.columns)
    return Flat(basis, involved, free[permutation.argmax(0)[: null.shape[1]]])


def _largest_effect(hessian: Hessian, basis: np.ndarray) -> float:
    """How much a generic unit mix of the directions moves the logits of all rows, as a root mean square."""
    objective, mix = hessian.sample.objective, np.random.default_rng(0).standard_normal(basis.shape[1])
    direction = (basis * mix).sum(1) / np.linalg.norm(mix)

    def squared_effects(block: Block) -> torch.Tensor:
        return objective.logits(block.X, direction).square_() * objective.weights(block) * hessian.factors(block.X)

    return math.sqrt(objective.add_up(squared_effects))


def shortest_equivalent(objective: Objective, theta: np.ndarray, flat: Flat) -> np.ndarray:
    """Of all θ with the same logits, the one whose weights are smallest in standard units."""
    spread = np.sqrt(np.maximum(objective.mean_square - objective.bias * objective.mean**2, 0))
    matrix, wanted = (torch.from_numpy(x) for x in (flat.basis[:-1] * spread[:, None], theta[:-1] * spread))
    excess = torch.linalg.lstsq(matrix, wanted[:, None], driver="gelsd").solution
    return objective.team.agree(theta - (torch.from_numpy(flat.basis) @ excess)[:, 0].numpy())
