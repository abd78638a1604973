"""A checked batch's loss, reduced: by a kernel, or in plain torch ops for whatever traces them."""

import torch
from torch import Tensor

from .. import formula
from .._torch_internals import has_storage
from ..kernels import backend_for, is_traced, torch_ops
from ..kernels.contract import Batch, working_dtype
from ..kernels.layout import with_huge_pages

_CPU = torch.device("cpu")


def plain_cost(batch: Batch, reduction: str) -> Tensor:
    losses = formula.loss(*torch_ops.terms(batch))
    if reduction == "none":
        return losses
    return losses.sum() / plain_count(batch) if reduction == "mean" else losses.sum()


def plain_count(batch: Batch) -> Tensor | int:
    """What a mean divides by."""
    if batch.mask is None:
        return max(batch.logits.numel(), 1)
    return batch.mask.expand(batch.logits.shape).sum().clamp(min=1)


def plain_slopes(batch: Batch) -> Tensor:
    return formula.slope(*torch_ops.terms(batch))


def is_ordinary_backward(upstream: Tensor) -> bool:
    """Whether nothing records, traces or batches this backward, so that the upstream is plain memory."""
    return not torch.is_grad_enabled() and not is_traced(upstream) and has_storage(upstream)


def kernel_cost(batch: Batch, reduction: str, slopes: Tensor | None) -> tuple[Tensor, Tensor | float, Tensor | float]:
    """The result, the factor that the reduction puts on each element, and the sum of the losses."""
    logits, mask = batch.logits, batch.mask
    backend, dtype = backend_for(logits), working_dtype(logits.dtype)
    scale: Tensor | float = 1.0
    if reduction == "mean":
        scale = 1 / (logits.numel() or 1)
        if mask is not None and mask.numel():
            kept = backend.add_up(mask)
            scale = scale * mask.numel() / (kept + (kept == 0))
    losses = with_huge_pages(torch.empty_like(logits, dtype=dtype)) if reduction == "none" else None
    total = backend.elementwise(batch, scale, losses, slopes)
    return as_scalar(total * scale, dtype) if losses is None else losses, scale, total


def as_scalar(value: Tensor | float, dtype: torch.dtype) -> Tensor:
    if isinstance(value, float):
        return torch.scalar_tensor(value, dtype=dtype, device=_CPU)
    return value.to(dtype)  # type: ignore[union-attr]
