"""Finds directions along which J falls forever. Whatever proposes one, only a check of every row accepts it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._sparse import map_entries, take_rows
from ..._transfers import Sums, stacked
from ..data.dataset import Block, Dataset
from ..data.design import column_sums
from .rank import CANCELS, null_projector, null_space, relative_moves, without_noise

CLEAR_MARGIN = 100 * CANCELS  # that some row must gain, relative to its terms
FINAL_MARGIN = 30.0  # of a separated row's logit in the result; its loss is then 1e-13
MAX_PROBES = 32  # of a null space that no matrix describes
MAX_PROGRAM_ENTRIES = 2**25


class Separation(NamedTuple):
    direction: np.ndarray  # lowers the margin of no row that has weight
    rows: Tensor  # whose margin it raises: a mask for this rank
    is_complete: bool  # whether those are all the rows

    def followed(self, data: Dataset, theta: np.ndarray) -> np.ndarray:
        """θ, moved along the direction until these rows' losses vanish."""

        def distances(block: Block) -> Tensor:
            sides = data.response.sides(block.rows)
            margins, gains = data.logits(block, theta) * sides, data.design.times(block.X, self.direction) * sides
            return ((FINAL_MARGIN - margins) / gains).where(self.rows[block.rows], 0)

        return theta + max(data.largest(distances), 0) * self.direction


def checked(data: Dataset, direction: np.ndarray) -> Separation | None:
    """The proof: no row loses by this direction, beyond rounding in its own terms, and some clearly gain."""
    if not (np.isfinite(direction).all() and direction.any()):
        return None
    rows, relative = torch.zeros(data.X.rows, dtype=torch.bool, device=data.X.device), relative_moves(data, direction)

    def counts(block: Block) -> Tensor:
        counted = data.response.shares(block.rows) > 0
        gains = data.response.gains(block.rows, relative(block).mul_(counted))
        rows[block.rows] = gains > CANCELS
        return torch.stack([gains < -CANCELS, gains > CLEAR_MARGIN, counted & (gains <= CANCELS)]).any(1).double()

    losing, gaining, tied = data.add_up(map(counts, data.blocks()), 3)
    return Separation(direction, rows, not tied) if gaining and not losing else None


def by_single_columns(data: Dataset) -> Separation | None:
    """From the columns whose entries all agree in sign with their rows' labels, or all disagree."""
    layout = data.layout

    def sign_sums(block: Block) -> Sums:
        signs = map_entries(block.X, lambda entries: entries.double().sign())
        counted = (data.response.shares(block.rows) > 0).double()
        sides = data.response.sides(block.rows) * counted
        return stacked([column_sums(signs, sides), column_sums(signs, counted, squared=True)])

    agreeing, entries = data.add_up(map(sign_sums, data.small_blocks()), (2, layout.size))
    direction = np.sign(agreeing) * (np.abs(agreeing) == entries)
    layout.bias(direction)[...] *= layout.has_bias
    sizes = layout.join(layout.weights(data.typical_size) + np.abs(data.design.shift), 1.0)
    return checked(data, data.design.from_user(direction / sizes))


def among_rows(data: Dataset, suspects: Tensor, hints: list[np.ndarray], use_matrix: bool) -> Separation | None:
    """From the directions that move only the `suspects`: first those nearest to the `hints`, then any."""
    rest, variable = data.without(suspects), np.flatnonzero(data.is_variable)
    if not rest.response.weight_sum:
        basis, candidates = (np.diag(1 / data.typical_size)[variable] if use_matrix else np.array(hints)), hints
    elif use_matrix:
        basis, pivots = null_space(rest, variable)
        shares = np.array(hints)[:, pivots] / basis[np.arange(len(pivots)), pivots]
        candidates = list(np.einsum("hk,kj->hj", shares, basis))
    else:
        project = null_projector(rest, variable)
        candidates = list(map(project, hints))
    for candidate in candidates:
        if found := checked(data, without_noise(candidate, data.typical_size)):
            return found
    if rest.response.weight_sum and not use_matrix:
        basis = np.array([*candidates, *_probed(data, suspects, project)])
    basis = basis[basis.any(1)]
    return checked(data, _by_linear_program(data, suspects, basis)) if len(basis) else None


def _probed(data: Dataset, suspects: Tensor, project: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
    """Null directions of the other rows, until a new one does nothing to the suspects that the earlier cannot."""
    random = np.random.default_rng(0)
    directions: list[np.ndarray] = []
    while len(directions) < MAX_PROBES:
        directions.append(project(random.standard_normal(data.layout.size) * data.is_variable / data.typical_size))
        gains = _gains(data, suspects, np.array(directions))
        rank = np.linalg.matrix_rank(gains, 1e-6) if gains.size else 0
        if data.ranks.broadcast(np.array([rank]))[0] < len(directions):
            return directions[:-1]
    return directions


def _gains(data: Dataset, suspects: Tensor, basis: np.ndarray) -> np.ndarray:
    """What each direction adds to the margins of all ranks' suspects. Rows are scaled to 1, and given once."""
    parts = [np.empty((0, len(basis)))]
    sizes = (np.abs(basis) * data.typical_size).max(1)
    for block in data.blocks(max(1, min(data.X.rows_holding(2**20), 2**20 // len(basis)))):
        if len(rows := suspects[block.rows].nonzero()[:, 0]) and sum(part.size for part in parts) < MAX_PROGRAM_ENTRIES:
            moves = data.design.times_matrix(take_rows(block.X, rows), basis)
            gains = moves.mul_(data.response.sides(block.rows)[rows, None]).cpu().numpy()
            gains[np.abs(gains) <= CANCELS * sizes] = 0
            gains = gains[gains.any(1)]
            parts.append(np.unique(gains / np.abs(gains).max(1, keepdims=True), axis=0))
    return np.concatenate([part for shard in data.ranks.all_gather(lambda: parts) for part in shard])


def _by_linear_program(data: Dataset, suspects: Tensor, basis: np.ndarray) -> np.ndarray:
    """The mix of these directions that helps the suspects most and harms none (Konis, 2007); 0 if none is found."""
    basis = basis / (np.abs(basis) * data.typical_size).max(1, keepdims=True)
    gains = _gains(data, suspects, basis)

    def solve() -> np.ndarray:
        from scipy.optimize import linprog

        best = linprog(-gains.sum(0), -gains, np.zeros(len(gains)), bounds=(-1, 1)) if len(gains) else None
        return best.x if best is not None and best.success else np.zeros(len(basis))

    return without_noise(np.einsum("k,kj", data.ranks.from_first(solve), basis), data.typical_size)


def enough_to_split(data: Dataset, theta: np.ndarray) -> np.ndarray:
    """Under complete separation, a few leading columns that split the rows without the rest."""
    effects = data.layout.weights(np.abs(theta) * np.sqrt(data.mean_square))
    order, count = np.argsort(-effects, kind="stable")[: np.count_nonzero(effects)], 1
    while count < len(order):
        leading = np.zeros_like(theta)
        leading[order[:count]] = theta[order[:count]]
        if _splits(data, leading):
            break
        count += 1 + count // 4
    return np.sort(order[:count])


def _splits(data: Dataset, theta: np.ndarray) -> bool:
    """Whether some threshold on these logits (0, without a bias) has the classes strictly on its two sides."""

    def farthest_across(side: int) -> float:
        def values(block: Block) -> Tensor:
            return data.design.times(block.X, -side * theta).where(data.response.sides(block.rows) == side, -math.inf)

        return data.largest(values)

    highest_negative, lowest_positive = farthest_across(-1), -farthest_across(1)
    return highest_negative < lowest_positive if data.layout.has_bias else highest_negative < 0 < lowest_positive
