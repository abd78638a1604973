"""The fused head as an operator that `torch.compile` calls. Its own code would hold all the logits."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import require_memory
from . import fused
from .head import Head
from .many_labels import Sums, Wants, keeps_slopes


def operator_cost(head: Head) -> Tensor:
    return _operator(*head, list(fused.wanted_gradients(head)), fused.product_dtype(head))[0]


@torch.library.custom_op("torch_logcost::head_sums", mutates_args=())
def _operator(
    X: Tensor,
    w: Tensor,
    b: Tensor | None,
    y: Tensor,
    sample_weight: Tensor | None,
    pos_weight: Tensor | None,
    mask: Tensor | None,
    has_ids: bool,
    is_mean: bool,
    wants: list[bool],
    dtype: torch.dtype,
) -> list[Tensor]:
    """What `torch.compile` calls, and cannot look into: the cost, the scale, and the sums that are wanted."""
    require_memory(X, w, b, y, sample_weight, pos_weight, mask)
    head = Head(X, w, b, y, sample_weight, pos_weight, mask, has_ids, is_mean)
    cost, scale, sums = fused.find(head, Wants(*wants), dtype)
    found = [head.nan_if_faulty(each) for each in (cost, torch.as_tensor(scale, dtype=w.dtype, device=w.device))]
    return found + [each.to(w.dtype) for each in sums if each is not None]


def _sum_shapes(head: Head, wants: Wants) -> list[tuple[int, ...] | None]:
    (m, n), k = head.X.shape, head.labels
    if k == 1:
        return [(m,) if wants.X else None, (n + 1,) if wants.w or wants.b else None, None]
    in_X = (m, k if keeps_slopes(head) else n)
    return [shape if wanted else None for shape, wanted in zip((in_X, (k, n), (k,)), wants, strict=True)]


@_operator.register_fake
def _shapes(*arguments: Any) -> list[Tensor]:
    *fields, wants, _ = arguments
    head = Head(*fields)
    return [head.w.new_empty(shape) for shape in [(), (), *_sum_shapes(head, Wants(*wants))] if shape is not None]


def _save_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *fields, wants, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    fused.save(ctx, Head(*fields), Wants(*wants), *output[1:])


def _operator_backward(ctx: Any, upstreams: list[Tensor]) -> tuple[Tensor | None, ...]:
    head, (scale, *found) = fused.restore(ctx)
    if torch.is_grad_enabled():
        gradients = fused.differentiable_gradients(head, ctx.wants, upstreams[0])
    else:
        sums = Sums(*(None if shape is None else found.pop(0) for shape in _sum_shapes(head, ctx.wants)))
        gradients = fused.scaled_gradients(head, sums, ctx.wants, upstreams[0] * scale, _spread_operator)
    return *gradients, *[None] * 8


_operator.register_autograd(_operator_backward, setup_context=_save_operator)
_spread_operator = torch.library.custom_op("torch_logcost::spread", fused.spread, mutates_args=())
_spread_operator.register_fake(lambda slopes, w: slopes @ w)
