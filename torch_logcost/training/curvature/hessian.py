"""A Hessian as a weighted sum over rows, which is multiplied by without being formed."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..._sparse import row_range
from .sample import LEAST_CHUNK_ROWS, Chunk, Sample

KEPT_ROWS = 2**18  # of which the factors are always worth their memory
ENTRIES_PER_KEPT_ROW = 128
LEAST_WRONG_CURVATURE = 1e-9


class Hessian:
    """Σ ω·aaᵀ over a sample. A row's ω is its weight in the sample times its factor, which is usually its curvature."""

    def __init__(self, sample: Sample, factors: Callable[[Chunk], Tensor]) -> None:
        self.sample, self.data, self._factors = sample, sample.data, factors
        X = self.data.X
        self._keeps = X.is_sparse or X.rows * sample.share <= max(KEPT_ROWS, X.entries / ENTRIES_PER_KEPT_ROW)
        self._kept: list[Tensor] = []
        self._views: list[Chunk] | None = None

    @classmethod
    def at(cls, sample: Sample, theta: np.ndarray) -> "Hessian":
        """That of J."""
        return cls(sample, lambda chunk: sample.data.curvatures(chunk, theta))

    @classmethod
    def for_steps(cls, sample: Sample, theta: np.ndarray) -> "Hessian":
        """Rows far out on the wrong side keep a little curvature. With none, no step could bring them back."""
        data = sample.data

        def factors(chunk: Chunk) -> Tensor:
            curvatures = data.curvatures(chunk, theta)
            if curvatures.is_cpu and curvatures.min() >= LEAST_WRONG_CURVATURE:
                return curvatures
            y = data.response.labels(chunk.rows).double()
            wrong_side = torch.where(data.logits(chunk, theta) > 0, 1 - y, y)
            return curvatures.maximum(wrong_side.mul_(LEAST_WRONG_CURVATURE))

        return cls(sample, factors)

    def chunks(self) -> Iterator[Chunk]:
        """The sample, with ω as the weights."""
        if self._views is None and self._keeps and self.sample.is_whole and self.data.X.is_resident:
            self._views = list(self._weighted_chunks())
        return self._weighted_chunks() if self._views is None else iter(self._views)

    def _weighted_chunks(self) -> Iterator[Chunk]:
        for index, chunk in enumerate(self.sample):
            weights = self._kept[index] if index < len(self._kept) else chunk.weights * self._factors(chunk)
            if self._keeps and index == len(self._kept):
                self._kept.append(weights)
            yield chunk._replace(weights=weights)

    def small_chunks(self, outputs: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows and their ω, in the size of `Dataset.small_rows`."""
        step = max(self.data.small_rows(outputs), LEAST_CHUNK_ROWS)
        for chunk in self.chunks():
            for start in range(0, len(chunk.weights), step):
                yield row_range(chunk.X, start, start + step), chunk.weights[start : start + step]

    def times(self, vector: np.ndarray) -> np.ndarray:
        design = self.data.design
        return self.data.add_up(design.normal_product(X, weights, vector) for _, X, _, weights in self.chunks())

    def moment(self, squared: bool) -> np.ndarray:
        """Σ ω·a, which is the bias's column of the Hessian, or Σ ω·a², which is its diagonal."""
        design = self.data.design
        return self.data.add_up(design.transposed_times(X, weights, squared) for _, X, _, weights in self.chunks())
