"""A Hessian's Gram matrix, at the least precision that resolves it, and its factor."""

import numpy as np
import torch
from torch import Tensor

from ..._transfers import to_host
from ..penalties import Penalty
from .factor import RESOLVED, Factor, pivoted_cholesky
from .hessian import Hessian

# The least singular value at which a Gram matrix in each dtype is still right to a few percent in every direction.
GRAM_RESOLVES = {torch.float32: 3e-3, torch.float64: 1e-5}
LEAST_FLOAT32_DIAGONAL = 1e-25  # below this, terms may have underflowed
WEAK_PIVOT = 1e-4


class Gram:
    """The Hessian's entries for the `free` parameters, in `units`: powers of two that bring each column near 1."""

    def __init__(self, hessian: Hessian, free: np.ndarray, single: bool = False) -> None:
        """`single` starts in float32, which is given up if it does not resolve the matrix."""
        self.hessian, self.free, self._data = hessian, free, hessian.data
        self._units = np.ldexp(1.0, np.frexp(np.sqrt(self._data.mean_square))[1])
        self._matrix = self._multiply(torch.float32 if single else torch.float64)

    @property
    def is_single(self) -> bool:
        return self._matrix.dtype == np.float32

    def diagonal(self) -> np.ndarray:
        return self._matrix.diagonal() * self._units[self.free] ** 2

    def _multiply(self, dtype: torch.dtype) -> np.ndarray:
        """The upper triangle."""
        data = self._data
        if data.X.is_sparse:
            return data.ranks.all_reduce(self._multiply_sparse())
        chunks = ((X, weights) for _, X, _, weights in self.hessian.chunks())
        return data.ranks.all_reduce(data.design.gram(chunks, 1 / self._units, self.free, dtype))

    def _multiply_sparse(self) -> np.ndarray:
        size, places = len(self.free), np.full(self._data.layout.size, -1)
        places[self.free], gram = np.arange(size), np.zeros((size, size))
        for _, X, _, weights in self.hessian.chunks():
            self._data.design.add_sparse_gram(X, weights, 1 / self._units, places, gram)
        return gram

    def _with_unit_diagonal(self, penalty: Penalty) -> tuple[Tensor, np.ndarray]:
        """The matrix plus the penalty's, divided on both sides by a scale; and that scale in θ's units."""
        units = self._units[self.free]
        diagonal = self._matrix.diagonal() + penalty.curvature(self._data.layout)[self.free] / units**2
        scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
        inverse = torch.from_numpy((1 / scale).astype(self._matrix.dtype))
        unit = (torch.from_numpy(self._matrix) * inverse).mul_(inverse[:, None])
        np.fill_diagonal(unit.numpy(), diagonal > 0)
        return unit, scale * units

    def symmetric(self, penalty: Penalty) -> tuple[Tensor, np.ndarray]:
        """The whole matrix plus the penalty's, with a unit diagonal; and the scale that was divided out."""
        if self._matrix.diagonal().min(initial=1) < LEAST_FLOAT32_DIAGONAL:
            self._widen()
        unit, scale = self._with_unit_diagonal(penalty)
        return unit.triu_().add(unit.T).fill_diagonal_(1).contiguous(), scale

    def _widen(self) -> None:
        if self.is_single:
            self._matrix = self._multiply(torch.float64)

    def factor(self, penalty: Penalty) -> Factor:
        return self.cholesky(penalty) or self.rank_revealing(penalty)

    def cholesky(self, penalty: Penalty) -> Factor | None:
        """None if the matrix is too near singular to be trusted."""
        if self._matrix.diagonal().min(initial=1) < LEAST_FLOAT32_DIAGONAL:
            self._widen()
        unit, scale = self._with_unit_diagonal(penalty)
        lower, failed = torch.linalg.cholesky_ex(unit.T)
        if not self._data.ranks.from_first(lambda: bool(failed)):
            factor = Factor(self._data, self.free, scale, lower.T)
            if factor.least_singular_value >= GRAM_RESOLVES[unit.dtype]:
                return factor
        if not self.is_single:
            return None
        self._widen()
        return self.cholesky(penalty)

    def rank_revealing(self, penalty: Penalty) -> Factor:
        """A pivoted factor that is right down to singular values of `RESOLVED`.

        Forming the Gram matrix squared the condition number. So the columns with weak pivots are replaced by what
        the strong ones leave of them, and those small remainders are multiplied out again from the rows.
        """
        self._widen()
        data = self._data
        unit, scale = self._with_unit_diagonal(penalty)
        order, top = data.ranks.from_first(lambda: pivoted_cholesky(unit, WEAK_PIVOT))
        rough, strong = Factor(data, self.free[order], scale[order], top), len(top)
        if strong == len(order):
            return rough
        remainders = rough.null_basis(strong)
        products, inner = self._project(remainders, penalty)
        correction = rough.whiten(torch.from_numpy(products))
        schur = torch.from_numpy(inner) - correction @ correction.T
        weak_order, bottom = data.ranks.from_first(lambda: pivoted_cholesky(schur, RESOLVED))
        top[:, strong:] = (top[:, strong:] + correction.T)[:, torch.from_numpy(weak_order)]
        R = torch.cat([top, torch.nn.functional.pad(bottom, (strong, 0))]) if len(bottom) else top
        order = np.concatenate([order[:strong], order[strong:][weak_order]])
        return Factor(data, self.free[order], scale[order], R)

    def _project(self, vectors: np.ndarray, penalty: Penalty) -> tuple[np.ndarray, np.ndarray]:
        """V·H and V·H·Vᵀ, each straight from the rows."""
        data = self._data
        products, inner = (data.design.on_device(np.zeros((len(vectors), size))) for size in vectors.shape[::-1])
        for X, weights in self.hessian.small_chunks(len(vectors)):
            moves = data.design.times_matrix(X, vectors)
            weighted = moves * weights[:, None]
            products += data.design.transposed_times_matrix(X, weighted)
            inner += moves.T @ weighted
        of_rows, of_pairs = map(data.ranks.all_reduce, to_host(products, inner))
        from_penalty = torch.from_numpy(penalty.add_gradient(vectors, np.zeros_like(vectors)))
        return of_rows + from_penalty.numpy(), of_pairs + (from_penalty @ torch.from_numpy(vectors).T).numpy()
