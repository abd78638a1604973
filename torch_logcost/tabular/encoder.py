"""The encoder: `survey` reads the features of a table once, and `apply` reads new rows the same way."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .._text import listing
from . import screening
from .cells import is_plain_number
from .columns import BOOLEANS, Cells
from .design import design_matrix
from .labels import encode_labels
from .schema import Classes, Column, Schema
from .table import Table
from .values import Categories, Stored, Values, has_missing, in_order, is_missing

MAX_PROBLEMS = 3
COLUMNS_PER_RELEASE = 8  # handing memory back takes longer than copying a column


class Survey(NamedTuple):
    columns: list[Column]  # a category's levels are those found, in no order
    values: dict[str, Values]
    unused: dict[str, str]  # with the reason


class Gap(NamedTuple):
    """Rows that a model cannot score."""

    column: str
    rows: np.ndarray
    unseen: list[str]  # the levels that it does not know; none if the values are missing

    def __str__(self) -> str:
        if self.unseen:
            return f"{len(self.rows):,} with an unseen level of {self.column!r} ({listing(self.unseen, 3)})"
        return f"{len(self.rows):,} missing in {self.column!r}"


def survey(
    table: Table,
    features: list[str],
    categorical: Collection[str] = (),
    chosen: Collection[str] = (),
    store: np.ndarray | None = None,
    is_file: bool = True,
) -> Survey:
    """Empties `table` as it goes, so that the data is held about once. `chosen` columns are never left out.

    Numbers go to the first free columns of `store`.
    """
    found, problems = Survey([], {}, {}), []
    for position, name in enumerate(features):
        cells = Cells(table, name, first_row=int(is_file))
        del table.columns[name]
        is_declared = name in categorical or (cells.is_declared_category and not is_file)
        may_leave_out = not (is_declared or name in chosen)
        try:
            if may_leave_out:
                _screen_kind(table, cells)
            if is_declared or not cells.looks_numeric():
                values, column = _read_levels(cells, is_declared, may_leave_out, is_file)
            else:
                advice = "; mend the cell, or use --categorical, --missing or --drop" * is_file
                values, column = cells.numbers(None, None if store is None else store[:, len(found.columns)], advice)
                if is_file and may_leave_out:
                    is_unnamed_first = position == 0 and not table.has_header and len(features) > 1
                    screening.screen_numbers(name, values, is_unnamed_first, 0 < position == len(found.unused))
            found.columns.append(column)
            found.values[name] = values
        except screening.Unusable as reason:
            found.unused[name] = str(reason)
        except ValueError as error:
            problems.append(str(error))
        if is_file and position % COLUMNS_PER_RELEASE == COLUMNS_PER_RELEASE - 1:
            pa.default_memory_pool().release_unused()
    if problems:
        raise ValueError(". Also, ".join(problems[:MAX_PROBLEMS]))
    return found


def _screen_kind(table: Table, cells: Cells) -> None:
    if cells.name in table.row_names or screening.ROW_NAMES.fullmatch(cells.name):
        raise screening.Unusable("holds row names")
    if pa.types.is_temporal(cells.kind):
        raise screening.Unusable("holds dates or times")
    if pa.types.is_nested(cells.kind) or isinstance(cells.kind, pa.BaseExtensionType):
        raise screening.Unusable(f"holds {cells.kind} values")


def _read_levels(cells: Cells, is_declared: bool, may_leave_out: bool, is_file: bool) -> tuple[Any, Column]:
    if cells.is_boolean:  # a sparse one is its own 0/1 column
        return cells.numbers()[0] if cells.is_sparse else cells.categories(), Column(cells.name, BOOLEANS)
    values = cells.categories()
    if may_leave_out:
        screening.screen_levels(values)
    screening.refuse_many_levels(cells.name, values.levels)
    if not is_declared:
        remedy = "with --categorical" if is_file else "by making it a category"
        screening.refuse_two_spellings(cells.name, values.levels, f"keep them apart {remedy}")
    return values, Column(cells.name, values.levels)


def held_levels(column: Column, values: Values) -> Column:
    """With only the levels that these values hold. Booleans keep both, so that they always get a weight."""
    is_open = isinstance(values, Categories) and column.levels != BOOLEANS
    return column._replace(levels=values.held()) if is_open else column  # type: ignore[union-attr]


def settle(shards: list[list[Column]]) -> list[Column]:
    """The columns, with the levels of all shards of the rows in order."""
    columns = [
        each[0] if each[0].levels is None else each[0]._replace(levels=in_order(_all_levels(each)))
        for each in zip(*shards, strict=True)
    ]
    names = Schema(columns, "", Classes()).feature_names
    if len(set(names)) < len(names):
        raise ValueError("a column is named like another column's level (name=level); rename it")
    return columns


def _all_levels(columns: Iterable[Column]) -> Iterable[str]:
    return (level for column in columns for level in column.levels or ())


def assemble(columns: list[Column], values: dict[str, Values], rows: int) -> Any:
    """X from surveyed values, which it takes out of `values`."""

    def coded(column: Column) -> Values:
        each = values.pop(column.name)
        return each.recoded(column.levels or []) if isinstance(each, Categories) else each

    has_stored = any(isinstance(each, Stored) for each in values.values())
    return design_matrix(columns, map(coded, columns), rows, has_stored)


def apply(table: Table, schema: Schema, first_row: int = 1) -> tuple[Any, list[Gap]]:
    """The X that a model expects. Empties `table` of the columns that it uses."""
    if table.sparse is not None:
        return _sparse_features(table.sparse, schema), []
    names, gaps = [table.find(column.name) for column in schema.columns], []

    def read(column: Column, name: str) -> Values:
        cells = Cells(table, name, first_row)
        table.columns[name] = None
        is_number = column.levels is None or (cells.is_sparse and column.levels == BOOLEANS)
        values = cells.numbers(column)[0] if is_number else cells.categories(column.levels or ())
        if has_missing(values):
            gaps.append(Gap(name, np.flatnonzero(is_missing(values)), []))
        if isinstance(values, Categories):
            spelled, values = values, values.matched(column.levels or [])
            if has_missing(values) and len(unseen := np.flatnonzero(is_missing(values) & ~is_missing(spelled))):
                gaps.append(Gap(name, unseen, spelled.take(unseen).held()))
        return values

    has_stored = any(isinstance(table.columns[name], Stored) for name in names)
    return design_matrix(schema.columns, map(read, schema.columns, names), table.rows, has_stored), gaps


def known_labels(cells: Cells, classes: Classes) -> np.ndarray:
    """y by a model's classes, with NaN for any other value."""
    is_number = is_plain_number(classes.positive) and cells.looks_numeric()
    return encode_labels(cells.numbers()[0] if is_number else cells.categories(classes[:2]), classes)


def name_by_position(table: Table, schema: Schema) -> None:
    """For a model whose training table had no names, and a table that lacks the names it gave."""
    assert schema.positions is not None
    table.columns = {name: column for name, column in table.columns.items() if name not in table.row_names}
    names, positions = list(table.columns), schema.positions
    if table.has_header:
        table.notes.append(f"The model knows no names, so it takes {listing(names)} by position.")
    without_target = [name for name in positions if name != schema.target]
    if len(names) == len(without_target) and (table.has_header or names[-1] == f"column{len(names)}"):
        table.columns = dict(zip(without_target, table.columns.values(), strict=True))
    elif len(names) == len(positions):
        table.columns = dict(zip(positions, table.columns.values(), strict=True))
    else:
        raise ValueError(
            f"the model takes columns by position; there are {len(names)} columns, "
            f"and it was trained on {len(positions)} with the target"
        )


def _sparse_features(matrix: Any, schema: Schema) -> Any:
    """Columns that the model never saw count as 0."""
    if not all(column.name.isdecimal() and column.levels is None for column in schema.columns):
        raise ValueError("this is an svmlight file, but the model was trained on named columns")
    indices = [int(column.name) for column in schema.columns]
    matrix.resize(matrix.shape[0], max(indices, default=0) + 1)
    return matrix[:, indices]
