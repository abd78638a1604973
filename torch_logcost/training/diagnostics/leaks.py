"""Tells a column that gives the label away from a rare level that happens to have one class."""

import numpy as np
import torch
from torch import Tensor

from ..._sparse import map_entries
from ..._transfers import Sums, stacked
from ..data.dataset import CHUNK_ENTRIES, Dataset
from ..data.design import column_sums
from .separation import Separation

CHANCE = 1e-4  # of so many rows all having one class, below which it is no accident
LARGE_SHARE = 0.2  # of the commoner class; a level with none of the rarer one is unremarkable below it


def observations(data: Dataset) -> float:
    """Whole weights count as that many rows."""
    return data.response.weight_sum if data.response.has_whole_weights(data.ranks) else data.rows


def leaking_columns(data: Dataset, separations: list[Separation], columns: np.ndarray) -> np.ndarray:
    """Those of the separating columns whose separated rows are too many for chance, and are events or a large share."""
    total = observations(data)
    separated = torch.stack([found.rows for found in separations]).any(0).nonzero()[:, 0]

    def sums(rows: Tensor) -> Sums:
        """Of these rows with an entry in each column, for each class."""
        entries, sides = (
            map_entries(data.X.take(rows), lambda values: (values != 0).double()),
            data.response.sides(rows),
        )
        members = [(sides * side > 0) * (data.response.shares(rows) * total) for side in (-1, 1)]
        return stacked([column_sums(entries, each) for each in members])

    parts = separated.split(data.X.chunk_rows(CHUNK_ENTRIES)) if len(separated) else ()
    counts = data.add_up(map(sums, parts), (2, data.layout.size))
    # A column with no entry there, as when the baseline level has one class, answers for all of those rows.
    counts = np.where(counts[:, columns].any(0), counts[:, columns], data.layout.bias(counts)[:, None])
    shares = np.array([[1 - data.response.positive_share], [data.response.positive_share]]).clip(1e-300)
    is_notable = (counts >= np.where(shares <= 0.5, 1, LARGE_SHARE * shares * total)).any(0)
    return columns[is_notable & ((counts * np.log(shares)).sum(0) < np.log(CHANCE))]
