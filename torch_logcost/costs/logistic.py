"""The cost J(w, b) of a linear model, fused with its gradient."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._arrays import Matrix, Vector, as_csr, as_tensor
from .._checks import check_tensor, explain_nan, refuse
from .._torch_internals import direct_apply
from ..kernels import backend_for, is_traced
from ..kernels.contract import Batch, working_dtype
from ..kernels.layout import with_huge_pages
from .bce import bce_cost
from .many_labels import many_label_sums
from .reduction import as_scalar, is_ordinary_backward, plain_slopes

FEW_LOGITS = 2**16  # up to here a many-label head gains nothing from tiles


def logistic_cost(
    X: Matrix, y: Matrix, w: Vector, b: Vector | None = None, *, sample_weight: Vector | None = None
) -> Tensor:
    """J(w, b) = `bce_cost(X @ w.T + b, y)`, reading X once and never holding all the logits.

    Args:
        X: (..., n) features: a tensor or NumPy array, or an (m, n) torch or SciPy sparse matrix.
        y: (...,) targets in [0, 1]. For k labels, (..., k): dense, or a sparse matrix of the positives.
        w: (n,), or (k, n) for k labels. The result has the wider of X's and w's dtypes, and at least float32.
        b: a number or a one-element tensor, or (k,) for k labels.
        sample_weight: (...,), not negative. The cost divides by its sum, so whole numbers repeat rows.
    """
    return _cost(*_checked(X, y, w, b, sample_weight))


def _cost(X: Tensor, y: Tensor, w: Tensor, b: Tensor | None, sample_weight: Tensor | None) -> Tensor:
    unfused = y.requires_grad or (sample_weight is not None and sample_weight.requires_grad)
    unfused = unfused or (w.dim() == 2 and y.numel() <= FEW_LOGITS and X.dtype == w.dtype and sample_weight is None)
    if is_traced(X, y, w, b, sample_weight) or unfused or (X.requires_grad and X.layout != torch.strided):
        return _composed_cost(X, y, w, b, sample_weight)
    if sample_weight is not None and sample_weight.is_cpu and len(sample_weight) and sample_weight.min() < 0:
        refuse("sample_weight", sample_weight, sample_weight < 0, "not be negative")
    return _record(as_csr(X), y, w, b, sample_weight, torch.is_grad_enabled())


def linear_logits(X: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
    """X @ w.T + b in the wider of their dtypes, in torch ops."""
    if X.dtype != w.dtype:
        dtype = torch.promote_types(X.dtype, w.dtype)
        X, w, b = X.to(dtype), w.to(dtype), None if b is None else b.to(dtype)
    if X.layout != torch.strided:
        logits = torch.sparse.mm(X, w.t()) if w.dim() == 2 else torch.sparse.mm(X, w[:, None])[:, 0]
    elif w.dim() == 2:
        return torch.nn.functional.linear(X, w, b)
    elif X.dim() == 2 and b is not None and X.shape[0] > 0:  # with no rows, addmv gives b's shape
        return torch.addmv(b, X, w)
    else:
        logits = X @ w
    return logits if b is None else logits + b


def check_features(X: Tensor, w: Tensor) -> None:
    if X.dim() == 0 or X.shape[-1] != w.shape[-1]:
        raise ValueError(
            f"X has shape {tuple(X.shape)}, but the weights expect {w.shape[-1]} features in its last dimension"
        )


def _checked(X: Any, y: Any, w: Any, b: Any, sample_weight: Any) -> tuple[Tensor, Tensor, Tensor, Any, Any]:
    """Tensors that agree, with one row for each example, and w, b and the weights in the working dtype."""
    X, y, w = as_tensor("X", X), as_tensor("y", y), as_tensor("w", w)
    check_tensor("X", X)
    device, rows, labels = X.device, X.shape[:-1], w.shape[:-1]
    check_tensor("y", y, device)
    check_tensor("w", w, device)
    if w.dim() not in (1, 2):
        raise ValueError(f"w must have shape (n,) or (k, n), but has {tuple(w.shape)}")
    check_features(X, w)
    if y.shape != rows + labels:
        raise ValueError(
            f"y has shape {tuple(y.shape)}, "
            f"but X {tuple(X.shape)} and w {tuple(w.shape)} call for {tuple(rows + labels)}"
        )
    dtype = working_dtype(torch.promote_types(X.dtype, w.dtype))
    if b is not None:
        b = w.new_full(labels, b, dtype=dtype) if isinstance(b, Real) else as_tensor("b", b)  # type: ignore[arg-type]
        check_tensor("b", b, device)
        if b.shape != labels:
            if b.numel() != 1:
                raise ValueError(f"b has shape {tuple(b.shape)}, but w {tuple(w.shape)} calls for {tuple(labels)}")
            b = b.reshape(()).expand(labels)
        b = b if b.dtype == dtype else b.to(dtype)
    if sample_weight is not None:
        sample_weight = as_tensor("sample_weight", sample_weight)
        check_tensor("sample_weight", sample_weight, device)
        if sample_weight.shape != rows:
            raise ValueError(f"sample_weight has shape {tuple(sample_weight.shape)}, but X's rows have {tuple(rows)}")
        sample_weight = sample_weight.reshape(-1).to(dtype)
    if not labels and y.layout != torch.strided:
        y = y.to_dense()
    if len(rows) != 1:
        X, y = X.reshape(rows.numel(), X.shape[-1]), y.reshape(rows.numel(), *labels)
    return X, y, w if w.dtype == dtype else w.to(dtype), b, sample_weight


def _per_row(sample_weight: Tensor | None, w: Tensor) -> Tensor | None:
    return sample_weight[:, None] if sample_weight is not None and w.dim() == 2 else sample_weight


def _dense(y: Tensor) -> Tensor:
    return y if y.layout == torch.strided else y.to_dense()


def _composed_cost(X: Tensor, y: Tensor, w: Tensor, b: Tensor | None, sample_weight: Tensor | None) -> Tensor:
    if sample_weight is not None:
        mean = torch.where(sample_weight < 0, torch.nan, sample_weight).mean()
        sample_weight = sample_weight / (mean + (mean == 0))
    return bce_cost(linear_logits(X, w, b), _dense(y), _per_row(sample_weight, w))


class _LogisticCost(torch.autograd.Function):
    """Forward finds the gradients too, while each block of X is in cache; backward only scales them."""

    @staticmethod
    def forward(ctx: Any, X: Tensor, y: Tensor, w: Tensor, b: Any, sample_weight: Any, recording: bool) -> Tensor:
        wants_X, _, wants_w, wants_b = ctx.needs_input_grad[:4] if recording else [False] * 4
        backend = backend_for(X)
        mass: Any = X.shape[0]
        if sample_weight is not None:
            mass = backend.add_up(sample_weight if X.is_cpu else sample_weight.where(sample_weight >= 0, torch.nan))
        if w.dim() == 2:
            mass = mass * len(w)
            total, *ctx.sums = many_label_sums(X, y, w, b, sample_weight, wants_X, wants_w, wants_b)
        else:
            slopes = w.new_empty(X.shape[0]) if wants_X else None
            total, gradient = backend.linear(
                X, y, sample_weight, w, 0.0 if b is None else b, None, slopes, wants_w or wants_b
            )
            ctx.sums = slopes, gradient
            explain_nan(total, y, w.dtype)
        ctx.save_for_backward(X, y, w, b, sample_weight)
        ctx.scale = 1 / (mass + (mass == 0))
        return as_scalar(total * ctx.scale, w.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        X, y, w, b, sample_weight = ctx.saved_tensors
        wants_X, _, wants_w, wants_b = ctx.needs_input_grad[:4]
        is_number = upstream.is_cpu and is_ordinary_backward(upstream)
        factor = (upstream.item() if is_number else upstream) * ctx.scale
        gradients: list[Any]
        if torch.is_grad_enabled():  # the saved sums are constants, whose own derivative would be a silent zero
            batch = Batch(linear_logits(X, w, b), _dense(y), _per_row(sample_weight, w))
            slopes = plain_slopes(batch) * factor
            by_label = slopes if w.dim() == 2 else slopes[:, None]
            gradients = [
                by_label @ w.reshape(-1, w.shape[-1]) if wants_X else None,
                linear_logits(X.t(), by_label.t(), None).t().reshape(w.shape) if wants_w else None,
                slopes.sum(0),
            ]
        elif w.dim() == 2:
            gradients = [None if sums is None else sums * factor for sums in ctx.sums]
        else:
            slopes, gradient = ctx.sums
            gradients = [_outer(slopes, w * factor, is_number) if wants_X else None, None, None]
            if gradient is not None:
                gradient = gradient * factor  # autograd casts it to each parameter's dtype
                gradients[1:] = gradient[:-1], gradient[-1]
        return (gradients[0], None, gradients[1] if wants_w else None, gradients[2] if wants_b else None, None, None)


def _outer(slopes: Tensor, w: Tensor, in_place: bool) -> Tensor:
    return torch.outer(slopes, w, out=with_huge_pages(w.new_empty(len(slopes), len(w))) if in_place else None)


_record = direct_apply(_LogisticCost)
