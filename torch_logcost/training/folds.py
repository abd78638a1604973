"""Which fold each row is held out in."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .data.dataset import Dataset
from .data.response import Response

MAX_FOLDS = 1000


def held_out_rows(data: Dataset, labels: Iterable[Response], folds: Any) -> list[Tensor]:
    """A mask of this rank's rows for each fold. `folds` is a count, or each row's fold."""
    names = data.ranks.all_gather(lambda: _names(folds, data.X.rows))
    if isinstance(folds, Integral):
        every, codes = np.arange(int(folds)), _stratified(data, labels, int(folds))
    else:
        every, codes = np.unique(np.concatenate([each for each in names if len(each)])), np.asarray(_on_host(folds))
    if not 2 <= len(every) <= MAX_FOLDS:
        raise ValueError(f"folds must make 2 to {MAX_FOLDS} folds, but makes {len(every)}")
    return [torch.from_numpy(np.asarray(codes == name)).to(data.X.device) for name in every]


def _on_host(folds: Any) -> Any:
    return folds.cpu() if isinstance(folds, Tensor) else folds


def _names(folds: Any, rows: int) -> np.ndarray:
    if isinstance(folds, Integral):
        if not 2 <= int(folds) <= MAX_FOLDS:
            raise ValueError(f"folds must be from 2 to {MAX_FOLDS}, but is {folds}")
        return np.empty(0)
    codes = np.asarray(_on_host(folds))
    if codes.shape != (rows,):
        given = repr(folds) if not codes.ndim else f"of shape {codes.shape}"
        raise ValueError(f"folds must be a count, or a fold for each of the {rows} rows, but is {given}")
    if any(name is None or name != name for name in set(codes.tolist())):
        raise ValueError("folds has a missing value")
    return np.unique(codes)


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
