"""The cost J(w, b) of a linear model: the function that users call, its checks, and its choice of route."""

from typing import Any

import torch
from torch import Tensor

from .._arrays import Matrix, Vector, as_tensor
from .._checks import NUMBER, check_tensor, checked_mask, checked_pos_weight, refuse
from .._sparse import as_csr
from ..kernels import is_traced
from ..kernels.contract import working_dtype
from .compiled import WORTH_A_CALL, may_call_operator
from .compiled_head import operator_cost
from .fused import fused_cost, product_dtype
from .head import Head, composed_cost
from .label_ids import LabelIds

# Entries in X and the logits together. Fusing costs 30 to 100 µs a call; over 13 shapes it drew level about here.
SMALL_HEAD = 2**17


def logistic_cost(
    X: Matrix,
    y: Matrix | LabelIds,
    w: Vector,
    b: Vector | None = None,
    *,
    sample_weight: Vector | None = None,
    pos_weight: Vector | None = None,
    mask: Vector | None = None,
    reduction: str = "mean",
) -> Tensor:
    """J(w, b) = `bce_cost(X @ w.T + b, y)`, reading X once and never holding all the logits.

    Args:
        X: (..., n) features: a tensor or NumPy array, or an (m, n) torch or SciPy sparse matrix.
        y: (...,) targets in [0, 1]. For k labels, (..., k): dense, a sparse matrix of the positives, or `LabelIds`.
        w: (n,), or (k, n) for k labels.
        b: a number or a one-element tensor, or (k,) for k labels.
        sample_weight: (...,), not negative. Whole numbers repeat rows, and a row of weight 0 may hold anything.
        pos_weight: a number, or broadcast to the logits: it multiplies the positive side of each loss.
        mask: bool or integer, broadcast to the logits. Where it is 0 an element counts nowhere.
        reduction: "mean" over the unmasked elements, each counted by its row's weight; or "sum".

    Returns:
        A scalar in the wider of X's and w's dtypes, and at least float32.

    >>> logistic_cost(torch.eye(2), torch.tensor([1, 0]), torch.tensor([2.0, -2.0]), 0.0)
    tensor(0.1269)
    """
    head = _checked(X, y, w, b, sample_weight, pos_weight, mask, reduction)
    X, w, b, y, sample_weight, pos_weight, mask, _, _ = head
    tensors = X, w, b, y, sample_weight, pos_weight, mask
    if is_traced(*tensors):
        is_fused = may_call_operator(*tensors) and _can_fuse(head) and not _is_small(head, WORTH_A_CALL)
        return operator_cost(head) if is_fused else composed_cost(head)
    for fault in head.faults() if X.is_cpu else ():
        refuse(*fault)
    is_plain = head.labels > 1 and X.dtype == w.dtype and sample_weight is mask is None
    if (is_plain and _is_small(head, SMALL_HEAD)) or not _can_fuse(head):
        return composed_cost(head)
    if not X.layout is y.layout is torch.strided:
        head = head._replace(X=as_csr(X), y=as_csr(y) if head.labels > 1 else y.to_dense())
    return fused_cost(head)


def _can_fuse(head: Head) -> bool:
    """The fused cost has gradients in w, b and a dense X alone."""
    others = head.y, head.sample_weight, head.pos_weight, None if head.X.layout is torch.strided else head.X
    return not (torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in others))


def _is_small(head: Head, entries: int) -> bool:
    """Never in float16, whose range only the tiles make up for."""
    rows, columns = head.X.shape
    return rows * (columns + head.labels) <= entries and product_dtype(head) is not torch.float16


def check_features(X: Tensor, w: Tensor) -> None:
    if not torch.jit.is_tracing() and (X.dim() == 0 or X.shape[-1] != w.shape[-1]):
        raise ValueError(
            f"X has shape {tuple(X.shape)}, but the weights expect {w.shape[-1]} features in its last dimension"
        )


def _checked(X: Any, y: Any, w: Any, b: Any, sample_weight: Any, pos_weight: Any, mask: Any, reduction: str) -> Head:
    if reduction not in ("mean", "sum"):
        advice = "for each element's loss, give the logits to bce_cost"
        raise ValueError(f"reduction must be 'mean' or 'sum', but is {reduction!r}; {advice}")
    has_ids = isinstance(y, LabelIds)
    X, y, w = as_tensor("X", X), as_tensor("y", y.ids if has_ids else y), as_tensor("w", w)
    check_tensor("X", X)
    device = X.device
    check_tensor("y", y, device)
    check_tensor("w", w, device)
    if w.dim() not in (1, 2):
        raise ValueError(f"w must have shape (n,) or (k, n), but has {tuple(w.shape)}")
    check_features(X, w)
    *rows, _ = X.shape
    *labels, _ = w.shape
    shape = (*rows, *labels)
    if has_ids:
        y = _checked_ids(y, rows, w)
    elif y.shape != shape:
        raise ValueError(
            f"y has shape {tuple(y.shape)}, but X {tuple(X.shape)} and w {tuple(w.shape)} call for {shape}"
        )
    dtype = working_dtype(X.dtype if X.dtype is w.dtype else torch.promote_types(X.dtype, w.dtype))
    w = w if w.dtype is dtype else w.to(dtype)
    if b is not None:
        b = _checked_bias(b, w, tuple(labels))
    if sample_weight is not None:
        sample_weight = as_tensor("sample_weight", sample_weight)
        check_tensor("sample_weight", sample_weight, device)
        if sample_weight.shape != tuple(rows):
            raise ValueError(f"sample_weight has shape {tuple(sample_weight.shape)}, but X's rows have {tuple(rows)}")
        sample_weight = sample_weight.reshape(-1).to(dtype)
    if pos_weight is not None:
        pos_weight = pos_weight if isinstance(pos_weight, NUMBER) else as_tensor("pos_weight", pos_weight)
        pos_weight = _by_row(checked_pos_weight(pos_weight, shape, w), rows, len(shape))
    if mask is not None:
        mask = _by_row(checked_mask(as_tensor("mask", mask), shape, device), rows, len(shape))
    if len(rows) != 1:
        X, y = _flat_rows(X, len(rows)), _flat_rows(y, len(rows))
    return Head(X, w, b, y, sample_weight, pos_weight, mask, has_ids, reduction == "mean")


def _checked_ids(ids: Tensor, rows: list[int], w: Tensor) -> Tensor:
    if w.dim() != 2:
        raise ValueError(f"LabelIds needs w of shape (k, n), but w has {tuple(w.shape)}")
    if ids.dtype.is_floating_point or ids.dtype == torch.bool or ids.layout != torch.strided:
        raise TypeError(f"LabelIds takes a dense tensor of integers, but got {ids.dtype} in {ids.layout}")
    if ids.dim() > len(rows) + 1 or ids.shape[: len(rows)] != tuple(rows):
        raise ValueError(f"LabelIds has shape {tuple(ids.shape)}, but X's rows have {tuple(rows)}")
    return (ids if ids.dim() > len(rows) else ids[..., None]).long()


def _checked_bias(b: Any, w: Tensor, labels: tuple[int, ...]) -> Tensor:
    b = w.new_full(labels, b) if not isinstance(b, Tensor) and isinstance(b, NUMBER) else as_tensor("b", b)
    check_tensor("b", b, w.device)
    if b.shape != labels:
        if b.numel() != 1:
            raise ValueError(f"b has shape {tuple(b.shape)}, but w {tuple(w.shape)} calls for {labels}")
        b = b.reshape(()).expand(labels)
    return b if b.dtype is w.dtype else b.to(w.dtype)


def _by_row(values: Tensor, rows: list[int], dims: int) -> Tensor:
    """Values that broadcast to the logits, with the rows' dimensions as one, of size 1 if they are all alike."""
    values = values[(None,) * (dims - values.dim())]
    if len(rows) > 1 and any(size != 1 for size in values.shape[: len(rows)]):
        values = values.expand(*rows, *values.shape[len(rows) :])
    return _flat_rows(values, len(rows))


def _flat_rows(values: Tensor, dims: int) -> Tensor:
    return values.flatten(0, dims - 1) if dims else values[None]
