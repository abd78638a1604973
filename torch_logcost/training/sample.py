"""A weighted sample of rows that stands in for all of them in the Hessian."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..arrays import take_rows
from .objective import SCRATCH_ROWS, Objective, curvature_at

CHUNK_ENTRIES = 2**18
MIN_CHUNK_ROWS = 1024
GOLDEN = (5**0.5 - 1) / 2

# From a block of rows, the factor that each one carries in a sum.
RowFactors = Callable[[Tensor], Tensor]


class Sample:
    """About `size` rows, or all of them where that would be half or more.

    A row's chance is its curvature times its squared length in standard units. Its entry in a rare
    column is huge in those units, so no column is missed. The choice uses no random numbers.
    """

    def __init__(self, objective: Objective, theta: np.ndarray, size: float) -> None:
        self.objective = objective
        self.is_whole = 2 * size >= objective.census.rows
        self._chunk_rows = max(CHUNK_ENTRIES // (objective.columns + 1), MIN_CHUNK_ROWS)
        self._chosen: list[tuple[Tensor, Tensor]] = []
        if not self.is_whole:
            self._choose(theta, size / objective.census.rows)

    def _choose(self, theta: np.ndarray, share: float) -> None:
        objective, rows, weights = self.objective, [], []
        factors = objective.on_device(1 / np.where(objective.constant, 1, objective.mean_square))
        for block in objective.examples.blocks(SCRATCH_ROWS):
            logits, norms = objective.logits_and_norms(block.X, theta, factors)
            assert norms is not None
            # A share of the mean keeps rows in that are saturated but alone in their column.
            chances = curvature_at(logits) if theta[:-1].any() else logits.fill_(1)
            chances = chances.add_(chances.mean() / 16).mul_(norms.add_(1))
            cumulative = (chances if block.weight is None else chances * block.weight).cpu().cumsum(0)
            if cumulative[-1] > 0:
                draws = np.arange(int(share * len(chances)) + 1)
                spacing = float(cumulative[-1]) / len(draws)
                marks = torch.from_numpy((draws + (draws + 1) * GOLDEN % 1) * spacing)
                chosen, counts = torch.searchsorted(cumulative, marks).unique_consecutive(return_counts=True)
                rows.append(chosen + block.start)
                weights.append(counts.to(chances) * (spacing / objective.census.mass) / chances[chosen])
        if rows:
            self._chosen = list(zip(*(torch.cat(parts).split(self._chunk_rows) for parts in (rows, weights)), strict=True))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Small dense chunks of rows, with weights that add up to about 1 over all chunks and ranks."""
        examples = self.objective.examples
        for rows, weights in self._chosen:
            yield examples.take(rows), weights
        if self.is_whole:
            for block in examples.blocks(self._chunk_rows):
                X = take_rows(block.X, torch.arange(len(block.y), device=examples.device)) if examples.is_sparse else block.X
                yield X, self.objective.weights(block)
