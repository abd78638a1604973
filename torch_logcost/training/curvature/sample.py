"""A weighted sample of rows that stands in for all of them in the Hessian."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._transfers import to_device
from ..data.dataset import Block, Dataset

GOLDEN = (5**0.5 - 1) / 2
# The sample's error then lets each step cut the gap about twentyfold. More rows save steps and cost a dearer matrix:
# from 4 to 180 were timed at 200 and 640 columns, and none was a tenth quicker.
ROWS_PER_COLUMN = 20
LEAST_CHUNK_ROWS = 384
GATHERED_BYTES = 3 * 2**20  # a copy that stays in the last cache, and outweighs the calls made on it


class Chunk(NamedTuple):
    rows: slice | Tensor
    X: Tensor
    shares: Tensor  # of the weight sum, that these rows hold themselves
    weights: Tensor  # that they stand for; about 1 in all, over all chunks and ranks


def usual_size(data: Dataset, parameters: int | None = None) -> float:
    """Narrow data affords more rows a column, up to where the Hessian would cost about a pass."""
    return max(ROWS_PER_COLUMN * (parameters or int(data.is_variable.sum())), 2048, min(data.rows / 18, 2**14))


class Sample:
    """About `size` rows, or all of them where that would be half or more. No random numbers are used.

    Given θ, a row's chance is its curvature times its squared length in standard units. Its entry in a
    rare column is huge in those units, so no column is missed. Without θ the rows are evenly spread,
    which saves reading X, but can miss a column.
    """

    def __init__(self, data: Dataset, size: float = math.inf, theta: np.ndarray | None = None) -> None:
        self.data = data
        self.is_whole = 2 * size >= data.rows
        self.share = 1.0 if self.is_whole else size / data.rows
        self._chosen: list[tuple[Tensor, ...]] = []
        if not self.is_whole and data.X.rows:
            if theta is None:
                parts = list(map(self._spread, data.response.runs()))
            else:
                parts = [self._choose(block, theta) for block in data.blocks()]
            chunk_rows = max(data.X.chunk_rows(GATHERED_BYTES // max(4, data.X.dtype.itemsize)), LEAST_CHUNK_ROWS)
            split = (torch.cat(pieces).split(chunk_rows) for pieces in zip(*parts, strict=True))
            self._chosen = [chunk for chunk in zip(*split, strict=True) if len(chunk[0])]

    def _spread(self, run: slice) -> tuple[Tensor, Tensor, Tensor]:
        """The chosen rows, their shares and their weights."""
        rows = run.stop - run.start
        count = int(self.share * rows) + 1
        chosen = to_device(evenly_spread(rows, count).add_(run.start), self.data.X.device)
        shares = self.data.response.shares(chosen)
        return chosen, shares, shares * (rows / count)

    def _choose(self, block: Block, theta: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        data, count = self.data, int(self.share * block.X.shape[0]) + 1
        shares = data.response.shares(block.rows)
        squared_lengths = data.design.times(block.X, 1 / np.where(data.is_variable, data.mean_square, 1), squared=True)
        chances = data.curvatures(block, theta)
        # A share of the mean keeps rows in that are saturated but alone in their column.
        chances = chances.add_(chances.mean() / 16).mul_(squared_lengths)
        cumulative = (chances * shares).cumsum(0)
        spacing = cumulative[-1] / count
        marks = to_device(_marks(count), data.X.device) * spacing
        chosen, repeats = torch.searchsorted(cumulative[:-1], marks).unique_consecutive(return_counts=True)
        return chosen + block.rows.start, shares[chosen], (repeats * spacing / chances[chosen]).nan_to_num_(0)

    def __iter__(self) -> Iterator[Chunk]:
        for rows, shares, weights in self._chosen:
            yield Chunk(rows, self.data.X.take(rows), shares, weights)
        if self.is_whole:
            for block in self.data.blocks():
                shares = self.data.response.shares(block.rows)
                yield Chunk(block.rows, block.X, shares, shares)


def evenly_spread(rows: int, count: int) -> Tensor:
    return (_marks(count) * (rows / count)).long()


def _marks(count: int) -> Tensor:
    """One point in each of the intervals (i, i + 1), placed so that no period in the rows can hide from them."""
    draws = np.arange(count)
    return torch.from_numpy(draws + np.modf((draws + 1) * GOLDEN)[0])
