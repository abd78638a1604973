"""The null space of the design: directions in θ that change no row's logit."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..curvature.conjugate_gradient import conjugate_gradient
from ..curvature.gram import Gram
from ..curvature.hessian import Hessian
from ..curvature.preconditioners import Diagonal
from ..curvature.sample import Chunk, Sample, usual_size
from ..data.dataset import Block, Dataset
from ..penalties import Penalty

# A row's terms cancel if their sum is this small beside them. The second is for sums that were rounded to float32.
CANCELS, CANCELS_IN_FLOAT32 = 1e-10, 3e-7
OFFSET_SHARE = 2e-5  # of a column's offset that counts among a row's terms: CANCELS of it is float64's rounding
INVOLVED = 1e-5  # of a direction's largest entry, in standard units
MAX_ITERATIONS = 3000


class NullSpace(NamedTuple):
    basis: np.ndarray  # a row for each direction; each has been checked against every row of the data
    pivots: np.ndarray  # one parameter for each which, held fixed, leaves no null direction

    def involved(self, data: Dataset) -> np.ndarray:
        """The indices in the user's (w, b) that these directions change."""
        return support(data, self.basis)


def support(data: Dataset, directions: np.ndarray) -> np.ndarray:
    layout, effects = data.layout, np.abs(directions) * data.typical_size
    least = INVOLVED * effects.max(1, keepdims=True, initial=0)
    named = np.where(effects > least, directions, 0)
    layout.bias(named)[...] = layout.bias(directions)
    layout.bias(effects)[...] = np.abs(layout.bias(data.design.to_user(named)))
    return np.flatnonzero((effects > least).any(0))


def relative_moves(data: Dataset, direction: np.ndarray) -> Callable[[Block], Tensor]:
    """Each row's a·direction over the size of its own terms, so that no other row's size can hide it."""
    typical = float(np.square(direction * (data.typical_size + _offsets(data))).sum())

    def moves(block: Block) -> Tensor:
        sizes = data.design.times(block.X, direction**2, squared=True).add_(typical).sqrt_()
        return data.design.times(block.X, direction).div_(sizes).nan_to_num_(0)

    return moves


def _offsets(data: Dataset) -> np.ndarray:
    return data.layout.join(OFFSET_SHARE * np.abs(data.design.shift), 0.0)


def moves_no_row(data: Dataset, direction: np.ndarray, tolerance: float = CANCELS) -> bool:
    moves = relative_moves(data, direction)
    return data.largest(lambda block: moves(block).abs_()) <= tolerance


def null_space(data: Dataset, among: np.ndarray, tolerance: float = CANCELS) -> NullSpace:
    """For these parameters. A factor proposes the directions, from more rows each time that one fails the check."""
    data, flat = data.without_offset(), np.zeros(data.layout.size)

    def hessians() -> Iterator[Hessian]:
        if not (sample := Sample(data, usual_size(data), flat)).is_whole:
            yield Hessian.at(sample, flat)
        yield Hessian.at(Sample(data), flat)
        yield _equilibrated(data)

    coarseness = np.max(_offsets(data)[data.is_variable] / np.sqrt(data.mean_square[data.is_variable]), initial=1)
    for hessian in hessians():
        factor = Gram(hessian, among).rank_revealing(Penalty())
        rank = factor.rank_above(max(tolerance, min(CANCELS * coarseness, INVOLVED)))
        basis = factor.null_basis(rank)
        scale = np.zeros(data.layout.size)
        scale[factor.order] = factor.scale
        basis = without_noise(basis, scale, tolerance)
        if not len(basis) or moves_no_row(data, _generic_mix(data, basis), tolerance):
            return NullSpace(basis, factor.order[rank:])
    passed = np.array([moves_no_row(data, direction, tolerance) for direction in basis])
    return NullSpace(basis[passed], factor.order[rank:][passed])


def without_noise(directions: np.ndarray, scale: np.ndarray, tolerance: float = CANCELS) -> np.ndarray:
    """Entries that should be 0 must be, or a huge cell in their column would blow them up."""
    effects = np.abs(directions) * scale
    return np.where(effects > tolerance / 16 * effects.max(-1, keepdims=True, initial=0), directions, 0)


def _generic_mix(data: Dataset, basis: np.ndarray) -> np.ndarray:
    """If it moves no row, nor does any of the directions."""
    shares = np.random.default_rng(0).uniform(1, 2, len(basis)) / (np.abs(basis) * data.typical_size).max(1)
    return np.einsum("k,kj", shares, basis)


def _equilibrated(data: Dataset) -> Hessian:
    """A Hessian in which every row that has weight counts the same, however large its entries are."""
    inverse_squares = np.maximum(data.typical_size, 1e-150) ** -2.0

    def factors(chunk: Chunk) -> Tensor:
        squared_lengths = data.design.times(chunk.X, inverse_squares, squared=True)
        return squared_lengths.mul_(chunk.shares).reciprocal_().nan_to_num_(posinf=0)

    return Hessian(Sample(data), factors)


def null_projector(data: Dataset, among: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Without a matrix: a function from a direction to its part that moves no row, which is 0 if there is none."""
    hessian = _equilibrated(data)
    second = hessian.moment(squared=True)
    solve = Diagonal(data, hessian.moment(squared=False), second, Penalty(), among).solve
    scale = data.typical_size

    def project(direction: np.ndarray) -> np.ndarray:
        size = (np.abs(direction) * scale).max()
        for _ in range(3):  # each round removes the rounding error of the one before
            iterates = conjugate_gradient(hessian, Penalty(), solve, hessian.times(direction))
            iterate = first = next(iterates)
            for iterate in islice(iterates, MAX_ITERATIONS):
                if (
                    iterate.remaining <= 1e-20 * first.remaining
                    or iterate.remaining <= (1e-16 * size) ** 2 * second[-1]
                ):
                    break
            direction = without_noise(direction + iterate.step, scale)
            if not (np.abs(direction) * scale).max() > math.sqrt(CANCELS) * size:
                break
            if moves_no_row(data, direction, CANCELS / 8):
                return direction
        return np.zeros_like(direction)

    return project


def shortest_equivalent(data: Dataset, theta: np.ndarray, null: NullSpace) -> np.ndarray:
    """Of all θ with the same logits, the one whose weights are smallest in standard units."""
    layout = data.layout
    spread = np.sqrt(np.maximum(layout.weights(data.mean_square - layout.has_bias * data.mean**2), 0))
    matrix, wanted = (torch.from_numpy(layout.weights(part) * spread) for part in (null.basis, theta[None]))
    excess = torch.linalg.lstsq(matrix.T, wanted.T, driver="gelsd").solution
    return data.ranks.broadcast(theta - (excess.T @ torch.from_numpy(null.basis))[0].numpy())
