"""A name for each row, such as its fold or its cluster, as a number that all ranks agree on."""

from typing import Any

import numpy as np
from torch import Tensor

from .collectives import Collectives


def group_codes(name: str, given: Any, is_counted: np.ndarray, ranks: Collectives) -> tuple[np.ndarray, int]:
    """Each row's group from 0, or −1 where it is not counted; and the count of groups."""
    codes, own = np.full(len(is_counted), -1), np.empty(0)

    def read() -> np.ndarray:
        nonlocal own
        values = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
        if values.dtype.kind == "U" and not isinstance(given, np.ndarray):  # NumPy has spelled out any NaN
            values = np.asarray(given, object)
        if values.shape != codes.shape:
            shown = f"has shape {values.shape}" if values.ndim else f"is {given!r}"
            raise ValueError(f"{name} must name a group for each of the {len(codes)} rows, but {shown}")
        try:
            own, codes[is_counted] = np.unique(values[is_counted], return_inverse=True)
            is_missing = (
                any(each is None or each != each for each in own) if own.dtype == object else (own != own).any()
            )
        except TypeError as error:
            raise ValueError(f"{name} has a missing value, or mixes numbers and text") from error
        if is_missing:
            raise ValueError(f"{name} has a missing value")
        return own

    shards = [each for each in ranks.all_gather(read) if len(each)]
    every = np.unique(np.concatenate(shards)) if len(shards) > 1 else shards[0]
    if len(own):
        codes[is_counted] = np.searchsorted(every, own)[codes[is_counted]]
    return codes, len(every)
