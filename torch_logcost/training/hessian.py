"""The Hessian of a sample as a triangular factor, at the least precision that resolves it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .sample import RowFactors, Sample

# The least pivot that a Gram matrix in each dtype resolves. Below these, QR works on the rows themselves.
RESOLVES = {torch.float32: 1e-2, torch.float64: 1e-5}
DAMPING = 1e-12
FLOAT32_FROM = 10**7  # multiply-adds
PANEL = 192


class Factor(NamedTuple):
    """H = SᵀRᵀRS over the free parameters, with S = diag(scale). R is upper triangular with unit columns."""

    R: Tensor
    scale: np.ndarray
    least_pivot: float


class Hessian:
    """Σ weight · factor · aaᵀ over the sample, where a is the `free` entries of (x − shift, 1)."""

    def __init__(self, sample: Sample, factors: RowFactors, free: np.ndarray, rough: bool = False) -> None:
        self.sample, self.factors, self.free = sample, factors, free
        objective = self._objective = sample.objective
        # Powers of two bring each column near 1 without rounding, so that float32 cannot overflow.
        self._units = np.append(np.ldexp(1.0, np.frexp(np.sqrt(objective.mean_square))[1]), 1.0)
        self.is_rough = rough and objective.census.rows * len(free) ** 2 > FLOAT32_FROM
        self._gram = self._multiply()

    def rows(self, X: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """Those terms of the sum, as rows A of AᵀA, in `_units`."""
        objective, wide = self._objective, torch.promote_types(X.dtype, dtype) if X.is_floating_point() else torch.float64
        A = X.new_empty((len(X), objective.columns + 1), dtype=wide)
        torch.sub(X.to(wide), objective.on_device(objective.shift).to(wide), out=A[:, :-1])
        A[:, -1] = 1
        A = A.mul_(objective.on_device(1 / self._units).to(wide)).to(dtype).mul_(weights.sqrt().to(dtype)[:, None])
        return A if len(self.free) == A.shape[1] else A[:, objective.on_device(self.free)]

    def _chunks(self, dtype: torch.dtype) -> Iterator[Tensor]:
        for X, weights in self.sample:
            yield self.rows(X, weights * self.factors(X), dtype)

    def _multiply(self) -> np.ndarray:
        """The upper triangle of AᵀA."""
        size, dtype = len(self.free), torch.float32 if self.is_rough else torch.float64
        gram = torch.zeros(size, size, dtype=dtype, device=self._objective.examples.device)
        for A in self._chunks(dtype):
            for start in range(0, size, PANEL):
                gram[start : start + PANEL, start:].addmm_(A[:, start : start + PANEL].T, A[:, start:])
        return self._objective.team.add(gram.cpu().numpy())

    def factor(self, l2: float) -> Factor:
        """The factor of this Hessian plus the penalty's."""
        units = self._units[self.free]
        penalty = l2 * (self.free < self._objective.columns) / units**2
        diagonal = self._gram.diagonal() + penalty
        scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
        inverse = torch.from_numpy(1 / scale)
        unit = (torch.from_numpy(self._gram) * inverse).mul_(inverse[:, None])
        unit.diagonal().copy_(torch.from_numpy(diagonal / scale**2))
        lower, failed = torch.linalg.cholesky_ex(unit.T)
        R, pivot = lower.T, self._least_pivot(lower, bool(failed))
        if pivot < RESOLVES[torch.float32 if self.is_rough else torch.float64]:
            if self.is_rough:
                self.is_rough = False
                self._gram = self._multiply()
                return self.factor(l2)
            R = self._triangulate(inverse, torch.from_numpy(np.sqrt(penalty) / scale + DAMPING))
            pivot = self._least_pivot(R, False)
        return Factor(R, scale * units, pivot)

    def _least_pivot(self, triangle: Tensor, failed: bool) -> float:
        pivot = 0.0 if failed else np.abs(triangle.diagonal().numpy()).min(initial=1)
        return float(self._objective.team.agree(np.array([pivot]))[0])

    def _triangulate(self, inverse_scale: Tensor, extra_diagonal: Tensor) -> Tensor:
        def merge(*parts: Tensor) -> Tensor:
            return torch.linalg.qr(torch.cat(parts), mode="r")[1]

        R = extra_diagonal.new_zeros(0, len(self.free)).to(self._objective.examples.device)
        for A in self._chunks(torch.float64):
            R = merge(R, A)
        parts = self._objective.team.gather(lambda: R.cpu() * inverse_scale)
        return merge(*parts, extra_diagonal.diag())

    def whiten_rows(self, A: Tensor, factor: Factor) -> Tensor:
        """Rows from `rows`, in the coordinates where this Hessian is the identity."""
        scaled = A.cpu() * torch.from_numpy(self._units[self.free] / factor.scale)
        return torch.linalg.solve_triangular(factor.R, scaled, upper=True, left=False)
