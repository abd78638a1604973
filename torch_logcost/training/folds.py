"""Which fold each row is held out in."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from .data.dataset import Dataset
from .data.groups import group_codes
from .data.response import Response

MAX_FOLDS = 1000


def held_out_rows(data: Dataset, labels: Iterable[Response], folds: Any) -> list[Tensor]:
    """A mask of this rank's rows for each fold. `folds` is a count, or each row's fold."""
    is_counted = (data.response.shares(slice(0, data.X.rows)) > 0).cpu().numpy()
    codes, count = (
        (None, int(folds)) if isinstance(folds, Integral) else group_codes("folds", folds, is_counted, data.ranks)
    )
    if not 2 <= count <= MAX_FOLDS:
        raise ValueError(f"folds must make from 2 to {MAX_FOLDS} folds, but makes {count}")
    codes = _stratified(data, labels, count) if codes is None else codes
    return [data.design.on_device(codes == fold) for fold in range(count)]


def _stratified(data: Dataset, labels: Iterable[Response], count: int) -> np.ndarray:
    """Rows are dealt out in a fixed random order, class by class. With many labels, a row's class is its rarest."""
    every = slice(0, data.X.rows)
    strata, rarities = np.zeros(data.X.rows, int), np.full(data.X.rows, np.inf)
    for label, response in enumerate(labels):
        is_rarer = (response.labels(every) > 0.5).cpu().numpy() & (response.positive_share < rarities)
        strata[is_rarer], rarities[is_rarer] = label + 1, response.positive_share
    strata[(data.response.shares(every) == 0).cpu().numpy()] = -1
    order = np.random.default_rng(0).permutation(data.X.rows)
    order = order[np.argsort(strata[order].astype(np.min_scalar_type(-1 - strata.max(initial=0))), kind="stable")]
    codes = np.empty(data.X.rows, int)
    codes[order] = (np.arange(data.X.rows) + data.ranks.rank) % count
    return codes
