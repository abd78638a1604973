"""A y of shape (m, k), served a label at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arrays import as_tensor, readable
from ..._checks import check_tensor
from ..._sparse import as_csr, to_scipy


def has_many_labels(y: Any) -> bool:
    """One column is a vector, as it always was."""
    shape: Any = np.shape(y[:1]) if isinstance(y, list | tuple) else getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1


class LabelMatrix:
    def __init__(self, y: Any, rows: int) -> None:
        Y = as_tensor("y", y).detach()
        check_tensor("y", Y)
        if Y.shape[0] != rows:
            raise ValueError(f"y has shape {tuple(Y.shape)}, but X has {rows} rows")
        self.count = Y.shape[1]
        self._by_label: Any = readable(Y).T if Y.layout == torch.strided else to_scipy(as_csr(Y)).T.tocsr()

    def __getitem__(self, label: int) -> Tensor:
        """A copy, in one byte a row if that loses nothing."""
        if isinstance(self._by_label, Tensor):
            values = self._by_label[label].contiguous()
        else:
            values = torch.from_numpy(self._by_label[[label]].toarray()[0])
        flags = values.bool()
        return flags if values.dtype == torch.bool or torch.equal(flags.to(values.dtype), values) else values
