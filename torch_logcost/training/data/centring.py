"""Chooses the shift, and so makes a checked `Dataset`."""

import contextlib
import re
from collections.abc import Iterator

import numpy as np
import torch

from ..._checks import refuse
from ..._transfers import fetched, to_device, to_host
from .blocks import RowBlocks
from .collectives import Collectives
from .dataset import Dataset
from .design import Design
from .layout import Layout
from .response import Response

PROBE_ROWS = 15
LEAST_MEAN_SQUARE = 1e-290
LARGE_SHIFT = 1e4  # a smaller one costs the entries beside it no digits that matter
UNSQUARABLE = "column {} of X is too {} to square in float64; rescale it"


@contextlib.contextmanager
def naming_columns(names: list[str] | None) -> Iterator[None]:
    """A table's columns are not numbered as X's are."""
    try:
        yield
    except ValueError as error:
        if names and (found := re.fullmatch(UNSQUARABLE.format(r"(\d+)", r"(\w+)"), str(error))):
            error.args = (UNSQUARABLE.format(repr(names[int(found[1])]), found[2]),)
        raise


def centred(X: RowBlocks, response: Response, ranks: Collectives, has_bias: bool, is_one_label: bool = True) -> Dataset:
    if not ranks.all_reduce(np.array([X.rows]))[0]:
        raise ValueError("X has no rows")
    response.count(ranks, needs_both_classes=has_bias and is_one_label)
    layout = Layout(X.columns, has_bias)
    shift, is_repeated = np.zeros(X.columns), np.zeros(X.columns, bool)
    if has_bias:
        shift, is_repeated = next(each for each in ranks.all_gather(lambda: _medians(X, response)) if each)
        shift = _where_stored_throughout(X, ranks, shift) if X.is_sparse and shift.any() else shift
    data = Dataset(X, Design(X, layout, shift), response, ranks)
    _refuse_non_finite(data)
    # A fill value in most rows is a median too. Subtracting it would wipe out the real values.
    may_reach_zero = 4 * layout.weights(data.mean_square) >= shift**2 * response.least_weight / response.weight_sum
    if (is_fill := is_repeated & may_reach_zero & (np.abs(shift) > LARGE_SHIFT)).any():
        return Dataset(X, Design(X, layout, np.where(is_fill, 0.0, shift)), response, ranks)
    return data


def _medians(X: RowBlocks, response: Response) -> tuple[np.ndarray, np.ndarray] | None:
    """Medians of a few rows, which ignore outliers and make a constant column exactly 0; and which of them repeat."""
    for rows in response.runs():
        weight, count = response.weights(rows), rows.stop - rows.start
        counted = None if weight is None else weight.nonzero()[:, 0]
        if count := count if counted is None else len(counted):
            places = torch.from_numpy(np.arange(PROBE_ROWS) * count // PROBE_ROWS)
            probe = X.take(rows.start + (places if counted is None else counted[to_device(places, X.device)]))
            if X.is_sparse:
                stored, at = to_host(probe.values().double(), probe.col_indices())
                is_full = np.bincount(at, minlength=X.columns) == PROBE_ROWS
                kept = np.flatnonzero(is_full[at])
                columns = np.flatnonzero(is_full)
                values = stored[kept[np.argsort(at[kept], kind="stable")]].reshape(-1, PROBE_ROWS)
            else:
                columns, values = np.arange(X.columns), fetched(probe.double()).T.copy()
            values.sort()
            below, middle, above = values[:, PROBE_ROWS // 2 - 1 : PROBE_ROWS // 2 + 2].T
            medians, is_repeated = np.zeros(X.columns), np.zeros(X.columns, bool)
            medians[columns] = np.where(np.isfinite(middle), middle, 0)
            is_repeated[columns] = (below == middle) | (middle == above)
            return medians, is_repeated
    return None


def _where_stored_throughout(X: RowBlocks, ranks: Collectives, shift: np.ndarray) -> np.ndarray:
    """Only a sparse column with no gaps can be shifted."""
    stored = torch.zeros(X.columns, dtype=torch.int64, device=X.device)
    for _, block in X.blocks():
        stored.index_add_(0, block.col_indices(), stored.new_ones(()).expand(len(block.values())))
    return np.where(ranks.all_reduce(fetched(stored) - X.rows) == 0, shift, 0.0)


def _refuse_non_finite(data: Dataset) -> None:
    def find_the_cell() -> None:
        for rows, X in data.blocks():
            flagged = ~data.design.times(X, np.zeros(data.layout.size)).isfinite()
            for row in flagged.nonzero()[:1].cpu() + rows.start:
                values = data.X.take(row).to_dense()
                refuse("X", values, ~values.isfinite(), "be finite", int(row))

    if not np.isfinite(data.mean_square).all():
        data.ranks.all_gather(find_the_cell)
        column = np.flatnonzero(~np.isfinite(data.mean_square))[0]
        raise ValueError(UNSQUARABLE.format(column, "large"))


def refuse_tiny_columns(data: Dataset) -> None:
    """Their squares underflow, so they would pass for constant. A penalty makes them harmless."""
    is_tiny = data.mean_square < LEAST_MEAN_SQUARE
    if is_tiny.any() and len(columns := np.flatnonzero(is_tiny & (data.mean != 0))):
        raise ValueError(UNSQUARABLE.format(columns[0], "small"))
