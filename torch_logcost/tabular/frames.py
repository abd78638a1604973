"""pandas, polars and Arrow frames as tables, for the same encoder that the command uses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pyarrow as pa

from .._text import listing
from . import encoder
from .columns import BOOLEANS, Cells
from .labels import encode_labels
from .schema import Classes, Column, Schema
from .screening import ROW_NAMES
from .table import Table, find_name
from .values import Categories, Stored, Values, has_missing, is_missing

# Every rank's result of a function; with no process group, a list of one.
AllGather = Callable[[Callable[[], Any]], list[Any]]


class Encoded(NamedTuple):
    X: Any
    columns: list[Column]
    unused: dict[str, str]


class _Frame:
    """A frame whose columns are known by their names as text."""

    def __init__(self, native: Any) -> None:
        try:
            frame = nw.from_native(pa.table(native) if isinstance(native, pa.RecordBatch) else native)
        except nw.exceptions.DuplicateError as error:
            names = list(native.columns)
            raise ValueError(
                f"more than one column is named {listing(sorted({n for n in names if names.count(n) > 1}, key=str))}"
            ) from error
        self.frame: Any = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
        self.keys = {str(key): key for key in self.frame.columns}
        self.index = nw.maybe_get_index(self.frame)

    def floats(self, names: list[str]) -> np.ndarray | None:
        """These columns as they are, often with no copy, if all are finite floats of one dtype."""
        kinds = self.frame.to_native().dtypes if self.index is not None else self.frame.schema
        keys = [self.keys[name] for name in names]
        if {str(kinds[key]).lower() for key in keys} not in ({"float32"}, {"float64"}):
            return None
        X = (self.frame if names == list(self.keys) else self.frame.select(nw.col(*keys))).to_numpy()
        with np.errstate(all="ignore"):
            return X if X.dtype.kind == "f" and np.isfinite(X.sum()) else None

    def table(self, names: list[str]) -> Table:
        columns = {name: _column(self.frame.get_column(self.keys[name])) for name in names}
        return Table(columns, np.zeros(len(self.frame), bool))


def _column(series: Any) -> Any:
    native, is_pandas = series.to_native(), series.implementation.is_pandas()
    if hasattr(getattr(native, "array", None), "sp_index"):  # narwhals does not know pandas' sparse columns
        sparse = native.array
        if sparse.fill_value == 0 and sparse.sp_values.dtype.kind in "biuf":
            return Stored(sparse.sp_index.to_int_index().indices, sparse.sp_values, len(sparse))
        return pa.chunked_array([pa.array(np.asarray(sparse), from_pandas=True)])
    if is_pandas and hasattr(native, "cat"):  # its levels may be of any type, such as pd.cut's
        levels, codes = native.cat.categories, native.cat.codes.to_numpy()
        levels = levels if levels.dtype.kind in "biuf" and isinstance(levels.dtype, np.dtype) else levels.map(str)
        column = pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), pa.array(levels.to_numpy()))
    elif series.dtype in (nw.Int128, nw.UInt128):  # Arrow has no such type
        column = series.cast(nw.Float64).to_arrow()
    else:
        try:
            column = native if isinstance(native, pa.ChunkedArray) else series.to_arrow()
        except pa.ArrowException:
            if not is_pandas:
                raise
            column = pa.array(native.map(str, na_action="ignore"), from_pandas=True)  # objects of mixed types
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _place(row: int, index: Any) -> str:
    label = row if index is None else index[row : row + 1].tolist()[0]
    return f"row {row}" + f" (index {label!r})" * (label != row)


def _refuse_missing(subject: str, values: Values, index: Any) -> None:
    if has_missing(values):
        rows = np.flatnonzero(is_missing(values))
        others = f", and in {len(rows) - 1:,} more" * (len(rows) > 1)
        raise ValueError(f"{subject} has a missing value in {_place(int(rows[0]), index)}{others}; fill or drop them")


def fit_encoder(native: Any, all_gather: AllGather) -> Encoded:
    """X from a frame, or from this rank's shard of one."""
    found, plain, rows = encoder.Survey([], {}, {}), None, 0

    def survey() -> tuple[list[Column], dict[str, str]]:
        nonlocal found, plain, rows
        frame = _Frame(native)
        names, rows = list(frame.keys), len(frame.frame)
        if (plain := frame.floats(names)) is not None and not any(map(ROW_NAMES.fullmatch, names)):
            return [Column(name) for name in names], {}
        plain, found = None, encoder.survey(frame.table(names), names, chosen=() if rows else names, is_file=False)
        for name, values in found.values.items():
            _refuse_missing(f"column {name!r}", values, frame.index)
        return [encoder.held_levels(column, found.values[column.name]) for column in found.columns], found.unused

    shards = all_gather(survey)
    kinds = [[(column.name, column.levels is None) for column in columns] for columns, _ in shards]
    if any(each != kinds[0] for each in kinds):
        raise ValueError(
            "the ranks' frames differ in their columns, or in which of them are numbers, categories or unused"
        )
    columns = encoder.settle([columns for columns, _ in shards])
    return Encoded(encoder.assemble(columns, found.values, rows) if plain is None else plain, columns, shards[0][1])


def apply_encoder(native: Any, schema: Schema) -> Any:
    """The X that a model expects, from a frame whose columns are matched by name."""
    frame = _Frame(native)
    if schema.positions is not None and not all(column.name in frame.keys for column in schema.columns):
        table = frame.table(list(frame.keys))
        encoder.name_by_position(table, schema)
    else:
        names = [find_name(column.name, frame.keys) for column in schema.columns]
        if all(column.levels is None for column in schema.columns) and (plain := frame.floats(names)) is not None:
            return plain
        table = frame.table(names)
    table.missing = schema.missing
    X, gaps = encoder.apply(table, schema, first_row=0)
    for gap in gaps[:1]:
        what = (
            f"the unseen level{'s' * (len(gap.unseen) > 1)} {listing(gap.unseen, 3)}"
            if gap.unseen
            else "a missing value"
        )
        raise ValueError(f"column {gap.column!r} has {what}, first in {_place(int(gap.rows[0]), frame.index)}")
    return X


def split_offset(native: Any, name: str) -> tuple[Any, str, np.ndarray]:
    """The frame without its offset column; that column's own name; and its numbers."""
    frame = _Frame(native)
    try:
        name = find_name(name, frame.keys)
    except ValueError as error:
        raise ValueError(f"the offset is needed, but {error}") from None
    values = Cells(frame.table([name]), name, first_row=0).numbers()[0]
    _refuse_missing(f"column {name!r}", values, frame.index)
    return (
        frame.frame.drop([frame.keys[name]]).to_native(),
        name,
        np.asarray(values.dense() if isinstance(values, Stored) else values),
    )


def read_labels(y: Any) -> np.ndarray | Categories:
    """A column of any kind as numbers or categories."""
    if hasattr(y, "columns") and len((frame := _Frame(y)).keys) == 1:
        column, index = frame.table(list(frame.keys)).columns.popitem()[1], frame.index
    elif isinstance(series := nw.from_native(y, series_only=True, pass_through=True), nw.Series):
        column, index = _column(series), nw.maybe_get_index(series)
    else:
        labels, index = np.asarray(y, None if isinstance(y, np.ndarray) else object), None
        if labels.shape[1:] not in ((), (1,)) or not labels.ndim:
            raise ValueError(f"y must be one column, but has shape {labels.shape}")
        try:
            column = pa.chunked_array([pa.array(labels.ravel(), from_pandas=True)])
        except pa.ArrowException as error:
            raise TypeError(f"y must hold numbers or text, of one type: {error}") from error
    cells = Cells(Table({"y": column}, np.zeros(0, bool)), "y", first_row=0)
    values = cells.numbers()[0] if cells.holds_numbers else cells.categories()
    _refuse_missing("y", values, index)
    return values.dense() if isinstance(values, Stored) else values


def apply_classes(y: Any, classes: Classes, is_raw: bool) -> np.ndarray:
    """Numbers in [0, 1] are targets already, unless they come with a raw frame and are the classes' own names."""
    values = read_labels(y)
    if isinstance(values, Categories) and set(values.levels) <= set(BOOLEANS):
        values = encode_labels(values, Classes())
    are_targets = isinstance(values, np.ndarray) and bool(((values >= 0) & (values <= 1)).all())
    if are_targets and not is_raw:
        return values  # type: ignore[return-value]
    if not has_missing(labels := encode_labels(values, classes)):
        return labels
    if are_targets:
        return values  # type: ignore[return-value]
    raise ValueError(f"y[{is_missing(labels).argmax()}] is neither {classes.positive!r} nor {classes.negative!r}")
