"""Labels given by their numbers, for heads where a matrix of 0 and 1 would be too large."""

from typing import NamedTuple

from torch import Tensor


class LabelIds(NamedTuple):
    """As y for k labels: each row's positive labels, by number. All of its other labels are negative.

    Args:
        ids: integers in [0, k): one for each row, (m,), or up to p, (m, p), padded with −1. A repeat counts once.

    >>> unit = LogisticUnit(8, 1000)
    >>> cost = unit.cost(torch.randn(2, 8), LabelIds(torch.tensor([[3, 999], [7, -1]])))
    """

    ids: Tensor
