"""The Hessian of a sample as a triangular factor, at the least precision that resolves it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arrays import row_range
from ..kernels import backend_for
from .sample import RowFactors, Sample

# The least singular value that a Gram matrix in each dtype resolves. Below these, QR works on the rows themselves.
RESOLVES = {torch.float32: 3e-3, torch.float64: 1e-5}
DAMPING = 1e-12
KEPT_CHUNKS = 32
QR_ROWS = 2048


class Factor(NamedTuple):
    """H = SᵀRᵀRS over the free parameters, with S = diag(scale). R is upper triangular with unit columns."""

    R: Tensor
    scale: np.ndarray
    thinnest: float  # R's least singular value, or a little more


class Hessian:
    """Σ weight · factor · aaᵀ over the sample, where a is the `free` entries of (x − shift, 1)."""

    def __init__(self, sample: Sample, factors: RowFactors, free: np.ndarray, rough: bool = False) -> None:
        self.sample, self.factors, self.free = sample, factors, free
        objective = self._objective = sample.objective
        # Powers of two bring each column near 1 without rounding, so that float32 cannot overflow.
        self._units = np.append(np.ldexp(1.0, np.frexp(np.sqrt(objective.mean_square))[1]), 1.0)
        self.is_rough = rough and not objective.examples.is_sparse
        self._kept: list[Tensor] = []
        self._gram = self._multiply()

    def rows(self, X: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """Those terms of the sum, as dense rows A of AᵀA, in `_units`."""
        objective, X = self._objective, X.to_dense()
        wide = torch.promote_types(X.dtype, dtype) if X.is_floating_point() else torch.float64
        A = X.new_empty((len(X), objective.columns + 1), dtype=wide)
        torch.sub(X.to(wide), objective.on_device(objective.shift).to(wide), out=A[:, :-1])
        A[:, -1] = 1
        A = A.mul_(objective.on_device(1 / self._units).to(wide)).to(dtype).mul_(weights.sqrt().to(dtype)[:, None])
        return A if len(self.free) == A.shape[1] else A[:, objective.on_device(self.free)]

    def terms(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The sample's chunks with their factors, which are kept while they take little room."""
        for index, (X, weights) in enumerate(self.sample):
            factors = self._kept[index] if index < len(self._kept) else self.factors(X)
            if index == len(self._kept) < KEPT_CHUNKS:
                self._kept.append(factors)
            yield X, weights, factors

    def _multiply(self) -> np.ndarray:
        """The upper triangle of AᵀA."""
        examples, size, dtype = (
            self._objective.examples,
            len(self.free),
            torch.float32 if self.is_rough else torch.float64,
        )
        if examples.is_sparse:
            return self._objective.team.add(self._multiply_sparse())
        gram = torch.zeros(size, size, dtype=dtype, device=examples.device)
        for X, weights, factors in self.terms():
            backend_for(X).add_gram(self.rows(X, weights * factors, dtype), gram)
        return self._objective.team.add(gram.cpu().numpy())

    def _multiply_sparse(self) -> np.ndarray:
        from scipy import sparse

        gram = sparse.csr_array((len(self._units),) * 2)
        for X, weights, factors in self.terms():
            X = self._objective.shifted(X).cpu()
            parts = X.values().numpy(), X.col_indices().numpy(), X.crow_indices().numpy()
            A = sparse.hstack([sparse.csr_array(parts, X.shape), sparse.csr_array(np.ones((X.shape[0], 1)))], "csr")
            gram += A.T @ A.multiply((weights * factors).cpu().numpy()[:, None])
        units = self._units[self.free]
        return gram[self.free][:, self.free].toarray() / units / units[:, None]

    def diagonal(self) -> np.ndarray:
        return self._gram.diagonal() * self._units[self.free] ** 2

    def factor(self, l2: float) -> Factor:
        """The factor of this Hessian plus the penalty's."""
        units = self._units[self.free]
        penalty = l2 * (self.free < self._objective.columns) / units**2
        diagonal = self._gram.diagonal() + penalty
        scale = np.sqrt(np.where(diagonal > 0, diagonal, 1))
        inverse = torch.from_numpy((1 / scale).astype(self._gram.dtype))
        unit = (torch.from_numpy(self._gram) * inverse).mul_(inverse[:, None])
        np.fill_diagonal(unit.numpy(), 1)
        lower, failed = torch.linalg.cholesky_ex(unit.T)
        R = lower.T
        thinnest = self._objective.team.agree_on(0.0 if failed else self._thinnest(R))
        if thinnest < RESOLVES[unit.dtype] or (self.is_rough and not diagonal.all()):
            if self.is_rough:
                self.is_rough = False
                self._gram = self._multiply()
                return self.factor(l2)
            R = self._triangulate(inverse, torch.from_numpy(np.sqrt(penalty) / scale + DAMPING))
            thinnest = self._objective.team.agree_on(self._thinnest(R))
        elif len(unseen := np.flatnonzero(diagonal == 0)):  # flat for certain, with no need for QR
            R[unseen, unseen] = thinnest = DAMPING
        return Factor(R, scale * units, thinnest)

    def _thinnest(self, R: Tensor) -> float:
        """R's least singular value, by a step of inverse iteration. Its least pivot can be far larger."""
        start = torch.from_numpy(np.cos(np.arange(len(R)) ** 2.0)[:, None]).to(R.dtype)
        halfway = torch.linalg.solve_triangular(R.T, start, upper=False)
        solved = torch.linalg.solve_triangular(R, halfway, upper=True)
        estimate = np.linalg.norm(halfway.numpy()) / np.linalg.norm(solved.numpy()) if len(R) else 1.0
        return float(min(estimate, np.abs(R.numpy().diagonal()).min(initial=1))) if estimate > 0 else 0.0

    def _triangulate(self, inverse_scale: Tensor, extra_diagonal: Tensor) -> Tensor:
        def merge(*parts: Tensor) -> Tensor:
            return torch.linalg.qr(torch.cat(parts), mode="r")[1]

        size = len(self.free)
        pile = [extra_diagonal.new_zeros(0, size).to(self._objective.examples.device)]
        for X, weights, factors in self.terms():
            for start in range(0, len(weights), QR_ROWS):
                stop = start + QR_ROWS
                pile.append(self.rows(row_range(X, start, stop), weights[start:stop] * factors[start:stop]))
                if sum(map(len, pile)) > 4 * size:
                    pile = [merge(*pile)]
        parts = self._objective.team.gather(lambda: merge(*pile).cpu() * inverse_scale)
        return merge(*parts, extra_diagonal.diag())

    def whiten_rows(self, A: Tensor, factor: Factor) -> Tensor:
        """Rows from `rows`, in the coordinates where this Hessian is the identity."""
        scaled = A.cpu() * torch.from_numpy(self._units[self.free] / factor.scale)
        return torch.linalg.solve_triangular(factor.R, scaled.to(factor.R.dtype), upper=True, left=False)
