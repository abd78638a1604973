"""A linear layer with its loss: the checked arguments, and their cost from whole logits in torch ops."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._sparse import as_csr, sparse_times, without_junk
from ..kernels.contract import Batch
from .bce import batch_cost


class Head(NamedTuple):
    """One row for each example. w, b and `sample_weight` are in the working dtype."""

    X: Tensor  # (m, n)
    w: Tensor  # (n,) or (k, n)
    b: Tensor | None
    y: Tensor  # the logits' shape, dense or sparse; or label ids, (m, p)
    sample_weight: Tensor | None  # (m,)
    pos_weight: Tensor | None  # like the mask, it broadcasts to the logits and has as many dimensions
    mask: Tensor | None
    has_ids: bool
    is_mean: bool

    @property
    def labels(self) -> int:
        return self.w.shape[0] if self.w.dim() == 2 else 1

    def dense_targets(self) -> Tensor:
        if not self.has_ids:
            return self.y if self.y.layout == torch.strided else self.y.to_dense()
        blank = self.y.new_zeros((self.y.shape[0], self.labels + 2), dtype=torch.bool)
        return blank.scatter(1, self.y.clamp(-1, self.labels) + 1, True)[:, 1:-1]

    def row_weights(self, kept: Tensor | None) -> Tensor | None:
        """Each row's weight in all, from the count of its labels that the mask keeps. None if every row's is k."""
        if kept is None:
            return None if self.sample_weight is None else self.sample_weight * self.labels
        kept = kept.expand(self.X.shape[0]) * (self.labels if self.w.dim() == 2 and self.mask.shape[1] == 1 else 1)  # type: ignore[union-attr]
        return kept if self.sample_weight is None else self.sample_weight * kept

    def faults(self) -> list[tuple[str, Tensor, Tensor, str]]:
        """For each rule that no kernel checks: the argument's name, its values, which break the rule, and the rule."""
        found = []
        if self.sample_weight is not None:
            found.append(("sample_weight", self.sample_weight, self.sample_weight < 0, "not be negative"))
        if self.has_ids:
            rule = f"lie in [0, {self.labels}), or be −1 for padding"
            is_bad = (self.y < -1) | (self.y >= self.labels)
            for counted in (self.sample_weight, None if self.mask is None else self.mask.any(1)):
                is_bad = is_bad if counted is None else is_bad & (counted[:, None] != 0)
            found.append(("ids", self.y, is_bad, rule))
        return found

    def nan_if_faulty(self, value: Any) -> Any:
        """For where an error cannot be raised. As a factor, it spoils the gradient too."""
        for _, _, is_bad, _ in self.faults():
            value = value * self.w.new_ones(()).masked_fill(is_bad.any(), torch.nan)
        return value


def linear_logits(X: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
    """X @ w.T + b in the wider of their dtypes, in torch ops."""
    if X.dtype != w.dtype:
        dtype = torch.promote_types(X.dtype, w.dtype)
        X, w, b = X.to(dtype), w.to(dtype), None if b is None else b.to(dtype)
    if X.layout != torch.strided:
        logits = sparse_times(X, w.t()) if w.dim() == 2 else sparse_times(X, w[:, None])[:, 0]
    elif w.dim() == 2:
        return torch.nn.functional.linear(X, w, b)
    else:
        logits = X @ w
    return logits if b is None else logits + b


def composed_cost(head: Head) -> Tensor:
    """It holds all the logits, and can be differentiated in every way."""
    X, w, b, _, weight, pos_weight, mask, _, is_mean = head
    mask = None if mask is None else mask.bool()
    weights = head.row_weights(mask if mask is None or w.dim() == 1 else mask.sum(1))
    if weights is None:
        batch = Batch(linear_logits(X, w, b), head.dense_targets(), None, pos_weight)
        return head.nan_if_faulty(batch_cost(batch, "mean" if is_mean else "sum"))
    # The gradient in a weight of 0 is its row's loss.
    X = without_junk(as_csr(X), weights == 0, keeps_finite=weight is not None and weight.requires_grad)
    if weight is not None and w.dim() == 2:
        weight = weight[:, None]
    total = batch_cost(Batch(linear_logits(X, w, b), head.dense_targets(), weight, pos_weight, mask), "sum")
    weight_sum = weights.sum() if is_mean else 1
    return head.nan_if_faulty(total / (weight_sum + (weight_sum == 0)))
