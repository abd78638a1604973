"""From a file's table and the user's options to X, y and the schema that will read new rows the same way."""

from typing import Any, NamedTuple

import numpy as np

from . import encoder
from .columns import Cells
from .labels import are_fractions, as_categories, choose_classes, class_counts, encode_labels
from .schema import Classes, Column, Schema
from .table import Table
from .values import Categories, Values, has_missing, is_missing

CLUSTER = "--cluster"  # its column may be a feature too, so it goes by this name
FEW_GROUPS = 8  # rows; with more, counts of successes would take more than two values


class Roles(NamedTuple):
    """What the user says of the columns. Lists of names are separated by commas."""

    target: str | None = None
    features: str | None = None
    drop: str | None = None
    categorical: str | None = None
    weight: str | None = None
    trials: str | None = None
    positive: str | None = None
    offset: str | None = None
    cluster: str | None = None


class Training(NamedTuple):
    X: Any
    y: np.ndarray
    weight: np.ndarray | None
    schema: Schema
    dropped_rows: int
    missing: dict[str, int]
    unused: dict[str, str]
    notes: list[str]
    trials: np.ndarray | None  # `weight` includes them
    offset: np.ndarray | None
    clusters: np.ndarray | None


class _Names(NamedTuple):
    target: str
    weight: str | None
    trials: str | None
    features: list[str]
    categorical: list[str]
    offset: str | None
    cluster: str | None


def training_data(table: Table, roles: Roles) -> Training:
    positions, filled = None if table.has_header else list(table.columns), ~table.empty_rows
    names = _find_roles(table, roles)
    response: dict[str, Any] = {names.target: _read_target(table, names)}
    response |= {name: _read_counts(table, name) for name in (names.weight, names.trials) if name}
    if names.offset:
        response[names.offset] = Cells(table, names.offset).numbers()[0]
    if names.cluster:
        response[CLUSTER] = Cells(table, names.cluster).categories()
    # Numbers go straight to their place in X, which serves as it is if no row goes and no category comes.
    X: Any = np.empty((table.rows, len(names.features)), order="F")
    columns, values, unused = encoder.survey(
        table, names.features, names.categorical, names.features if roles.features else (), X
    )
    if not filled.any():
        raise ValueError("the file has no rows")
    if not columns and table.sparse is None:
        reasons = "".join(f"; {name!r} {reason}" for name, reason in unused.items())
        raise ValueError(f"no feature column is left{reasons}" + ". --features overrules that" * bool(unused))

    gaps = {name: is_missing(each) & filled for name, each in (response | values).items() if has_missing(each)}
    kept = filled & ~np.any(list(gaps.values()), axis=0)
    _refuse_lost_class(names.target, response[names.target], kept, gaps)
    rows: Any = slice(None) if kept.all() else kept
    X = X[:, : len(columns)] if kept.all() and all(column.levels is None for column in columns) else None
    for read in (response, values):
        for name, each in read.items():
            read[name] = each.take(rows) if isinstance(each, Categories) else each[rows]  # type: ignore[index, assignment]
    y, weight, classes = _labels(names, response, roles.positive, np.flatnonzero(kept))

    if table.sparse is None:
        columns = encoder.settle([[encoder.held_levels(column, values[column.name]) for column in columns]])
        X = encoder.assemble(columns, values, len(y)) if X is None else X
    else:
        first = int(table.sparse[:, 0].nnz == 0)  # most files count from 1
        columns, X = [Column(str(j)) for j in range(first, table.sparse.shape[1])], table.sparse[rows, first:]
    schema = Schema(columns, names.target, classes, positions, table.missing, names.trials, names.offset)
    missing = {name: count for name, gap in gaps.items() if (count := int(gap.sum()))}
    by_row = (
        response.get(names.trials or ""),
        response.get(names.offset or ""),
        response[CLUSTER].codes if names.cluster else None,
    )
    return Training(X, y, weight, schema, int(filled.sum()) - len(y), missing, unused, table.notes, *by_row)


def split_names(table: Table, names: str | None) -> list[str]:
    if names in table.columns:  # a single name may hold a comma
        return [names]
    return [table.find(name.strip()) for name in (names or "").split(",") if name.strip()]


def _find_roles(table: Table, roles: Roles) -> _Names:
    if table.sparse is not None and any(roles._replace(target=None, positive=None)):
        raise ValueError("options that name columns, such as --features and --weight, do not apply to an svmlight file")
    if table.sparse is None and len(table.columns) < 2:
        raise ValueError("the file needs a target and a feature, separated by commas, semicolons, tabs or spaces")
    special = (roles.weight, roles.trials, roles.offset, roles.cluster)
    weight, trials, offset, cluster = (table.find(name) if name else None for name in special)
    taken = {*split_names(table, roles.drop), weight, trials, offset, cluster}
    ordinary = [name for name in table.columns if name not in table.row_names] or list(table.columns)
    target = table.find(roles.target) if roles.target else ordinary[-1]
    chosen = split_names(table, roles.features)
    if target in (*taken, *chosen):
        raise ValueError(f"{target!r} is the target, so it cannot also have another role, or be dropped; see --target")
    if both := [
        name for name in (weight, trials, offset) if name and [*chosen, weight, trials, offset].count(name) > 1
    ]:
        raise ValueError(f"{both[0]!r} cannot be more than one of a feature, the weight, the trials and the offset")
    taken -= {cluster} & {*chosen}
    features = [name for name in dict.fromkeys(chosen or table.columns) if name not in taken and name != target]
    return _Names(target, weight, trials, features, split_names(table, roles.categorical), offset, cluster)


def _read_target(table: Table, names: _Names) -> Values:
    cells = Cells(table, names.target)
    if names.trials or cells.looks_numeric():
        return cells.numbers(advice="; mend it, or choose another --target")[0]
    return cells.categories()


def _read_counts(table: Table, name: str) -> np.ndarray:
    counts = Cells(table, name).numbers()[0]
    if (counts < 0).any():
        row = int((counts < 0).argmax())
        raise ValueError(f"{name!r} is {counts[row]:g} in row {row + 1}; weights and trials cannot be negative")
    return counts


def _refuse_lost_class(name: str, target: Any, kept: np.ndarray, gaps: dict[str, np.ndarray]) -> None:
    """Names the column whose missing values took all rows, or all but those of one class."""
    if not gaps:
        return
    labels = target.codes if isinstance(target, Categories) else target
    left = labels[kept]
    lost = ~kept & ~is_missing(target) & (labels != left[0]) if len(left) else ~kept
    if not len(left) or (lost.any() and (left == left[0]).all()):
        worst = max(gaps, key=lambda column: np.count_nonzero(gaps[column] & lost))
        rows = f"every row with another class of {name!r}" if len(left) else "every row"
        raise ValueError(f"{rows} lacks a value, most often in {worst!r}; see --drop and --missing")


def _labels(
    names: _Names, response: dict[str, Any], positive: str | None, row_numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None, Classes]:
    target, subject = response[names.target], f"the target {names.target!r}"
    weight = response[names.weight] if names.weight else None
    if names.trials:
        trials = response[names.trials]
        if (wrong := (target < 0) | (target > trials) | (target % 1 != 0)).any():
            row = wrong.argmax()
            raise ValueError(
                f"with --trials {subject} must count successes, but row {row_numbers[row] + 1} has {target[row]:g} "
                f"out of {trials[row]:g}; for shares, use --weight"
            )
        target, weight = target / np.where(trials > 0, trials, 1), trials if weight is None else weight * trials
    elif weight is not None and positive is None and _may_count_successes(target, weight):
        raise ValueError(
            f"{subject} looks like a count of successes out of {names.weight!r}; say so with --trials {names.weight} "
            "in place of --weight, or name the positive class with --positive"
        )
    if not isinstance(target, Categories) and (names.trials or are_fractions(target)):
        classes = choose_classes(subject, class_counts(Categories(["0", "1"], np.arange(2))), positive)
    else:
        target = as_categories(target)
        advice = "; name one against the rest with --positive, use --trials for counts, or choose another --target"
        classes = choose_classes(subject, class_counts(target), positive, advice)
    return encode_labels(target, classes), weight, classes


def _may_count_successes(target: Any, weight: np.ndarray) -> bool:
    if isinstance(target, Categories) or target.max() <= 1 or not ((target >= 0) & (target <= weight)).all():
        return False
    return (
        not (target % 1).any() and not (weight % 1).any() and (len(target) <= FEW_GROUPS or len(np.unique(target)) > 2)
    )
