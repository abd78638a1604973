"""The design matrix A, whose rows are a = (x − shift, 1), and its products with blocks of X.

The logits are a·θ. The shift is a typical row, so a column with a large offset loses no digits,
and the user's bias is b = c − shift·w. Products are in float64, whatever X's dtype, unless another is asked for.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from ..._transfers import Sums, appended, to_device
from ...kernels import backend_for, torch_ops
from ...kernels.contract import Batch, Labels
from .blocks import RowBlocks
from .layout import Layout
from .products import dot


def _runs(X: Tensor, columns: int) -> list[slice]:
    step = max(256, torch_ops.chunk_entries(X.device) // max(columns, 1))
    return [slice(start, start + step) for start in range(0, len(X), step)]


def column_sums(X: Tensor, row_values: Tensor, squared: bool = False, shift: Tensor | None = None) -> Sums:
    """(X − shift, 1)ᵀ·row_values, with the entries squared if asked."""
    return appended(backend_for(X).product(X, shift, row_values, squared, True), row_values.sum())


class Design:
    def __init__(self, X: RowBlocks, layout: Layout, shift: np.ndarray) -> None:
        self.layout, self.shift, self._device = layout, shift, X.device
        self._shift = self.on_device(shift) if shift.any() or not X.is_sparse else None

    def on_device(self, values: np.ndarray) -> Tensor:
        return to_device(values, self._device)

    def to_user(self, theta: np.ndarray) -> np.ndarray:
        """(w, b) from θ, along the last axis."""
        w = self.layout.weights(theta)
        return self.layout.join(w, self.layout.bias(theta) - np.einsum("...j,j", w, self.shift))

    def from_user(self, estimates: np.ndarray) -> np.ndarray:
        w = self.layout.weights(estimates)
        return self.layout.join(w, self.layout.bias(estimates) + dot(w, self.shift))

    def rounding_in_bias(self, theta: np.ndarray) -> float:
        """What `to_user` may lose."""
        return 2.0**-53 * dot(np.abs(self.layout.weights(theta)), np.abs(self.shift))

    def gradient_to_user(self, gradient: np.ndarray) -> np.ndarray:
        in_bias = self.layout.bias(gradient) * self.layout.has_bias
        return self.layout.join(self.layout.weights(gradient) + self.shift * in_bias, in_bias)

    def times(self, X: Tensor, vector: np.ndarray, squared: bool = False) -> Tensor:
        """A·vector, with A's entries squared if asked."""
        weights = self.on_device(self.layout.weights(vector))
        return backend_for(X).product(X, self._shift, weights, squared, False).add_(float(self.layout.bias(vector)))

    def transposed_times(self, X: Tensor, row_values: Tensor, squared: bool = False) -> Sums:
        return column_sums(X, row_values, squared, self._shift)

    def normal_product(self, X: Tensor, weights: Tensor, vector: np.ndarray, moves: Tensor | None = None) -> Sums:
        """Aᵀ·diag(weights)·A·vector in one read. Fills `moves` with A·vector."""
        w, c = self.on_device(self.layout.weights(vector)), float(self.layout.bias(vector))
        sums = backend_for(X).normal_product(X, weights, w, c, self._shift, moves)
        return sums.numpy() if sums.is_cpu else sums

    def loss_sums(
        self,
        X: Tensor,
        labels: Labels,
        theta: np.ndarray,
        slopes: Tensor | None = None,
        differentiate: bool = True,
        dtype: torch.dtype = torch.float64,
    ) -> Sums:
        """The gradient of the weighted sum of the losses, and last that sum. Fills `slopes` with weight · dL/dz."""
        w, c, shift = self.on_device(self.layout.weights(theta)), float(self.layout.bias(theta)), self._shift
        if dtype is not torch.float64:
            w, shift = w.to(dtype), None if shift is None else shift.to(dtype)
        total, gradient = backend_for(X).linear(X, labels, w, c, shift, slopes, differentiate)
        return appended(w.new_zeros(len(theta)) if gradient is None else gradient, total)

    def many_loss_sums(
        self, thetas: np.ndarray, dtype: torch.dtype, folds_shift: bool, differentiate: bool
    ) -> Callable[[Tensor, Labels], Sums]:
        """`loss_sums` for each row of `thetas`, as a function of a dense X and its labels, (m, k): two matmuls."""
        shift = self.on_device(self.shift)
        backend, logits_of = backend_for(shift), self._many_logits(thetas, dtype, folds_shift)

        def sums(X: Tensor, labels: Labels) -> Sums:
            Y, weight, _, offset = labels
            features, logits = logits_of(X)
            losses = torch.empty_like(logits)
            if offset is not None:
                logits += offset[:, None]
            batch = Batch(logits, Y, None if weight is None else weight[:, None])
            backend.elementwise(batch, 1.0, losses, logits if differentiate else None)
            gradients = shift.new_zeros(len(thetas), self.layout.size)
            if differentiate:
                backend.matmul(logits.T, features, in_w := logits.new_empty(len(thetas), len(shift)), None)
                gradients[:, :-1], gradients[:, -1] = in_w, logits.sum(0)
                if folds_shift:
                    gradients[:, :-1].addcmul_(gradients[:, -1:], shift, value=-1)
            return appended(gradients, losses.sum(0))

        return sums

    def squared_lengths(self, vectors: np.ndarray, folds_shift: bool) -> Callable[[Tensor], Tensor]:
        """|vectors·a|² for each row, as a function of X."""
        products, ones = self._many_logits(vectors, torch.float64, folds_shift), self.on_device(np.ones(len(vectors)))
        return lambda X: backend_for(X).product(products(X.to_dense())[1], None, ones, True, False)

    def _many_logits(
        self, thetas: np.ndarray, dtype: torch.dtype, folds_shift: bool
    ) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """A function from a dense X to the features that it multiplied, and A·thetasᵀ."""
        used = self.on_device(self.to_user(thetas) if folds_shift else thetas).to(dtype)
        weights, biases, wide = used[:, :-1].T.contiguous(), used[:, -1].contiguous(), self.on_device(self.shift)

        def logits(X: Tensor) -> tuple[Tensor, Tensor]:
            shift = wide.to(dtype) if X.dtype == dtype else wide  # a median of X's entries loses nothing in X's dtype
            features = (X if folds_shift else torch_ops.shifted(X, shift, torch.float64)).to(dtype)
            backend_for(X).matmul(features, weights, out := used.new_empty(len(X), len(thetas)), biases)
            return features, out

        return logits

    def times_matrix(self, X: Tensor, vectors: np.ndarray) -> Tensor:
        """A·vectorsᵀ, for vectors of shape (k, θ's size)."""
        if X.layout != torch.strided:
            return torch.stack([self.times(X, vector) for vector in vectors]).T
        weights, biases = (self.on_device(part(vectors)) for part in (self.layout.weights, self.layout.bias))
        return (self.shifted(X) @ weights.T).add_(biases)

    def transposed_times_matrix(self, X: Tensor, row_values: Tensor) -> Tensor:
        if X.layout != torch.strided:
            products = torch.stack([self.weights_product(X, column, True) for column in row_values.T])
        else:
            products = row_values.T @ self.shifted(X)
        return torch.column_stack([products, row_values.sum(0)])

    def weights_product(self, X: Tensor, vector: Tensor, transposed: bool) -> Tensor:
        """With X − shift alone, and on the device."""
        return backend_for(X).product(X, self._shift, vector, False, transposed)

    def gram(
        self, chunks: Iterable[tuple[Tensor, Tensor]], scale: np.ndarray, parameters: np.ndarray, dtype: torch.dtype
    ) -> np.ndarray:
        """The upper triangle of Σ Aᵀ·diag(weights)·A for dense rows, with A's columns scaled, for these parameters."""
        columns = parameters[parameters < self.layout.columns]
        if len(columns) < self.layout.columns:
            chosen = self.on_device(columns)
            chunks = ((X[rows, chosen], weights[rows]) for X, weights in chunks for rows in _runs(X, len(columns)))
        shift, scale_ = (
            self.on_device(self.shift[columns]),
            self.on_device(self.layout.join(scale[columns], self.layout.bias(scale))),
        )
        found = backend_for(shift).gram(chunks, shift, scale_, dtype)
        return found.cpu().numpy()[: len(parameters), : len(parameters)]

    def add_sparse_gram(
        self, X: Tensor, weights: Tensor, scale: np.ndarray, places: np.ndarray, out: np.ndarray
    ) -> None:
        backend_for(X).add_sparse_gram(X, self._shift, weights, *map(torch.from_numpy, (scale, places, out)))

    def shifted(self, X: Tensor) -> Tensor:
        """X − shift, as sparse as X is. Do not write to it."""
        return torch_ops.shifted(X, self._shift, torch.float64)

    def dense_rows(self, X: Tensor) -> Tensor:
        """These rows of A."""
        return torch.nn.functional.pad(X.to_dense().double() - self.on_device(self.shift), (0, 1), value=1)
