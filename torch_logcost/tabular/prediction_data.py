"""From a table of new rows to the X that a saved model expects."""

from typing import Any

import numpy as np

from . import columns
from .cells import is_plain_number, listing, loosely
from .columns import Categories, Values, is_missing
from .design import design_matrix
from .schema import Column, Schema
from .tables import Table


def prediction_data(table: Table, schema: Schema) -> tuple[Any, np.ndarray, list[str]]:
    """X, the rows that cannot be predicted, and why."""
    if table.sparse is not None:
        return _sparse_features(table.sparse, schema), np.zeros(table.rows, bool), []
    if schema.positions is not None and not table.has_header:
        _name_by_position(table, schema.positions, schema.target)
    rows = len(np.trim_zeros(~table.empty_rows, "b"))  # an empty row between others keeps its place
    unusable, causes = np.zeros(rows, bool), []

    def read(column: Column) -> Values:
        name, levels = table.find(column.name), column.levels
        if levels is None:
            values: Values = columns.numbers(table, name)[:rows]
        else:
            found = columns.categories(
                table, name, all(map(is_plain_number, levels)) and columns.only_numbers(table, name)
            )
            values = Categories(found.levels, found.codes[:rows])
        table.columns[name] = None
        if (missing := is_missing(values)).any():
            causes.append(f"{missing.sum():,} missing in {name!r}")
        if isinstance(values, Categories) and levels is not None:
            spelled, values = values, values.recoded(levels, _codes_for(values.levels, levels))
            if (unseen := is_missing(values) & ~missing).any():
                examples = [spelled.levels[code] for code in np.unique(spelled.codes[unseen])]
                causes.append(f"{unseen.sum():,} with an unseen level of {name!r} ({listing(examples, 3)})")
        unusable[is_missing(values)] = True
        return values

    return design_matrix(schema.columns, map(read, schema.columns), rows), unusable, causes


def _codes_for(found: list[str], levels: list[str]) -> dict[str, int]:
    """Loose spellings match, unless the model itself tells such spellings apart."""
    exact, folded = ({spell(level): code for code, level in enumerate(levels)} for spell in (str, loosely))
    if len(folded) < len(exact):
        return exact
    return {level: folded[loosely(level)] for level in found if loosely(level) in folded}


def _name_by_position(table: Table, positions: list[str], target: str) -> None:
    without_target = [name for name in positions if name != target]
    if len(table.columns) == len(without_target) and list(table.columns)[-1] == f"column{len(without_target)}":
        table.columns = dict(zip(without_target, table.columns.values(), strict=True))
    elif list(table.columns) != positions:
        raise ValueError(
            f"the file has no header and {len(table.columns)} columns, but the training file had {len(positions)}"
        )


def _sparse_features(matrix: Any, schema: Schema) -> Any:
    """Columns that the model never saw count as 0."""
    if not all(name.isdecimal() and levels is None for name, levels in schema.columns):
        raise ValueError("this is an svmlight file, but the model was trained on named columns")
    indices = [int(column.name) for column in schema.columns]
    matrix.resize(matrix.shape[0], max(indices, default=0) + 1)
    return matrix[:, indices]
