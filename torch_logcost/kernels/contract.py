"""What a back end provides, and the values that pass through it."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

ROUNDING_ULPS = 4


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The one dtype rule: the logits' dtype, but at least float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def target_slack(target: torch.dtype, logits: torch.dtype) -> float:
    """How far outside [0, 1] rounding may have put a target."""
    if target == torch.bfloat16:
        return ROUNDING_ULPS * 2.0**-7
    if target == torch.float16:
        return ROUNDING_ULPS * 2.0**-10
    return ROUNDING_ULPS * (2.0**-52 if target == logits == torch.float64 else 2.0**-23)


class Batch(NamedTuple):
    """The inputs of the elementwise loss. The target has the logits' shape; the rest broadcast to it."""

    logits: Tensor
    target: Tensor
    weight: Tensor | None = None
    pos_weight: Tensor | None = None
    mask: Tensor | None = None
    smoothing: float | None = None


class Backend(Protocol):
    """Sums come back unscaled, in float64 where the device has it; from the CPU, as Python floats."""

    def elementwise(
        self, batch: Batch, scale: Tensor | float, losses: Tensor | None, slopes: Tensor | None
    ) -> Tensor | float:
        """The sum of the losses. Fills `losses`, and `slopes` with scale · dL/dz.

        The outputs are laid out as `torch.empty_like(batch.logits)` is, and may be the logits themselves.
        """

    def rescale(self, batch: Batch, scale: Tensor | float, upstream: Tensor, slopes: Tensor) -> None:
        """Turns slopes that were made with `scale` into those for scale · upstream."""

    def add_up(self, values: Tensor) -> Tensor | float:
        """The sum of a mask or of sample weights."""

    def linear(
        self,
        X: Tensor,
        y: Tensor,
        weight: Tensor | None,
        w: Tensor,
        b: Tensor | float,
        shift: Tensor | None,
        slopes: Tensor | None,
        differentiate: bool,
    ) -> tuple[Tensor | float, Tensor | None]:
        """The sum of the losses at the logits (X − shift)·w + b, and its gradient in (w, b).

        X is (m, n), dense or CSR, where the shift applies to stored entries alone. The work is in
        w's dtype. Fills `slopes` with each row's dL/dz.
        """

    def product(self, X: Tensor, shift: Tensor | None, vector: Tensor, squared: bool, transposed: bool) -> Tensor:
        """X − shift, with each entry squared and then transposed as asked, times the vector."""

    def normal_product(
        self, X: Tensor, weight: Tensor, w: Tensor, b: float, shift: Tensor | None, logits: Tensor | None
    ) -> Tensor:
        """Aᵀ·diag(weight)·A·(w, b) for A = (X − shift, 1): a Hessian's product with a vector. Fills `logits`."""

    def reads_as_is(self, X: Tensor) -> bool:
        """True only if no row of this CSR matrix holds a column twice, and the columns' order will do."""

    def add_gram(self, A: Tensor, out: Tensor) -> None:
        """Adds AᵀA to the upper triangle of `out`, and anything to the rest."""

    def add_sparse_gram(
        self, X: Tensor, shift: Tensor | None, weight: Tensor, scale: Tensor, places: Tensor, out: Tensor
    ) -> None:
        """Adds Aᵀ·diag(weight)·A to `out` on the host, for a CSR X and A = (X − shift, 1)·diag(scale).

        `scale` and `places` are on the host too. A's column j goes to `places[j]`, or nowhere if that is −1.
        """
