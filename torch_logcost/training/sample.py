"""A weighted sample of rows that stands in for all of them in the Hessian."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from .examples import Block
from .objective import SCRATCH_ROWS, Objective

CHUNK_ENTRIES = 2**18
GOLDEN = (5**0.5 - 1) / 2

# From a block of rows, the factor that each one carries in a sum.
RowFactors = Callable[[Tensor], Tensor]


def _marks(count: int) -> Tensor:
    """One point in each of the intervals (i, i + 1), placed so that no period in the rows can hide from them."""
    draws = np.arange(count)
    return torch.from_numpy(draws + np.modf((draws + 1) * GOLDEN)[0])


class Sample:
    """About `size` rows, or all of them where that would be half or more.

    A row's chance is its curvature times its squared length in standard units. Its entry in a rare
    column is huge in those units, so no column is missed. Choosing `evenly` instead saves reading
    X, but can miss one. Neither way uses random numbers.
    """

    def __init__(self, objective: Objective, theta: np.ndarray, size: float, evenly: bool = False) -> None:
        self.objective = objective
        self.is_whole = 2 * size >= objective.census.rows
        examples = objective.examples
        entries = CHUNK_ENTRIES * (2 if self.is_whole else 1)  # chosen rows are copied once more
        self._chunk_rows = min(max(entries * examples.rows // (examples.entries + 1), 384), 8192)
        self._chosen: list[tuple[Tensor, Tensor]] = []
        if not self.is_whole:
            share, choose = size / objective.census.rows, self._choose_evenly if evenly else self._choose
            parts = [choose(block, theta, int(share * len(block.y)) + 1) for block in examples.blocks(SCRATCH_ROWS)]
            if parts:
                rows, weights = (torch.cat(pieces).split(self._chunk_rows) for pieces in zip(*parts, strict=True))
                self._chosen = [pair for pair in zip(rows, weights, strict=True) if len(pair[0])]

    def _choose_evenly(self, block: Block, theta: np.ndarray, count: int) -> tuple[Tensor, Tensor]:
        spacing = len(block.y) / count
        chosen = (_marks(count) * spacing).long()
        return chosen + block.start, self.objective.weights(block)[chosen] * spacing

    def _choose(self, block: Block, theta: np.ndarray, count: int) -> tuple[Tensor, Tensor]:
        objective = self.objective
        norms = objective.row_products(
            block.X, 1 / np.where(objective.constant, 1, objective.mean_square), squared=True
        )
        chances = objective.curvatures(block.X, theta)
        # A share of the mean keeps rows in that are saturated but alone in their column.
        chances = chances.add_(chances.mean() / 16).mul_(norms.add_(1))
        cumulative = (chances if block.weight is None else chances * block.weight).cpu().cumsum(0)
        spacing = float(cumulative[-1]) / count
        marks = _marks(count if spacing > 0 else 0) * spacing
        chosen, repeats = torch.searchsorted(cumulative, marks).unique_consecutive(return_counts=True)
        return chosen + block.start, repeats.to(chances) * (spacing / objective.census.mass) / chances[chosen]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Small chunks of rows, with weights that add up to about 1 over all chunks and ranks."""
        examples = self.objective.examples
        for rows, weights in self._chosen:
            yield examples.take(rows), weights
        if self.is_whole:
            for block in examples.blocks(self._chunk_rows):
                yield block.X, self.objective.weights(block)
