"""What a back end provides, and the values that pass through it."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

ROUNDING_ULPS = 4
_HALF_EPS = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-10}


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The one dtype rule: the logits' dtype, but at least float32."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def target_slack(target: torch.dtype, logits: torch.dtype) -> float:
    """How far outside [0, 1] rounding may have put a target."""
    return ROUNDING_ULPS * (2.0**-52 if target is logits is torch.float64 else _HALF_EPS.get(target, 2.0**-23))


class Loss(NamedTuple):
    """Which loss. An absent option is None, and compiles away."""

    smoothing: float | None = None
    alpha: float | None = None  # the focal loss's, like gamma
    gamma: float | None = None
    of_probability: float | None = None  # any number: the "logits" are probabilities


class Batch(NamedTuple):
    """The inputs of the elementwise loss. The target has the logits' shape; the rest broadcast to it."""

    logits: Tensor
    target: Tensor
    weight: Tensor | None = None
    pos_weight: Tensor | None = None
    mask: Tensor | None = None
    loss: Loss = Loss()


class Labels(NamedTuple):
    """What the loss needs of each row besides X: vectors of one length. A row of weight 0 counts nowhere."""

    target: Tensor
    weight: Tensor | None = None
    pos_weight: Tensor | None = None
    offset: Tensor | None = None  # added to the logit

    def map(self, change: Callable[[Tensor], Tensor]) -> "Labels":
        return Labels._make([None if vector is None else change(vector) for vector in self])


class KernelError(Exception):
    """A kernel could not be built or launched, or failed its check. The work can still be done another way."""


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
        labels: Labels,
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

    def few_labels(
        self,
        X: Tensor,
        w: Tensor,
        b: Tensor | None,
        batch: Batch,
        scale: Any,
        slopes: Tensor | None,
        differentiate: bool,
    ) -> tuple[Tensor | float, Tensor | None] | None:
        """The sum of the losses at X·wᵀ + b, and scale times its gradient in w and then b, flat. Fills `slopes`.

        None if no one kernel does that. X is dense, in w's dtype. The batch's logits, which are not
        read, are any contiguous (m, k) tensor.
        """

    def product(self, X: Tensor, shift: Tensor | None, vector: Tensor, squared: bool, transposed: bool) -> Tensor:
        """X − shift, with each entry squared and then transposed as asked, times the vector."""

    def normal_product(
        self, X: Tensor, weight: Tensor, w: Tensor, b: float, shift: Tensor | None, logits: Tensor | None
    ) -> Tensor:
        """Aᵀ·diag(weight)·A·(w, b) for A = (X − shift, 1): a Hessian's product with a vector. Fills `logits`."""

    def matmul(self, left: Tensor, right: Tensor, out: Tensor, start: Tensor | None) -> None:
        """out = start + left @ right, where `start` is a row, `out` itself or absent, and `out` is contiguous.

        One factor may be sparse. `out` may be wider than the factors, and then nothing overflows their dtype.
        """

    def descend_coordinates(
        self, matrix: Tensor, thresholds: Tensor, x: Tensor, gradient: Tensor, sweeps: int, enough: float
    ) -> float:
        """Coordinate descent on a quadratic plus Σ thresholds·|x|, which updates x and the quadratic's gradient.

        All are on the host, and the matrix has a unit diagonal. It stops once a sweep adds no more than `enough`
        of the gain so far, and gives that share.
        """

    def reads_as_is(self, X: Tensor) -> bool:
        """True only if no row of this CSR matrix holds a column twice, and the columns' order will do."""

    def gram(self, chunks: Iterable[tuple[Tensor, Tensor]], shift: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        """Σ Aᵀ·diag(weight)·A over pairs of a dense X and its weights, for A = (X − shift, 1)·diag(scale).

        All but X are float64, and A is rounded to `dtype`. Only the upper triangle is right.
        """

    def add_sparse_gram(
        self, X: Tensor, shift: Tensor | None, weight: Tensor, scale: Tensor, places: Tensor, out: Tensor
    ) -> None:
        """Adds Aᵀ·diag(weight)·A to `out` on the host, for a CSR X and A = (X − shift, 1)·diag(scale).

        `scale` and `places` are on the host too. A's column j goes to `places[j]`, or nowhere if that is −1.
        """
