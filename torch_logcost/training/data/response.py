"""The labels, weights and offsets: checked on every rank, and served for any rows."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._arrays import Vector, as_tensor, readable
from ..._checks import check_tensor, refuse
from ...kernels.contract import Labels, target_slack
from .blocks import SCRATCH_ROWS, RowBlocks
from .collectives import Collectives


class _Tally(NamedTuple):
    weight_sum: float
    least_weight: float
    positive: float
    negative: float


class Response:
    """Holds this rank's rows. `count` is collective, and sets the totals over all ranks."""

    weight_sum: float
    least_weight: float  # above 0
    positive_share: float
    has_one_class: bool

    def __init__(self, y: Vector, sample_weight: Vector | None, X: RowBlocks, offset: Vector | None = None) -> None:
        self._device, self._rows = X.device, X.rows
        self._y = _vector("y", y, X)
        self._weight = None if sample_weight is None else _vector("sample_weight", sample_weight, X)
        self._offset = None if offset is None else _vector("offset", offset, X)
        if self._offset is not None:
            refuse("offset", self._offset, ~self._offset.isfinite(), "be finite")
        self._is_signed = False

    @property
    def has_offset(self) -> bool:
        return self._offset is not None

    def without_offset(self) -> "Response":
        other = copy.copy(self)
        other._offset = None
        return other

    def offset_range(self, ranks: Collectives) -> tuple[float, float]:
        if (offset := self._offset) is None:
            return 0.0, 0.0
        ends = [
            end
            for shard in ranks.all_gather(lambda: list(map(float, offset.aminmax())) if len(offset) else [])
            for end in shard
        ]
        return min(ends), max(ends)

    def has_whole_weights(self, ranks: Collectives) -> bool:
        """Whether they can be counts. Floats too large to hold a fraction say nothing of that."""

        def may_hold_fractions() -> bool:
            if (weight := self._weight) is None or not weight.is_floating_point():
                return False
            is_coarse = self.least_weight * torch.finfo(weight.dtype).eps >= 1 and weight.itemsize >= 4
            return is_coarse or bool(weight.frac().any())

        return not any(ranks.all_gather(may_hold_fractions))

    def count(self, ranks: Collectives, needs_both_classes: bool) -> None:
        """Also settles whether the labels are −1/+1, which no shard can tell alone."""
        self._is_signed = any(ranks.all_gather(lambda: any(self._y[rows].min().item() == -1 for rows in self.runs())))
        total = self._add_up(ranks)
        if not 0 < total.weight_sum < math.inf:
            raise ValueError(
                f"sample_weight must have a positive, finite sum, but all weights add up to {total.weight_sum:g}"
            )
        if needs_both_classes and self.has_one_class:
            label = 1 if total.positive else -1 if self._is_signed else 0
            raise ValueError(f"y has only one class, {label}, in the rows that have weight; a fit needs both")

    def without(self, rows: Tensor, ranks: Collectives) -> "Response":
        """With weight 0 on the rows that this mask marks."""
        other, kept = copy.copy(self), ~rows.to(self._y.device)
        other._weight = kept if self._weight is None else self._weight.to(kept.device) * kept
        other._add_up(ranks)
        return other

    def with_labels(self, y: Tensor, ranks: Collectives) -> "Response":
        """The same weights."""
        other = copy.copy(self)
        other._y = y.to(self._y.device)
        other.count(ranks, needs_both_classes=False)
        return other

    def with_labels_of(self, source: "Response", ranks: Collectives) -> "Response":
        other = copy.copy(self)
        other._y, other._is_signed = source._y, source._is_signed
        other._add_up(ranks)
        return other

    def of_rows(self, rows: Tensor, ranks: Collectives) -> "Response":
        other, rows = copy.copy(self), rows.to(self._y.device)
        other._y, other._rows = self._y[rows], len(rows)
        other._weight, other._offset = (None if each is None else each[rows] for each in (self._weight, self._offset))
        other._add_up(ranks)
        return other

    def labels(self, rows: slice | Tensor) -> Tensor:
        y = self._y[rows].to(self._device)
        return y > 0 if self._is_signed else y

    def weights(self, rows: slice | Tensor) -> Tensor | None:
        return None if self._weight is None else self._weight[rows].to(self._device)

    def offsets(self, rows: slice | Tensor) -> Tensor | None:
        return None if self._offset is None else self._offset[rows].to(self._device)

    def of(self, rows: slice | Tensor) -> Labels:
        return Labels(self.labels(rows), self.weights(rows), None, self.offsets(rows))

    def shares(self, rows: slice | Tensor) -> Tensor:
        """Each row's share of the weight sum."""
        if (weight := self.weights(rows)) is None:
            count = len(rows) if isinstance(rows, Tensor) else rows.stop - rows.start
            return torch.full((count,), 1 / self.weight_sum, dtype=torch.float64, device=self._device)
        return weight.double() / self.weight_sum

    def sides(self, rows: slice | Tensor) -> Tensor:
        """+1 for a label of 1, −1 for a label of 0, and 0 for a fraction, whose loss rises both ways."""
        y = self.labels(rows).double()
        return (y >= 1).double() - (y <= 0).double()

    def gains(self, rows: slice | Tensor, moves: Tensor) -> Tensor:
        """What these moves of the logits add to the rows' margins. A fraction loses either way."""
        sides = self.sides(rows)
        return torch.where(sides == 0, -moves.abs(), moves * sides)

    def runs(self) -> list[slice]:
        return [slice(start, min(start + SCRATCH_ROWS, self._rows)) for start in range(0, self._rows, SCRATCH_ROWS)]

    def _add_up(self, ranks: Collectives) -> _Tally:
        tallies = [tally for shard in ranks.all_gather(lambda: list(map(self._tally, self.runs()))) for tally in shard]
        weight_sums, least_weights, positives, negatives = zip(*tallies, strict=True)
        total = _Tally(sum(weight_sums), min(least_weights), sum(positives), sum(negatives))
        self.weight_sum, self.least_weight = total.weight_sum, total.least_weight
        self.has_one_class = 0 in (total.positive, total.negative)
        self.positive_share = total.positive / (total.positive + total.negative or 1)
        return total

    def _tally(self, rows: slice) -> _Tally:
        y, weight = _as_fraction(self._y[rows].to(self._device), self._is_signed, rows.start), self.weights(rows)
        if weight is None:
            positive = float(y.sum())
            return _Tally(len(y), 1, positive, len(y) - positive)
        weight = weight.double()
        is_valid = (weight >= 0) & (weight < math.inf)
        refuse("sample_weight", weight, ~is_valid, "be finite and not negative", rows.start)
        least = weight.where(weight > 0, math.inf).min()
        return _Tally(*map(float, (weight.sum(), least, weight @ y, weight @ (1 - y))))


def stacked_labels(responses: list[Response]) -> Tensor:
    """(m, k), for responses of the same rows."""
    return torch.stack([response.labels(slice(None)) for response in responses]).T.contiguous()


def _as_fraction(labels: Tensor, is_signed: bool, start: int) -> Tensor:
    y, slack = labels.double(), target_slack(labels.dtype, torch.float64)
    if is_signed:
        refuse("y", y, y.abs() != 1, "hold only −1 and +1, since it holds −1", start)
        return (y + 1) / 2
    low, high = map(float, y.aminmax())
    if low >= 0 and high <= 1:
        return y
    refuse("y", y, ~((y >= -slack) & (y <= 1 + slack)), "be 0/1, bool, −1/+1 or fractions in [0, 1]", start)
    return y.clamp(0, 1)


def _vector(name: str, given: Vector, X: RowBlocks) -> Tensor:
    values = as_tensor(name, given).detach()
    check_tensor(name, values)
    if values.shape not in ((X.rows,), (X.rows, 1)):
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but X has {X.rows} rows")
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch has few operations for these
        values = values.double()
    values = readable(values).to_dense().reshape(X.rows)
    return values.to(X.device) if X.is_resident else values
