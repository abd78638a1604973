"""The `nn.Module` forms: the logistic unit and the loss."""

import torch
from torch import Tensor, nn

from ._arrays import Matrix, Vector, as_tensor, is_frame, refuse_other_indexes
from ._checks import check_options
from .costs.bce import bce_cost
from .costs.logistic import check_features, linear_logits, logistic_cost
from .tabular.schema import Schema

torch.fx.wrap("bce_cost")  # symbolic tracing keeps it as one call, as it keeps torch's loss


class LogisticUnit(nn.Module):
    """z = w·x + b, and ŷ = σ(z): a neural network with no hidden layer.

    One unit has a weight of shape (in_features,) and a scalar bias, and gives logits of shape (...,).
    With `out_features=k` it gives (..., k), and has `nn.Linear`'s `state_dict` and initial values.
    X may be a tensor, a NumPy array or a sparse matrix. A unit that was fitted to a data frame, or loaded,
    also takes a frame by its columns' names, and has `feature_names` and `positive_class`.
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
        """A unit that holds these values. It draws no random numbers."""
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

    def forward(self, X: Matrix, y: Vector | None = None, *, sample_weight: Vector | None = None) -> Tensor:
        """The logits; or, given y, the fused cost, for wrappers such as DDP that see only `forward`."""
        if y is not None:
            return self.cost(X, y, sample_weight=sample_weight)
        X, weight = X if isinstance(X, Tensor) else self._features(X), self.weight
        check_features(X, weight)
        return linear_logits(X, weight, self.bias)

    def cost(self, X: Matrix, y: Vector, *, sample_weight: Vector | None = None) -> Tensor:
        """J, the mean loss: `logistic_cost` with this unit's parameters."""
        features = X
        if not isinstance(X, Tensor):
            refuse_other_indexes(X=X, y=y, sample_weight=sample_weight)
            features = self._features(X)
        if self.schema is not None and not isinstance(y, Tensor):
            from .tabular.frames import apply_classes

            y = as_tensor("y", apply_classes(y, self.schema.classes, is_frame(X))).to(self.weight.device)
        return logistic_cost(features, y, self.weight, self.bias, sample_weight=sample_weight)

    def predict_proba(self, X: Matrix) -> Tensor:
        """σ of the logits. It carries a gradient only if X is a tensor, so other results go straight into NumPy."""
        logits = self(X)
        return torch.sigmoid(logits if isinstance(X, Tensor) else logits.detach())

    def predict(self, X: Matrix) -> Tensor:
        """1 where the probability is over a half, else 0, in the logits' dtype. NaN stays NaN."""
        with torch.no_grad():
            logits = self(X)
            return torch.where(logits.isnan(), logits, logits > 0)

    def _features(self, X: Matrix) -> Tensor:
        if self.schema is None or not is_frame(X):
            return as_tensor("X", X)
        from .tabular.frames import apply_encoder

        return as_tensor("X", apply_encoder(X, self.schema)).to(self.weight.device)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class BCECostLoss(nn.Module):
    """`nn.BCEWithLogitsLoss` on `bce_cost`, which describes the options."""

    weight: Tensor | None
    pos_weight: Tensor | float | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        pos_weight: Tensor | float | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        check_options(reduction, label_smoothing)
        self.reduction, self.label_smoothing = reduction, label_smoothing
        for name, value in (("weight", weight), ("pos_weight", pos_weight)):
            if value is None or (isinstance(value, Tensor) and not isinstance(value, nn.Parameter)):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, input: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
        return bce_cost(
            input,
            target,
            self.weight,
            reduction=self.reduction,
            pos_weight=self.pos_weight,
            mask=mask,
            label_smoothing=self.label_smoothing,
        )
