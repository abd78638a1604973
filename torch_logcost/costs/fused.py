"""A head's cost without its logits. Forward finds the gradients too, while X is in cache; backward scales them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays import require_memory
from .._checks import explain_nan
from .._torch_internals import direct_apply, retains_graph
from ..kernels import backend_for, torch_ops
from ..kernels.contract import Labels
from ..kernels.layout import with_huge_pages
from .head import Head, composed_cost
from .many_labels import Sums, Wants, keeps_slopes, many_label_sums
from .reduction import as_scalar, is_ordinary_backward


class Found(NamedTuple):
    cost: Tensor
    scale: Tensor | float  # what the sums still lack of the reduction's factor
    sums: Sums


def fused_cost(head: Head) -> Tensor:
    return _record(head.X, head.w, head.b, head, wanted_gradients(head), product_dtype(head))


def wanted_gradients(head: Head) -> Wants:
    if not torch.is_grad_enabled():
        return Wants(False, False, False)
    return Wants(head.X.requires_grad, head.w.requires_grad, head.b is not None and head.b.requires_grad)


def product_dtype(head: Head) -> torch.dtype:
    """Under autocast, many labels' products take its dtype, as nn.Linear's would."""
    X, w = head.X, head.w
    may_narrow = w.dim() == 2 and w.dtype == torch.float32 and X.layout == torch.strided
    return (
        torch.get_autocast_dtype(X.device.type) if may_narrow and torch.is_autocast_enabled(X.device.type) else w.dtype
    )


def find(head: Head, wants: Wants, dtype: torch.dtype) -> Found:
    weights = head.row_weights(_kept_labels(head))
    weight_sum: Any = 1
    if head.is_mean:
        weight_sum = head.X.shape[0] * head.labels if weights is None else backend_for(weights).add_up(weights)
    scale = 1 / (weight_sum + (weight_sum == 0))
    if not head.X.is_cpu:
        scale = head.nan_if_faulty(scale)
    if head.labels == 1:
        total, sums = _one_label_sums(head, weights, wants)
    else:
        total, sums = many_label_sums(head, None if weights is None else weights == 0, scale, wants, dtype)
    return Found(as_scalar(total * scale, head.w.dtype), scale if head.labels == 1 else 1.0, sums)


def _kept_labels(head: Head) -> Tensor | None:
    """A few rows at a time, since torch would copy the whole mask to add it up."""
    if head.mask is None or head.mask.dim() == 1:
        return None if head.mask is None else head.mask.bool()
    (m, k), rows = head.mask.shape, max(1, torch_ops.chunk_entries(head.mask.device) // max(1, head.mask.shape[1]))
    kept, buffer = (head.mask.new_empty(shape, dtype=torch.int32) for shape in ((m,), (min(rows, m), k)))
    for part, out in zip(head.mask.split(rows), kept.split(rows), strict=True):
        torch.sum(buffer[: len(part)].copy_(part.bool()), 1, dtype=torch.int32, out=out)
    return kept


def _one_label_sums(head: Head, weights: Tensor | None, wants: Wants) -> tuple[Any, Sums]:
    X, w, b, y, pos_weight = head.X, head.w, head.b, head.dense_targets(), head.pos_weight
    if w.dim() == 2:
        w, y = w[0], y[:, 0]
    labels = Labels(y, weights, None if pos_weight is None else pos_weight.reshape(-1).expand(len(y)))
    slopes = w.new_empty(X.shape[0]) if wants.X else None
    total, gradient = backend_for(X).linear(X, labels, w, 0.0 if b is None else b, None, slopes, wants.w or wants.b)
    return total, Sums(slopes, gradient, None)


def scaled_gradients(
    head: Head, sums: Sums, wants: Wants, factor: Any, product: Any, in_place: bool = False
) -> list[Any]:
    """In X, w and b. Autograd casts each to its input's dtype."""
    w, (in_X, in_w, in_b) = head.w, sums
    is_final = in_place and type(factor) is float and factor == 1

    def scaled(each: Tensor | None) -> Tensor | None:
        return each if each is None or is_final else each.mul_(factor) if in_place else each * factor

    if in_X is not None and keeps_slopes(head):
        slopes, rows = (in_X, w) if head.labels > 1 else (in_X[:, None], w.reshape(1, -1))
        in_X = product(slopes, rows if is_final else rows * factor)
    else:
        in_X = scaled(in_X)
    in_w, in_b = scaled(in_w), scaled(in_b)
    if in_w is not None and head.labels == 1:
        in_w, in_b = (in_w[:-1], in_w[-1]) if w.dim() == 1 else (in_w[None, :-1], in_w[-1:])
    return [in_X, in_w if wants.w else None, in_b if wants.b else None]


def differentiable_gradients(head: Head, wants: Wants, upstream: Tensor) -> list[Tensor | None]:
    """The saved sums are constants, whose own derivative would be a silent zero."""
    # Views, so that X and w count apart even where one was computed from the other.
    views = {name: getattr(head, name).view_as(getattr(head, name)) for name in Wants._fields if getattr(wants, name)}
    found = torch.autograd.grad(composed_cost(head._replace(**views)), [*views.values()], create_graph=True)
    gradients = {name: gradient * upstream for name, gradient in zip(views, found, strict=True)}
    return [gradients.get(name) for name in Wants._fields]


def spread(slopes: Tensor, w: Tensor) -> Tensor:
    """slopes @ w, which is as large as X."""
    out = with_huge_pages(w.new_empty(len(slopes), w.shape[1]))
    torch.mul(slopes, w, out=out) if len(w) == 1 else backend_for(out).matmul(slopes, w, out, None)
    return out


def save(ctx: Any, head: Head, wants: Wants, *more: Tensor | None) -> None:
    *tensors, has_ids, is_mean = head
    ctx.save_for_backward(*tensors, *more)
    ctx.flags, ctx.wants = (has_ids, is_mean), wants


def restore(ctx: Any) -> tuple[Head, list[Any]]:
    saved, count = ctx.saved_tensors, len(Head._fields) - len(ctx.flags)
    return Head._make((*saved[:count], *ctx.flags)), saved[count:]


class _FusedCost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, X: Tensor, w: Tensor, b: Any, head: Head, wants: Wants, dtype: torch.dtype) -> Tensor:
        cost, ctx.scale, sums = find(head, wants, dtype)
        if X.is_cpu and not head.has_ids and math.isnan(cost.item()):
            _explain_nan(head)
        save(ctx, head, wants, *sums)
        return cost

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        head, sums = restore(ctx)
        if torch.is_grad_enabled():
            return *differentiable_gradients(head, ctx.wants, upstream), None, None, None
        is_ordinary = is_ordinary_backward(upstream)
        factor = (upstream.item() if is_ordinary and upstream.is_cpu else upstream) * ctx.scale
        if ctx.wants.X and is_ordinary:
            require_memory(head.w)
        product, in_place = (spread, not retains_graph()) if is_ordinary else (torch.mm, False)
        return *scaled_gradients(head, Sums(*sums), ctx.wants, factor, product, in_place), None, None, None


_record = direct_apply(_FusedCost)


def _explain_nan(head: Head) -> None:
    y, weight = head.y, head.sample_weight
    if y.layout != torch.strided and not ((y.values() < 0) | (y.values() > 1)).any():
        return  # it is not made dense for nothing
    weight = weight if weight is None or head.w.dim() == 1 else weight[:, None]
    explain_nan(head.dense_targets(), head.w.dtype, head.mask, weight)
