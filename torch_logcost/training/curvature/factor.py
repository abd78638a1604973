"""A triangular factor of a Hessian, and what can be solved with it."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import Dataset

RESOLVED = 1e-11  # along a direction with a smaller singular value, float64 gradients are mostly rounding
UNBLOCKED_COLUMNS = 1200  # the blocked routine wakes SciPy's threads, which then spin against torch's for 0.1 s
INVERTED_COLUMNS = 90  # NumPy's BLAS starts no threads for a matrix this small


class Factor:
    """H = SᵀRᵀRS over the parameters in `order`, with S = diag(scale) and columns of length 1 in R.

    R has fewer rows than columns where H is singular. Solutions then hold the last parameters at 0.
    """

    def __init__(self, data: Dataset, order: np.ndarray, scale: np.ndarray, R: Tensor) -> None:
        self.order, self.scale, self._data, self._R = order, scale, data, R
        self.rank, self.dtype = len(R), R.dtype
        self._triangle, self._solved, self._solved_scale = R[:, : self.rank], order[: self.rank], scale[: self.rank]
        if not self.is_full_rank:  # or each solve would copy it
            self._triangle = self._triangle.contiguous()

    @property
    def is_full_rank(self) -> bool:
        return self.rank == len(self.order)

    @cached_property
    def least_singular_value(self) -> float:
        return self._data.ranks.from_first(self._estimate_least_singular_value)

    def _estimate_least_singular_value(self) -> float:
        """By a step of inverse iteration, which gives a little more. The least pivot can be far larger."""
        start = torch.from_numpy(np.cos(np.arange(self.rank) ** 2.0)[None]).to(self._R.dtype)
        halfway = self._divide(start)
        estimate = np.linalg.norm(halfway.numpy()) / np.linalg.norm(self._divide_transposed(halfway).numpy())
        least_pivot = np.abs(self._R.numpy().diagonal()).min(initial=1)
        return float(min(estimate, least_pivot)) if estimate > 0 else 0.0 if self.rank else 1.0

    def _divide(self, rows: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._triangle, rows, upper=True, left=False)

    def _divide_transposed(self, rows: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._triangle.T, rows, upper=False, left=False)

    def whiten(self, rows: Tensor) -> Tensor:
        """Gradients or rows of A, in the coordinates where H is the identity."""
        scaled = rows.numpy()[:, self._solved] / self._solved_scale
        return self._divide(torch.from_numpy(scaled).to(self._R.dtype))

    def unwhiten(self, whitened: Tensor) -> np.ndarray:
        """Steps in θ, from steps in those coordinates."""
        steps = np.zeros((len(whitened), self._data.layout.size))
        steps[:, self._solved] = self._divide_transposed(whitened).numpy() / self._solved_scale
        return steps

    @cached_property
    def _root(self) -> np.ndarray | None:
        """For a small factor, its inverse in θ's layout: two products with that beat two calls to a solver."""
        is_small = self._data.layout.size <= INVERTED_COLUMNS
        return self.unwhiten(torch.from_numpy(np.eye(self.rank)).to(self.dtype)) if is_small else None

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """H⁻¹·gradient, the same on all ranks."""
        if self._root is not None:
            return self._data.ranks.broadcast(self._root.dot(gradient).dot(self._root))
        # Lengths near 1 keep a float32 factor from underflow.
        size = math.ldexp(1.0, math.frexp(np.abs(gradient[self._solved] / self._solved_scale).max(initial=0))[1])
        return self._data.ranks.broadcast(self.unwhiten(self.whiten(torch.from_numpy(gradient[None] / size)))[0] * size)

    def half_times(self, columns: Tensor) -> Tensor:
        """R·S times these columns, whose squared lengths are then vᵀ·H·v."""
        return self._R.double() @ (columns[torch.from_numpy(self.order)] * torch.from_numpy(self.scale)[:, None])

    @property
    def log_determinant(self) -> float:
        """Of H, the same on all ranks."""
        found = 2 * np.log(np.abs(self._R.numpy().diagonal()) * self._solved_scale).sum(keepdims=True)
        return float(self._data.ranks.broadcast(found)[0])

    def rank_above(self, singular_value: float) -> int:
        """Pivoting has put the pivots in falling order."""
        return int((np.abs(self._R.numpy().diagonal()) > singular_value).cumprod().sum())

    def null_basis(self, rank: int) -> np.ndarray:
        """For each parameter past `rank`, a row that moves it by 1 / scale and offsets that with the earlier ones."""
        triangle, rest = self._triangle[:rank, :rank], self._R[:rank, rank:]
        offsets = torch.linalg.solve_triangular(triangle, rest, upper=True).T.numpy()
        basis = np.zeros((len(offsets), self._data.layout.size))
        basis[:, self.order] = np.hstack([-offsets, np.eye(len(offsets))]) / self.scale
        return self._data.ranks.broadcast(basis)


def pivoted_cholesky(upper: Tensor, least_pivot: float) -> tuple[np.ndarray, Tensor]:
    """The order of the pivots, and the factor's rows for those above `least_pivot`. It overwrites the matrix."""
    from scipy.linalg import lapack

    if not len(upper) or upper.diagonal().max() <= least_pivot**2:  # LAPACK takes any positive first pivot
        return np.arange(len(upper)), upper[:0]
    routine = lapack.dpstf2 if len(upper) <= UNBLOCKED_COLUMNS else lapack.dpstrf
    lower, pivots, rank, _ = routine(upper.numpy().T, tol=least_pivot**2, lower=True, overwrite_a=True)
    return pivots - 1, torch.from_numpy(lower.T[:rank]).triu_()
