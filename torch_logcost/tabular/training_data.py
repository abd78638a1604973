"""From a table and the options to X, y and the schema that will read new rows the same way."""

import shlex
from typing import Any, NamedTuple

import numpy as np

from . import columns
from .columns import Categories, Values, is_missing
from .design import design_matrix
from .labels import encode_labels
from .schema import Column, Schema
from .screening import objection, refuse_two_spellings
from .tables import Table


class Roles(NamedTuple):
    """What the user says of the columns. Lists of names are separated by commas."""

    target: str | None
    features: str | None
    drop: str | None
    categorical: str | None
    weight: str | None
    positive: str | None


class Training(NamedTuple):
    X: Any
    y: np.ndarray
    weight: np.ndarray | None
    schema: Schema
    dropped_rows: int
    missing: dict[str, int]
    are_counts: bool


def training_data(table: Table, options: Roles) -> Training:
    """Empties `table` as it goes, so that the data is held about once."""
    if table.sparse is not None and (options.features or options.drop or options.categorical or options.weight):
        raise ValueError("--features, --drop, --categorical and --weight do not apply to an svmlight file")
    if table.sparse is None and len(table.columns) < 2:
        raise ValueError("the file needs a target and a feature, separated by commas, semicolons or tabs")
    positions, filled = None if table.has_header else list(table.columns), ~table.empty_rows
    target, weight_name, features, categorical = _roles(table, options)
    read = {
        target: _read(table, target, not columns.looks_numeric(table, target), "; mend it, or choose another --target")
    }
    if weight_name:
        read[weight_name] = _read_weights(table, weight_name)
    # Numbers go straight to their place in X, which serves as it is if no row goes and no category comes.
    X: Any = np.empty((table.rows, len(features)), order="F")
    read |= _read_features(table, features, categorical, bool(options.features), X)

    missing = {name: count for name, values in read.items() if (count := int((is_missing(values) & filled).sum()))}
    kept = filled & ~np.any([is_missing(read[name]) for name in missing], axis=0)
    if not kept.any():
        worst = max(missing, key=missing.__getitem__, default=None)
        raise ValueError(
            f"every row lacks a value, most often in {worst!r}; see --drop" if worst else "the file has no rows"
        )
    rows: Any = slice(None) if kept.all() else kept
    if not kept.all() or any(isinstance(read[name], Categories) for name in features):
        X = None
    for name, values in read.items():
        read[name] = values.among(rows) if isinstance(values, Categories) else values[rows]
    weight: Any = read.pop(weight_name) if weight_name else None
    y, *classes, are_counts = encode_labels(target, read.pop(target), weight, options.positive)
    if table.sparse is None:
        described = [Column(name, getattr(values, "levels", None)) for name, values in read.items()]
        if X is None:
            X = design_matrix(described, (read.pop(name) for name in features), len(y))
    else:
        first = int(table.sparse[:, 0].nnz == 0)  # most files count from 1
        described, X = ([Column(str(j)) for j in range(first, table.sparse.shape[1])], table.sparse[rows, first:])
    schema = Schema(described, target, classes[0], classes[1], positions)
    if len(set(schema.feature_names)) < X.shape[1]:
        raise ValueError("a column is named like another column's level (name=level); rename it")
    return Training(X, y, weight, schema, int(filled.sum()) - len(y), missing, are_counts)


def _roles(table: Table, options: Roles) -> tuple[str, str | None, list[str], set[str]]:
    def find_all(names: str | None) -> list[str]:
        if names in table.columns:  # a single name may hold a comma
            return [names]
        return [table.find(name.strip()) for name in (names or "").split(",") if name.strip()]

    dropped, weight = find_all(options.drop), table.find(options.weight) if options.weight else None
    unused = {*dropped, weight}
    target = table.find(options.target) if options.target else list(table.columns)[-1]
    chosen, categorical = find_all(options.features), set(find_all(options.categorical))
    if target in (*unused, *chosen):
        raise ValueError(
            f"{target!r} is the target, so it cannot also be a feature, the weight or dropped; see --target"
        )
    if weight in chosen:
        raise ValueError(f"{weight!r} cannot be both the weight and a feature")
    features = [name for name in dict.fromkeys(chosen or table.columns) if name not in unused and name != target]
    if not features and table.sparse is None:
        raise ValueError("no feature column is left")
    return target, weight, features, categorical


def _read(table: Table, name: str, as_category: bool, advice: str, out: np.ndarray | None = None) -> Values:
    if as_category:
        values: Values = columns.categories(table, name, columns.only_numbers(table, name))
    else:
        values = columns.numbers(table, name, advice, out)
    del table.columns[name]
    columns.release_memory()
    return values


def _read_weights(table: Table, name: str) -> np.ndarray:
    weight = columns.numbers(table, name)
    if (weight < 0).any():
        row = int((weight < 0).argmax())
        raise ValueError(f"the weight {name!r} is {weight[row]:g} in row {row + 1}; weights cannot be negative")
    return weight


def _read_features(
    table: Table, features: list[str], categorical: set[str], chosen: bool, store: np.ndarray
) -> dict[str, Values]:
    read, objections, problems = {}, {}, []
    for name, space in zip(features, store.T, strict=True):
        try:
            as_category = name in categorical or not columns.looks_numeric(table, name)
            values = read[name] = _read(
                table, name, as_category, "; mend the cell, or use --categorical or --drop", space
            )
            is_chosen = name in categorical or (chosen and not as_category)
            if found := objection(name, values, name == features[0] and len(features) > 1, is_chosen):
                objections[name] = f"{name!r} {found}"
            elif isinstance(values, Categories) and name not in categorical:
                refuse_two_spellings(name, values.levels)
        except ValueError as error:
            problems.append(str(error))
    if objections:
        advice = f"leave {'them' if len(objections) > 1 else 'it'} out with --drop {shlex.quote(','.join(objections))}"
        problems.insert(0, f"column {', '.join(objections.values())}; {advice}")
    if problems:
        raise ValueError(". Also, ".join(problems[:3]))
    return read
