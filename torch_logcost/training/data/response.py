"""The labels, weights and offsets: checked on every rank, and served for any rows."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._arrays import Vector, as_tensor, readable
from ..._checks import check_tensor, refuse
from ..._sparse import is_wide_unsigned
from ..._transfers import to_device, to_host
from ...kernels.contract import Labels, target_slack
from .blocks import RowBlocks
from .collectives import Collectives


class _Tally(NamedTuple):
    """Of a run of rows. A NaN among them shows in both ends."""

    lowest: float  # label
    highest: float
    positive: float
    fractions: float  # 0 if all labels are whole
    least_size: float
    negative: float
    weight_sum: float
    least_weight: float = 1.0  # above 0
    lightest: float = 1.0


class Response:
    """Holds this rank's rows, on the device. `count` is collective, and sets the totals over all ranks."""

    weight_sum: float
    least_weight: float  # above 0
    positive_share: float
    has_one_class: bool
    has_fractions: bool

    def __init__(self, y: Vector, sample_weight: Vector | None, X: RowBlocks, offset: Vector | None = None) -> None:
        self._device, self._rows, self._run = X.device, X.rows, X.scratch_rows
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
            for shard in ranks.all_gather(lambda: torch.stack(offset.aminmax()).tolist() if len(offset) else [])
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
        shards = ranks.all_gather(self._tallies)
        self._is_signed = any(tally.lowest == -1 for shard in shards for tally in shard)
        ranks.all_gather(lambda: self._refuse_faults(shards[ranks.rank]))
        self._add_up(shards)
        if not 0 < self.weight_sum < math.inf:
            raise ValueError(
                f"sample_weight must have a positive, finite sum, but all weights add up to {self.weight_sum:g}"
            )
        if needs_both_classes and self.has_one_class:
            label = 1 if self.positive_share else -1 if self._is_signed else 0
            raise ValueError(f"y has only one class, {label}, in the rows that have weight; a fit needs both")

    def without(self, rows: Tensor, ranks: Collectives) -> "Response":
        """With weight 0 on the rows that this mask marks."""
        other, kept = copy.copy(self), ~rows
        other._weight = kept if self._weight is None else self._weight * kept
        other._add_up(ranks.all_gather(other._tallies))
        return other

    def with_labels(self, y: Tensor, ranks: Collectives) -> "Response":
        """The same weights."""
        other = copy.copy(self)
        other._y = to_device(y, self._device)
        other.count(ranks, needs_both_classes=False)
        return other

    def with_labels_of(self, source: "Response", ranks: Collectives) -> "Response":
        other = copy.copy(self)
        other._y, other._is_signed = source._y, source._is_signed
        other._add_up(ranks.all_gather(other._tallies))
        return other

    def of_rows(self, rows: Tensor, ranks: Collectives) -> "Response":
        other, rows = copy.copy(self), to_device(rows, self._device)
        other._y, other._rows = self._y[rows], len(rows)
        other._weight, other._offset = (None if each is None else each[rows] for each in (self._weight, self._offset))
        other._add_up(ranks.all_gather(other._tallies))
        return other

    def labels(self, rows: slice | Tensor) -> Tensor:
        y = self._y[rows]
        return y > 0 if self._is_signed else y

    def weights(self, rows: slice | Tensor) -> Tensor | None:
        return None if self._weight is None else self._weight[rows]

    def offsets(self, rows: slice | Tensor) -> Tensor | None:
        return None if self._offset is None else self._offset[rows]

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
        return [slice(start, min(start + self._run, self._rows)) for start in range(0, self._rows, self._run)]

    def _tallies(self) -> list[_Tally]:
        """In one wait for a card."""
        runs = self.runs()
        found = (each.tolist() for each in to_host(*map(self._measures, runs)))
        sizes = (rows.stop - rows.start for rows in runs)
        return [
            _Tally(*(each if self._weight is not None else [*each, size - each[2], size]))
            for each, size in zip(found, sizes, strict=True)
        ]

    def _measures(self, rows: slice) -> Tensor:
        """A tally's fields; without weights, the first five. A label of −1 counts as 0."""
        labels, weight = self._y[rows], self.weights(rows)
        y = labels.double()
        low, high = y.aminmax()
        fractions = y.frac().abs_().sum() if labels.is_floating_point() else y.new_zeros(())
        least_size = y.abs().amin() if labels.dtype.is_signed else low
        y = y if labels.dtype == torch.bool else y.clamp(0, 1)
        if weight is None:
            return torch.stack([low, high, y.sum(), fractions, least_size])
        weight = weight.double()
        least, lightest = weight.where(weight > 0, math.inf).min(), weight.min()
        return torch.stack(
            [low, high, weight @ y, fractions, least_size, weight @ (1 - y), weight.sum(), least, lightest]
        )

    def _add_up(self, shards: list[list[_Tally]]) -> None:
        tallies = [tally for shard in shards for tally in shard]
        positive, negative = sum(each.positive for each in tallies), sum(each.negative for each in tallies)
        self.weight_sum = sum(each.weight_sum for each in tallies)
        self.least_weight = min(each.least_weight for each in tallies)
        self.has_one_class, self.has_fractions = 0 in (positive, negative), any(each.fractions for each in tallies)
        self.positive_share = positive / (positive + negative or 1)

    def _refuse_faults(self, tallies: list[_Tally]) -> None:
        """The rows are read again only to name a fault."""
        slack = target_slack(self._y.dtype, torch.float64)
        for rows, tally in zip(self.runs(), tallies, strict=True):
            is_in_range = (-1 if self._is_signed else -slack) <= tally.lowest <= tally.highest <= 1 + slack
            if self._is_signed and (tally.fractions or tally.least_size < 1 or not is_in_range):
                y = self._y[rows].double()
                refuse("y", y, y.abs() != 1, "hold only −1 and +1, since it holds −1", rows.start)
            elif not is_in_range:
                y = self._y[rows].double()
                refuse(
                    "y",
                    y,
                    ~((y >= -slack) & (y <= 1 + slack)),
                    "be 0/1, bool, −1/+1 or fractions in [0, 1]",
                    rows.start,
                )
            if not (tally.lightest >= 0 and tally.weight_sum < math.inf):
                weight = self._weight[rows].double()  # type: ignore[index]
                refuse(
                    "sample_weight",
                    weight,
                    ~((weight >= 0) & (weight < math.inf)),
                    "be finite and not negative",
                    rows.start,
                )


def stacked_labels(responses: list[Response]) -> Tensor:
    """(m, k), for responses of the same rows."""
    return torch.stack([response.labels(slice(None)) for response in responses]).T.contiguous()


def _vector(name: str, given: Vector, X: RowBlocks) -> Tensor:
    values = as_tensor(name, given).detach()
    check_tensor(name, values)
    if values.shape not in ((X.rows,), (X.rows, 1)):
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but X has {X.rows} rows")
    if is_wide_unsigned(values):
        values = values.double()
    values = readable(values).to_dense().reshape(X.rows)
    return to_device(values, X.device)
