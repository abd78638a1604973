"""Wald statistics: what follows from the estimates and their standard errors, and their table."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._text import aligned

MAX_TABLE_ROWS = 300


class _Statistics(NamedTuple):
    estimates: Tensor
    std_errors: Tensor
    z_values: Tensor
    p_values: Tensor
    lower: Tensor
    upper: Tensor


class Inference(_Statistics):
    """The coefficients' statistics in float64, in the order of `names`: the bias first. It prints as a table.

    NaN marks a value that is not valid. An estimate with no finite best value is infinite.

    Attributes:
        estimates, std_errors, z_values, p_values: for each coefficient.
        lower, upper, level: the ends of each coefficient's interval, and its level.
        kind: of the standard errors: model-based, robust or clustered.
        is_profile: whether the p values and intervals come from Firth's profile likelihood. Else they are Wald's.

    >>> table = fit([[1], [2], [3], [4], [5], [6]], [0, 0, 1, 0, 1, 1]).inference()
    >>> table.names, table.p_values
    (['(intercept)', 'column 0'], tensor([0.2098, 0.1834], dtype=torch.float64))
    """

    names: Sequence[str] = ()
    level: float | None = None
    kind: str = ""
    is_profile: bool = False

    def only(self, rows: list[int]) -> "Inference":
        """These rows of the table."""
        part = Inference(*(values[rows] for values in self))
        vars(part).update(vars(self), names=[self.names[row] for row in rows])
        return part

    def __repr__(self) -> str:
        return self._text()

    def _text(self, per: np.ndarray | None = None) -> str:
        """`per` is the rise in each column that its odds ratio stands for; by default 1."""

        def shown(value: float, digits: int) -> str:
            return "-" if math.isnan(value) else f"{value:.{digits}g}"

        share = "" if self.level is None else f" {100 * self.level:g}%"
        columns = {"coefficient": (self.estimates, 6), "odds ratio": (self.estimates.exp(), 6)}
        if per is not None:
            rises = torch.from_numpy(per)
            columns |= {"odds ratio": ((self.estimates * rises).exp(), 4), "per": (rises, 6)}
        if not self.std_errors.isnan().all():
            statistics = {"std error": (self.std_errors, 6), "z": (self.z_values, 4), "p": (self.p_values, 3)}
            intervals = {f"lower{share}": (self.lower, 6), f"upper{share}": (self.upper, 6)}
            columns = {"coefficient": columns["coefficient"], **statistics, **intervals} | columns
        count = len(self.estimates)
        cells = [
            [shown(value, digits) for value in values[:MAX_TABLE_ROWS].tolist()] for values, digits in columns.values()
        ]
        names = list(self.names or map(str, range(count)))[:MAX_TABLE_ROWS]
        lines = aligned([["", *columns], *map(list, zip(names, *cells, strict=True))])
        if self.kind:
            lines.append(
                f"Standard errors: {self.kind}." + " p and intervals: profile penalised likelihood." * self.is_profile
            )
        return "\n".join(lines + [f"These are the first {MAX_TABLE_ROWS} of {count:,}."] * (count > MAX_TABLE_ROWS))


def wald(
    names: list[str], estimates: np.ndarray, errors: np.ndarray, level: float, kind: str, profile: list[np.ndarray]
) -> Inference:
    """`profile` is empty, or the p values and interval ends to give in place of Wald's."""
    values, std_errors = torch.from_numpy(estimates), torch.from_numpy(errors)
    z_values, margin = values / std_errors, NormalDist().inv_cdf((1 + level) / 2) * std_errors
    p_values = torch.erfc(z_values.abs() / math.sqrt(2))
    found = Inference(values, std_errors, z_values, p_values, values - margin, values + margin)
    found = Inference(*found[:3], *map(torch.from_numpy, profile)) if profile else found
    found.names, found.level, found.kind, found.is_profile = names, level, kind, bool(profile)
    return found
