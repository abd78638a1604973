"""Checks the labels and weights on every rank, and adds up what the solver needs to know of them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import refuse
from ..kernels.contract import target_slack
from .examples import Examples
from .team import Team

ROWS = 2**17


class Census(NamedTuple):
    rows: int
    entries: int
    mass: float  # the sum of the weights
    lightest: float  # the least weight above 0
    positive_share: float


class _Tally(NamedTuple):
    mass: float
    lightest: float
    positive: float
    negative: float


def take_census(examples: Examples, team: Team) -> Census:
    """Also settles whether the labels are −1/+1, which no shard can tell alone."""
    shards = team.gather(lambda: (examples.rows, examples.entries, _lowest_label(examples)))
    rows, entries, lowest = zip(*shards, strict=True)
    if sum(rows) == 0:
        raise ValueError("X has no rows")
    signed = any(label == -1 for label in lowest)
    tallies = [tally for shard in team.gather(lambda: _tally(examples, signed)) for tally in shard]
    examples.signed_labels = signed
    mass, lightest, positive, negative = zip(*tallies, strict=True)
    if not 0 < sum(mass) < math.inf:
        raise ValueError(f"sample_weight must have a positive, finite sum, but all weights add up to {sum(mass):g}")
    if sum(positive) == 0 or sum(negative) == 0:
        label = 1 if sum(positive) else -1 if signed else 0
        raise ValueError(f"y has only one class, {label}, in the rows that have weight; a fit needs both")
    return Census(sum(rows), sum(entries), sum(mass), min(lightest), sum(positive) / (sum(positive) + sum(negative)))


def _lowest_label(examples: Examples) -> float:
    return min(
        (float(examples.labels(start, start + ROWS)[0].min()) for start in range(0, examples.rows, ROWS)), default=0
    )


def _tally(examples: Examples, signed: bool) -> list[_Tally]:
    tallies = []
    for start in range(0, examples.rows, ROWS):
        labels, weight = examples.labels(start, start + ROWS)
        y = _as_share(labels, signed, start)
        if weight is None:
            positive = float(y.sum())
            tallies.append(_Tally(len(y), 1, positive, len(y) - positive))
            continue
        weight = weight.double()
        refuse("sample_weight", weight, ~((weight >= 0) & (weight < math.inf)), "be finite and not negative", start)
        lightest = weight.where(weight > 0, math.inf).min()
        tallies.append(_Tally(*map(float, (weight.sum(), lightest, weight @ y, weight @ (1 - y)))))
    return tallies


def _as_share(labels: Tensor, signed: bool, start: int) -> Tensor:
    y, slack = labels.double(), target_slack(labels.dtype, torch.float64)
    if signed:
        refuse("y", y, y.abs() != 1, "hold only −1 and +1, since it holds −1", start)
        return (y + 1) / 2
    low, high = map(float, y.aminmax())
    if low >= 0 and high <= 1:
        return y
    refuse("y", y, ~((y >= -slack) & (y <= 1 + slack)), "be 0/1, bool, −1/+1 or fractions in [0, 1]", start)
    return y.clamp(0, 1)
