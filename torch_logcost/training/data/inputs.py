"""Data frames and labels of any kind, as the matrices and 0/1 labels that the solver takes."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._arrays import Matrix, Vector, is_frame, readable, refuse_other_indexes
from ..._checks import check_tensor
from ..._sparse import is_wide_unsigned
from ...tabular.labels import as_categories, choose_classes, class_counts, encode_labels
from ...tabular.schema import Classes, Schema
from ...tabular.values import Categories
from .collectives import Collectives
from .label_matrix import has_many_labels


class Inputs(NamedTuple):
    X: Matrix
    y: Vector
    offset: Vector | None
    schema: Schema | None  # None for a matrix with labels of 0 and 1, and no offset
    unused: dict[str, str]  # a frame's columns that were left out, and why
    index: Any = None  # pandas', by which a later argument's rows are checked

    @property
    def column_names(self) -> list[str] | None:
        return self.schema.feature_names if self.schema and self.schema.positions is None else None


def encode_inputs(X: Any, y: Any, offset: Any, ranks: Collectives, **by_row: Any) -> Inputs:
    """Collective, since no shard need hold every level or both classes."""
    ranks.all_gather(lambda: refuse_other_indexes(X=X, y=y, offset=offset, **by_row))
    offset_name = (
        None if offset is None else offset if isinstance(offset, str) else str(getattr(offset, "name", "") or "offset")
    )
    if isinstance(offset, str):
        from ...tabular.frames import split_offset

        ranks.all_gather(lambda: None if is_frame(X) else _refuse_name(offset))
        parts: list[Any] = []
        ranks.all_gather(lambda: parts.extend(split_offset(X, offset)))
        X, offset_name, offset = parts
    index = next((each.index for each in (X, y) if hasattr(getattr(each, "index", None), "equals")), None)
    labels, classes = (y, None) if any(ranks.all_gather(lambda: has_many_labels(y))) else _encode_labels(y, ranks)
    if not any(ranks.all_gather(lambda: is_frame(X))):
        if not (classes or offset_name):
            return Inputs(X, labels, None, None, {}, index)
        is_sparse = hasattr(X, "tocsr") or getattr(X, "is_sparse_csr", False)
        schema = Schema.unnamed(np.shape(X)[-1], classes or Classes(), is_sparse)
        if offset_name:  # in a file it follows the features
            schema = schema._replace(offset=offset_name, positions=[*schema.feature_names, offset_name, schema.target])
        return Inputs(X, labels, offset, schema, {}, index)
    from ...tabular.frames import fit_encoder

    matrix, columns, unused = fit_encoder(X, ranks.all_gather)
    if offset_name in [column.name for column in columns]:
        raise ValueError(
            f"X has a column {offset_name!r}, the offset's own name; pass offset={offset_name!r} or rename it"
        )
    name = getattr(y, "name", None)
    schema = Schema(columns, "y" if name in (None, "") else str(name), classes or Classes(), offset=offset_name)
    return Inputs(matrix, labels, offset, schema, unused, index)


def _refuse_name(offset: str) -> None:
    raise ValueError(f"offset is the name {offset!r}, but X is no data frame; pass a number for each row")


def _encode_labels(y: Any, ranks: Collectives) -> tuple[Vector, Classes | None]:
    """Numbers in [0, 1] or of ±1 stay as they are, and so do any that are not two classes, to be refused by place."""
    values: Any = y

    def look() -> tuple[float, float] | None:
        nonlocal values
        values = _read(y)
        if isinstance(values, Categories):
            return None
        return (float(values.min()), float(values.max())) if isinstance(values, np.ndarray) and values.size else (1, 0)

    ranges = ranks.all_gather(look)
    if None not in ranges:
        low, high = min(each[0] for each in ranges if each), max(each[1] for each in ranges if each)
        if not (low < high and high - low >= 0.5) or (low >= -0.25 and high <= 1.25):
            return (y if isinstance(y, Tensor) else values), None
        if (low, high) == (-1, 1):
            return values, Classes("1", "-1") if hasattr(y, "name") else None
    target = as_categories(values if isinstance(values, Categories) else np.asarray(values).ravel())
    counts = sum(ranks.all_gather(lambda: class_counts(target)), Counter())
    if None not in ranges and len(counts) != 2:
        return values, None
    classes = choose_classes("y", counts, advice="; compare it with the positive class first")
    return encode_labels(target, classes), classes


def _read(y: Any) -> Any:
    if isinstance(y, Tensor):
        check_tensor("y", y)
        if y.layout != torch.strided or y.dtype == torch.bool or not y.numel():
            return y
        y = readable(y.detach())
        if y.is_floating_point() or not y.is_cpu:  # read on the host only if they may be two other labels
            low, high = torch.stack((y.double() if is_wide_unsigned(y) else y).aminmax()).tolist()
            if not (low < -1 or high > 1.25):
                return y
        return (y.double() if y.is_floating_point() else y).cpu().numpy()
    if (
        isinstance(y, np.ndarray | list | tuple)
        and not np.ma.is_masked(y)
        and (array := np.asarray(y)).dtype.kind not in "OUST"
    ):
        return array if array.dtype.kind in "biuf" else y
    if np.ma.is_masked(y) or hasattr(y, "tocsr"):
        return y
    from ...tabular.frames import read_labels

    return read_labels(y)
