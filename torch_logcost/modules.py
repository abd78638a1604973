"""The `nn.Module` forms: the logistic unit and the loss."""

from typing import Any

import torch
from torch import Tensor, nn

from ._arrays import Matrix, Vector, as_tensor, is_frame, refuse_other_indexes
from ._checks import check_options
from .costs.bce import bce_cost
from .costs.head import linear_logits
from .costs.label_ids import LabelIds
from .costs.logistic import check_features, logistic_cost
from .tabular.schema import Schema

# Symbolic tracing keeps each as one call, as it keeps torch's own functions.
torch.fx.wrap("bce_cost")
torch.fx.wrap("_logits_or_cost")


def _logits_or_cost(X: Matrix, y: Matrix | LabelIds | None, w: Tensor, b: Tensor | None, **options: Any) -> Tensor:
    if y is not None:
        return logistic_cost(X, y, w, b, **options)
    X = as_tensor("X", X)
    check_features(X, w)
    return linear_logits(X, w, b)


def _cost_of_logits(logits: Tensor, y: Any, **options: Any) -> Tensor:
    """`logistic_cost`'s options and forms of y, through a layer that changes nothing."""
    if logits.dim() == 1:
        return logistic_cost(logits[:, None], y, logits.new_ones(1), **options)
    return logistic_cost(logits, y, torch.eye(logits.shape[1]).to(logits), **options)


class LogisticUnit(nn.Module):
    """z = w·x + b, and ŷ = σ(z): a neural network with no hidden layer.

    A unit that was fitted to a data frame, or loaded, also takes a frame by its columns' names, and has
    `feature_names` and `positive_class`.

    Args:
        in_features: n, the size of x.
        out_features: k, for k labels; the `state_dict` and initial values are then `nn.Linear`'s. Without it there is
            one label, a weight of shape (n,) and a scalar bias.
        bias: whether there is a b.
        device, dtype: of the parameters.

    >>> unit, X = LogisticUnit(3), torch.randn(5, 3)
    >>> unit(X).shape
    torch.Size([5])
    >>> unit.cost(X, torch.tensor([1, 0, 0, 1, 1])).backward()
    """

    schema: Schema | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        labels = () if out_features is None else (out_features,)
        self.weight = nn.Parameter(torch.empty((*labels, in_features), device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(labels, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    @classmethod
    def from_parameters(cls, weight: Tensor, bias: Tensor | None = None) -> "LogisticUnit":
        """Makes a unit without drawing random numbers.

        Args:
            weight: (n,), or (k, n) for k labels.
            bias: () or (k,), or None for no bias.

        Returns:
            A unit whose parameters share these tensors' memory.
        """
        unit = cls.__new__(cls)
        nn.Module.__init__(unit)
        unit.in_features, unit.out_features = weight.shape[-1], len(weight) if weight.dim() == 2 else None
        unit.weight, unit.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
        return unit

    def with_schema(self, schema: Schema) -> "LogisticUnit":
        self.schema, self.feature_names, self.positive_class = schema, schema.feature_names, schema.classes.positive
        return self

    def reset_parameters(self) -> None:
        bound = max(self.in_features, 1) ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self,
        X: Matrix,
        y: Matrix | LabelIds | None = None,
        sample_weight: Vector | None = None,  # not keyword-only: ONNX's TorchScript exporter passes all by position
        pos_weight: Vector | None = None,
        mask: Vector | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """The logits; or, given y, the cost, for wrappers such as DDP and FSDP that see only `forward`.

        Args:
            X: (..., n): a tensor, a NumPy array, a sparse matrix or a data frame.
            y, sample_weight, pos_weight, mask, reduction: as for `cost`.

        Returns:
            Logits of shape (...,), or (..., k); or what `cost` gives.
        """
        offset = self._offset(X, is_needed=y is not None)
        if self.schema is not None or not isinstance(X, Tensor):
            X, y, sample_weight = self._encoded(X, y, sample_weight)
        options = {"sample_weight": sample_weight, "pos_weight": pos_weight, "mask": mask, "reduction": reduction}
        if offset is None:
            return _logits_or_cost(X, y, self.weight, self.bias, **options)
        logits = _logits_or_cost(X, None, self.weight, self.bias)
        logits = logits + (offset if self.out_features is None else offset[:, None]).to(logits)
        return logits if y is None else _cost_of_logits(logits, y, **options)

    def cost(
        self,
        X: Matrix,
        y: Matrix | LabelIds,
        *,
        sample_weight: Vector | None = None,
        pos_weight: Vector | None = None,
        mask: Vector | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """`logistic_cost` with this unit's parameters, which never holds all the logits.

        Args:
            X: as for `forward`.
            y: targets in [0, 1], in the logits' shape; for k labels also a sparse matrix or `LabelIds`.
            sample_weight: (...,), not negative; how much each row counts.
            pos_weight: a number, or broadcast to the logits; multiplies the positive side of each loss.
            mask: bool or integer, broadcast to the logits. Where it is 0 an element counts nowhere.
            reduction: "mean" or "sum".

        Returns:
            J, a scalar.
        """
        if y is None:
            raise TypeError("y must hold the labels, but is None")
        return LogisticUnit.forward(self, X, y, sample_weight, pos_weight, mask, reduction)

    def predict_proba(self, X: Matrix) -> Tensor:
        """ŷ = σ(z).

        Args:
            X: as for `forward`.

        Returns:
            The probabilities, with a gradient only if X is a tensor, so that other results go straight into NumPy.
        """
        self._offset(X, is_needed=True)
        logits = self(X)
        return torch.sigmoid(logits if isinstance(X, Tensor) else logits.detach())

    def predict(self, X: Matrix) -> Tensor:
        """The likelier class.

        Args:
            X: as for `forward`.

        Returns:
            1 where the probability is over a half, else 0, in the logits' dtype. NaN stays NaN.
        """
        self._offset(X, is_needed=True)
        with torch.no_grad():
            logits = self(X)
            return torch.where(logits.isnan(), logits, logits > 0)

    def _offset(self, X: Any, is_needed: bool) -> Tensor | None:
        """A frame's column, for a unit that was fitted with an offset. A matrix has none, and gives w·x + b alone."""
        if self.schema is None or self.schema.offset is None:
            return None
        if is_frame(X) and (
            self.schema.positions is None or self.schema.offset in getattr(X, "column_names", X.columns)
        ):
            from .tabular.frames import split_offset

            return as_tensor("offset", split_offset(X, self.schema.offset)[2])
        if is_needed:
            raise ValueError("this unit was fitted with an offset, which this X lacks; its logits are unit(X) + offset")
        return None

    def _encoded(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """A frame's columns and the classes' names as the numbers that the unit was fitted to, on its device."""
        if isinstance(X, torch.fx.Proxy):
            return X, y, sample_weight
        if not isinstance(X, Tensor):
            refuse_other_indexes(X=X, y=y, sample_weight=sample_weight)
        if self.schema is not None and self.out_features is None and not isinstance(y, Tensor | LabelIds | None):
            from .tabular.frames import apply_classes

            y = apply_classes(y, self.schema.classes, is_frame(X))
        if self.schema is not None and is_frame(X):
            from .tabular.frames import apply_encoder

            X = apply_encoder(X, self.schema)
        X, y, sample_weight = (
            each if isinstance(each, Tensor | LabelIds | None) else as_tensor(name, each).to(self.weight.device)
            for name, each in (("X", X), ("y", y), ("sample_weight", sample_weight))
        )
        return X, y, sample_weight

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class BCECostLoss(nn.BCEWithLogitsLoss):
    """`nn.BCEWithLogitsLoss`, computed by `bce_cost`.

    Args:
        weight: multiplies each loss; broadcast to the input's shape.
        reduction: "mean" over the unmasked elements, "sum" or "none".
        pos_weight: multiplies the positive side of each loss; a number, or broadcast like `weight`.
        label_smoothing: s, which turns each target y into y·(1 − s) + s / 2.

    >>> BCECostLoss(pos_weight=2.0)(torch.zeros(2), torch.tensor([1, 0]))
    tensor(1.0397)
    """

    weight: Tensor | None
    pos_weight: Tensor | float | None  # type: ignore[assignment]

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        pos_weight: Tensor | float | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        check_options(reduction, label_smoothing)
        super().__init__(reduction=reduction)
        self.label_smoothing = label_smoothing
        for name, value in (("weight", weight), ("pos_weight", pos_weight)):
            if not isinstance(value, Tensor | None):
                delattr(self, name)  # a number is no buffer
            setattr(self, name, value)

    def forward(self, input: Tensor, target: Tensor | float, mask: Tensor | None = None) -> Tensor:
        """`bce_cost` with this module's options.

        Args:
            input: logits of any shape.
            target: a number, or the same shape; in [0, 1].
            mask: bool or integer, broadcast to the input's shape. Where it is 0 an element counts nowhere.

        Returns:
            The losses, or their sum or mean.
        """
        return bce_cost(
            input,
            target,
            self.weight,
            reduction=self.reduction,
            pos_weight=self.pos_weight,
            mask=mask,
            label_smoothing=self.label_smoothing,
        )
