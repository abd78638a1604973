"""The function to minimise: J plus the penalty, over all blocks and ranks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._sparse import map_entries
from .._transfers import Sums
from .data.blocks import VIEW_ROWS
from .data.dataset import Block, Dataset
from .data.design import column_sums
from .penalties import Penalty

# As shares of the cost. A smaller change may be rounding; and the height from which float32 can do no more.
COST_NOISE, FLOAT32_COST_NOISE = 1e-11, 1e-6
FLOAT32_GAP = 1e-12


class Point(NamedTuple):
    theta: np.ndarray
    cost: float
    gradient: np.ndarray  # of all but an L1 term
    noise: float = COST_NOISE


class Objective(NamedTuple):
    data: Dataset
    penalty: Penalty

    def evaluate(self, theta: np.ndarray, dtype: torch.dtype = torch.float64) -> Point:
        data, response = self.data, self.data.response
        sums = (data.design.loss_sums(X, response.of(rows), theta, dtype=dtype) for rows, X in data.blocks(VIEW_ROWS))
        means = data.add_up(sums, data.layout.size + 1)
        means /= response.weight_sum
        gradient, cost = means[:-1], float(means[-1])
        noise = COST_NOISE if dtype is torch.float64 else FLOAT32_COST_NOISE
        return Point(theta, cost + self.penalty.value(theta), self.penalty.add_gradient(theta, gradient), noise)

    def repriced(self, point: Point, before: Penalty) -> Point:
        """A point that was evaluated under another penalty. It takes no pass over the data."""
        if before is self.penalty:
            return point
        theta, gradient = point.theta, before.add_gradient(-point.theta, point.gradient.copy())
        cost = point.cost + (self.penalty.value(theta) - before.value(theta))
        return Point(theta, cost, self.penalty.add_gradient(theta, gradient))

    def residuals(self, block: Block, theta: np.ndarray) -> Tensor:
        """Each row's |ŷ − y|, times its share of the weight."""
        data, (rows, X) = self.data, block
        slopes = torch.empty(X.shape[0], dtype=torch.float64, device=X.device)
        data.design.loss_sums(X, data.response.of(rows), theta, slopes)
        return slopes.abs_().div_(data.response.weight_sum)

    def gradient_magnitudes(self, theta: np.ndarray) -> np.ndarray:
        """The gradient with each term taken as positive. Its rounding error is in proportion to this."""
        data = self.data

        def sums(block: Block) -> Sums:
            y = data.response.labels(block.rows).double()
            cancelled = y.minimum(1 - y).mul_(data.response.shares(block.rows))  # in ŷ − y, for a fraction
            sizes = map_entries(data.design.shifted(block.X), torch.abs)
            return column_sums(sizes, self.residuals(block, theta).add_(cancelled))

        return data.add_up(map(sums, data.small_blocks()))
