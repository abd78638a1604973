"""Products with K = (X − shift)·(X − shift)ᵀ, for one process's data with more columns than rows."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..._arrays import as_tensor
from ..._sparse import to_scipy
from ...kernels import backend_for, torch_ops
from ..data.dataset import Dataset

MAX_DENSE_ROWS = 3000  # forming K costs about a pass for each 50 rows, and saves about 100
STRANDS = 8  # into which the sorted columns are dealt, so that threads get equal work


class KernelMatrix:
    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._times: Callable[[Tensor], Tensor] = self._from_rows
        self.is_rough = not data.X.is_sparse and data.rows <= MAX_DENSE_ROWS
        if self.is_rough:
            self._times = self._formed()

    def expect_many_products(self) -> None:
        """Transposing a sparse X takes as long as ten products, and makes each a third to a half shorter."""
        if self._data.X.is_sparse and self._data.X.device.type == "cpu" and self._times == self._from_rows:
            self._times = self._by_columns()

    def times(self, alpha: np.ndarray, exact: bool = False) -> np.ndarray:
        """K·α, with float32's error if K `is_rough`, unless `exact`."""
        return (self._from_rows if exact else self._times)(self._data.design.on_device(alpha)).cpu().numpy()

    def weights(self, alpha: Tensor) -> Tensor:
        """(X − shift)ᵀ·α."""
        product = self._data.design.weights_product
        return functools.reduce(Tensor.add_, (product(X, alpha[rows], True) for rows, X in self._data.blocks()))

    def _from_rows(self, alpha: Tensor) -> Tensor:
        w = self.weights(alpha)
        return torch.cat([self._data.design.weights_product(X, w, False) for _, X in self._data.blocks()])

    def _formed(self) -> Callable[[Tensor], Tensor]:
        data, m = self._data, self._data.rows
        dtype = data.fast_dtype
        width, shift = (
            max(512, torch_ops.chunk_entries(data.X.device) // (2 * m)),
            data.design.on_device(data.design.shift),
        )
        ones, shift = (
            shift.new_ones(max(m + 1, width)),
            shift.to(data.X.dtype) if data.X.dtype == torch.float32 else shift,
        )

        def transposed_strips() -> Iterator[tuple[Tensor, Tensor]]:
            for left in range(0, data.layout.columns, width):
                columns = slice(left, left + width)
                strip = ones.new_empty(m, len(shift[columns]), dtype=dtype)
                for rows, X in data.blocks():
                    torch.sub(X[:, columns], shift[columns], out=strip[rows])
                yield strip.T, ones[: strip.shape[1]]

        upper = backend_for(ones).gram(transposed_strips(), 0 * ones[:m], ones[: m + 1], dtype)[:m, :m].triu()
        K = upper + upper.triu(1).T
        return lambda alpha: backend_for(K).product(K, None, alpha, False, False)

    def _by_columns(self) -> Callable[[Tensor], Tensor]:
        """One fused pass over the columns, with no long vector. In order of length, their loops predict well."""
        from scipy import sparse

        blocks = [to_scipy(self._data.design.shifted(X)) for _, X in self._data.blocks()]
        columns = (blocks[0] if len(blocks) == 1 else sparse.vstack(blocks)).T.tocsr()
        lengths = np.diff(columns.indptr)
        alone = columns.indptr[:-1][lengths == 1]  # such a column adds to K's diagonal only
        diagonal = torch.from_numpy(np.bincount(columns.indices[alone], columns.data[alone] ** 2, self._data.rows))
        order = np.argsort(np.minimum(lengths, 2**16 - 1).astype(np.uint16), kind="stable")[np.sum(lengths < 2) :]
        shared = as_tensor("X", columns[np.concatenate([order[strand::STRANDS] for strand in range(STRANDS)])], False)
        ones = torch.from_numpy(np.ones(len(order)))
        return lambda alpha: (
            backend_for(shared).normal_product(shared, ones, alpha, 0.0, None, None)[:-1] + diagonal * alpha
        )
