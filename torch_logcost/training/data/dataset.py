"""The design and the response together, over all blocks and ranks."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ... import formula
from ..._transfers import Sums, fetched, stacked, to_host
from .blocks import RowBlocks
from .collectives import Collectives
from .design import Design
from .response import Response

CHUNK_ENTRIES = 2**18  # in a block that is copied to be worked on, so that the copy stays in cache
LEAST_VARIANCE = 1e-13  # of the mean square
TILE_TARGETS = 2**17  # logits of many labels at a time, which stay in L2
SIZING_ENTRIES, SIZING_ROWS = 2**15, 32  # at least, on each rank, from which the columns' typical sizes are judged


class Rows(Protocol):
    @property
    def rows(self) -> slice | Tensor: ...
    @property
    def X(self) -> Tensor: ...


class Block(NamedTuple):
    rows: Any  # a slice, or the rows' numbers
    X: Tensor


class RowSet(NamedTuple):
    mask: Tensor  # of this rank's rows
    size: int  # on all ranks


class Dataset:
    """Vectors for the columns have θ's layout.

    Whatever sums over rows is collective, cached properties too: never first use one inside a loop over blocks.
    """

    def __init__(
        self,
        X: RowBlocks,
        design: Design,
        response: Response,
        ranks: Collectives,
        mean_square: np.ndarray | None = None,
    ) -> None:
        self.X, self.design, self.response, self.ranks, self.layout = X, design, response, ranks, design.layout
        self.rows, self.entries = map(int, ranks.all_reduce(np.array([X.rows, X.entries])))
        self.mean_square = self._moment(squared=True) if mean_square is None else mean_square
        self._origin: Dataset | None = None  # has the same weights, and so the same moments
        # Whether each parameter changes any logit. The shift makes a constant column exactly 0.
        self.is_variable = self.layout.join(self.layout.weights(self.mean_square) > 0, self.layout.has_bias)

    def without(self, rows: Tensor) -> "Dataset":
        """The rows that this mask does not mark. X is shared, and θ keeps its meaning."""
        return Dataset(self.X, self.design, self.response.without(rows, self.ranks), self.ranks)

    def with_response(self, response: Response) -> "Dataset":
        """It keeps this one's moments, which are right only if the weights are the same."""
        other = copy.copy(self)
        other.response, other._origin = response, self
        return other

    def without_offset(self) -> "Dataset":
        """Here all rows curve alike at θ = 0."""
        return self.with_response(self.response.without_offset()) if self.response.has_offset else self

    def with_labels_of(self, source: "Dataset") -> "Dataset":
        return self.with_response(self.response.with_labels_of(source.response, self.ranks))

    def of_columns(self, columns: np.ndarray) -> "Dataset":
        X = self.X.of_columns(columns)
        design = Design(X, self.layout._replace(columns=len(columns)), self.design.shift[columns])
        return Dataset(
            X, design, self.response, self.ranks, self.mean_square[np.append(columns, self.layout.bias_index)]
        )

    def of_rows(self, rows: Tensor) -> "Dataset":
        """A copy of these rows."""
        X = RowBlocks(self.X.take(rows), self.X.device)
        return Dataset(X, self.design, self.response.of_rows(rows, self.ranks), self.ranks)

    def alone(self) -> "Dataset":
        """For work that each rank does by itself."""
        other = copy.copy(self)
        other.ranks = self.ranks.alone()
        return other

    @property
    def fast_dtype(self) -> torch.dtype:
        """For matmuls whose rounding does not reach the answer. TF32 would be too coarse even for those."""
        uses_tf32 = self.X.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return torch.float64 if uses_tf32 else torch.float32

    def blocks(self, max_rows: int | None = None) -> Iterator[Block]:
        return map(Block._make, self.X.blocks(max_rows or self.X.scratch_rows))

    def small_blocks(self) -> Iterator[Block]:
        return self.blocks(self.small_rows())

    def small_rows(self, outputs: int = 0) -> int:
        """Few enough to be copied, and to keep that many outputs for each."""
        entries, width = CHUNK_ENTRIES * (8 if self.X.is_sparse else 1), self.X.entries // max(self.X.rows, 1) + 1
        return self.X.chunk_rows(entries * width // max(width, outputs))

    def add_up(self, terms: Iterator[Sums], shape: int | tuple[int, ...] | None = None) -> np.ndarray:
        """The sum of new arrays over all ranks, some of which may have none. By default they have θ's shape."""
        if (total := next(terms, None)) is None:
            total = np.zeros(self.layout.size if shape is None else shape)
        for term in terms:
            total += term
        return self.ranks.all_reduce(fetched(total))

    def rows_where(self, rule: Callable[[Block], Tensor]) -> RowSet:
        """Among those that have weight."""
        mask = torch.zeros(self.X.rows, dtype=torch.bool, device=self.X.device)
        for block in self.blocks():
            mask[block.rows] = rule(block) & (self.response.shares(block.rows) > 0)
        return RowSet(mask, int(self.ranks.all_reduce(np.array([int(mask.sum())]))[0]))

    def largest(self, row_values: Callable[[Block], Tensor]) -> float:
        """The largest value among the rows that have weight."""
        found = to_host(
            *(row_values(block).where(self.response.shares(block.rows) > 0, -np.inf).max() for block in self.blocks())
        )
        return float(np.max(self.ranks.all_gather(lambda: np.max(found, initial=-np.inf))))

    def is_flat(self, theta: np.ndarray) -> bool:
        """Whether all rows have the same logit."""
        return not (self.response.has_offset or self.layout.weights(theta).any())

    def logits(self, block: Rows, theta: np.ndarray) -> Tensor:
        logits, offset = self.design.times(block.X, theta), self.response.offsets(block.rows)
        return logits if offset is None else logits.add_(offset)

    def curvatures(self, block: Rows, theta: np.ndarray) -> Tensor:
        """Each row's d²L/dz²."""
        if self.is_flat(theta):
            return torch.full(block.X.shape[:1], self.flat_curvature(theta), dtype=torch.float64, device=block.X.device)
        return formula.curvature(self.logits(block, theta).abs_().neg_().exp_())

    def flat_curvature(self, theta: np.ndarray) -> float:
        """Every row's curvature while the weights are 0."""
        return float(formula.curvature(torch.from_numpy(np.exp(-np.abs(self.layout.bias(theta)[None])))))

    def many_costs(
        self, Y: Tensor, thetas: np.ndarray, dtype: torch.dtype = torch.float64, differentiate: bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """J for each column of Y and row of `thetas`, with this dataset's weights; and the gradients, if wanted."""
        design, of, shape = self.design, self.response.of, (len(thetas), self.layout.size + 1)
        if len(thetas) == 1 or self.X.is_sparse:
            parts = (
                stacked([
                    design.loss_sums(X, of(rows)._replace(target=y), theta, differentiate=differentiate)
                    for y, theta in zip(Y[rows].T, thetas, strict=True)
                ])
                for rows, X in self.blocks()
            )  # fmt: skip
        else:
            sums = design.many_loss_sums(thetas, dtype, self.is_near_zero, differentiate)
            height = max(TILE_TARGETS * (1 if self.X.device.type == "cpu" else 256) // len(thetas), 512)
            parts = (
                sums(X, of(rows)._replace(target=Y[rows]))
                for rows, X in self.blocks(min(height, self.X.chunk_rows(16 * TILE_TARGETS) + 511))
            )
        means = self.add_up(parts, shape) / self.response.weight_sum
        return means[:, -1], means[:, :-1]

    def _moment(self, squared: bool) -> np.ndarray:
        times = self.design.transposed_times
        return self.add_up(times(X, self.response.shares(rows), squared) for rows, X in self.blocks())

    @cached_property
    def mean(self) -> np.ndarray:
        return self._moment(squared=False) if self._origin is None else self._origin.mean

    @cached_property
    def is_near_zero(self) -> bool:
        """Whether no column's shift outweighs its spread. It may then go into the bias, and X be read as it is."""
        return bool((self.design.shift**2 <= self.layout.weights(self.mean_square)).all())

    @cached_property
    def raw_size(self) -> np.ndarray:
        """About the size of each column's entries, before the shift."""
        return np.abs(self.design.shift) + np.sqrt(self.layout.weights(self.mean_square))

    @cached_property
    def variance(self) -> np.ndarray:
        """Of each column, with the rows' weights. It is 0 for one that is constant to within rounding."""
        variance = self.layout.weights(self.mean_square - self.mean**2)
        return np.where(variance > LEAST_VARIANCE * self.layout.weights(self.mean_square), variance, 0)

    @cached_property
    def spread(self) -> np.ndarray:
        """Each column's standard deviation. A constant one, which matters only without a bias, has its size, or 1."""
        squares = np.where(self.variance > 0, self.variance, self.layout.weights(self.mean_square))
        return np.sqrt(np.where(squares > 0, squares, 1))

    @cached_property
    @np.errstate(invalid="ignore")
    def typical_size(self) -> np.ndarray:
        """The size of each column's smaller entries, zeros aside, which no outlier or fill value moves."""
        if self._origin is not None:
            return self._origin.typical_size
        count = min(self.X.rows, max(self.X.rows_holding(SIZING_ENTRIES), SIZING_ROWS))
        rows = torch.arange(count, device="cpu") * self.X.rows // max(count, 1)
        entries = self.design.shifted(self.X.take(rows))
        if entries.layout == torch.strided:
            values, columns = fetched(entries).ravel(), np.tile(np.arange(self.layout.columns), count)
        else:
            values, columns = to_host(entries.values(), entries.col_indices())
        logs, columns = np.log(np.abs(values[values != 0])), columns[values != 0]
        mean_log = np.full(self.layout.size, np.inf)
        for _ in range(2):  # the geometric mean, and then that of the entries below it
            lower = logs <= mean_log[columns] + 1e-9
            sums = [np.bincount(columns[lower], each, self.layout.size) for each in (logs[lower], None)]
            mean_log = np.divide(*self.ranks.all_reduce(np.array(sums, float)))
        unseen = np.where(self.mean_square > 0, np.sqrt(self.mean_square), 1)
        return np.where(np.isnan(mean_log), unseen, np.exp(mean_log))
