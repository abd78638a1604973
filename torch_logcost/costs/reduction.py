"""A checked batch's loss, reduced: by a kernel, or in plain torch ops for whatever traces them."""

import torch
from torch import Tensor

from .. import formula
from .._torch_internals import has_storage, retains_graph
from ..kernels import backend_for, is_traced, torch_ops
from ..kernels.contract import Batch, working_dtype
from ..kernels.layout import with_huge_pages

_CPU = torch.device("cpu")


def plain_cost(batch: Batch, reduction: str) -> Tensor:
    losses = formula.chosen_loss(*torch_ops.terms(batch), batch.loss.of_probability)
    if reduction == "none":
        return losses
    return losses.sum() / plain_count(batch) if reduction == "mean" else losses.sum()


def plain_count(batch: Batch) -> Tensor | int:
    """What a mean divides by."""
    if batch.mask is None:
        count = batch.logits.numel()
        if isinstance(count, Tensor):  # under the JIT tracer
            return count + (count == 0)
        return max(count, 1) if isinstance(count, int) else torch.sym_max(count, 1)  # Dynamo 2.11 needs the first
    return batch.mask.expand(batch.logits.shape).sum().clamp(min=1)


def plain_slopes(batch: Batch) -> Tensor:
    if batch.loss.gamma is not None and torch.is_grad_enabled():
        # The focal slope divides by masses that may have underflowed, where its own derivative is 0 / 0.
        logits = batch.logits.view_as(batch.logits)
        return torch.autograd.grad(plain_cost(batch._replace(logits=logits), "sum"), logits, create_graph=True)[0]
    return formula.chosen_slope(*torch_ops.terms(batch), batch.loss.gamma, batch.loss.of_probability)


def is_ordinary_backward(upstream: Tensor) -> bool:
    """Whether nothing records, traces or batches this backward, so that the upstream is plain memory."""
    return not torch.is_grad_enabled() and not is_traced(upstream)


def is_last_use_by_one(upstream: Tensor) -> bool:
    """Whether this is a graph's last, ordinary backward with an upstream of 1, as seen without waiting for a device."""
    if torch.is_grad_enabled() or retains_graph() or is_traced() or not has_storage(upstream):
        return False
    return type(upstream) is Tensor and upstream.is_cpu and not upstream.dim() and upstream.item() == 1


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
