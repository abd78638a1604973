"""The products with X. They read it once where a tile holds whole rows, and twice, in strips, where it cannot."""

import torch
import triton
from torch import Tensor

from .. import torch_ops
from ..contract import Batch, Labels
from .elementwise import elementwise
from .first_use import checked, of_linear, of_product
from .sweep import NO_LABELS, Tiling, sweep


def _strips(X: Tensor, dtype: torch.dtype) -> int:
    return triton.cdiv(X.shape[1], Tiling.of(X, dtype).columns)


@checked(torch_ops.linear, of_linear)
def linear(
    X: Tensor,
    labels: Labels,
    w: Tensor,
    b: Tensor | float,
    shift: Tensor | None,
    slopes: Tensor | None,
    differentiate: bool,
) -> tuple[Tensor | float, Tensor | None]:
    if _strips(X, w.dtype) == 1:
        return sweep(X, shift, w=w, b=b, labels=labels, row_outputs=slopes, sums_columns=differentiate)
    y, weight, pos_weight, offset = labels
    logits = product(X, shift, w, False, False).add_(b if offset is None else offset.to(w.dtype) + b)
    slopes = logits if slopes is None else slopes
    total = elementwise(Batch(logits, y, weight, pos_weight, weight), 1.0, None, slopes)
    return total, _with_bias(X, shift, slopes, weight) if differentiate else None


@checked(torch_ops.normal_product, of_linear)
def normal_product(
    X: Tensor, weight: Tensor, w: Tensor, b: float, shift: Tensor | None, logits: Tensor | None
) -> Tensor:
    if _strips(X, w.dtype) == 1:
        return sweep(X, shift, w=w, b=b, factors=weight, row_outputs=logits, sums_columns=True)[1].to(w.dtype)
    values = torch.add(product(X, shift, w, False, False), b, out=logits)
    return _with_bias(X, shift, values * weight, None).to(w.dtype)


def _with_bias(X: Tensor, shift: Tensor | None, values: Tensor, weight: Tensor | None) -> Tensor:
    """(X − shift, 1)ᵀ·values, without the rows whose weight is 0."""
    sums = sweep(X, shift, labels=NO_LABELS._replace(weight=weight), factors=values, sums_columns=True)[1]
    return torch.cat([sums, torch_ops.add_up(values)[None]])


@checked(torch_ops.product, of_product)
def product(X: Tensor, shift: Tensor | None, vector: Tensor, squared: bool, transposed: bool) -> Tensor:
    if transposed:
        return sweep(X, shift, factors=vector, sums_columns=True, squared=squared)[1].to(vector.dtype)
    parts = vector.new_empty(_strips(X, vector.dtype), len(X))
    sweep(X, shift, w=vector, row_outputs=parts, sums_columns=False, squared=squared)
    return parts.sum(0) if len(parts) > 1 else parts[0]
