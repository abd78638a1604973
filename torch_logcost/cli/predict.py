"""`torch-logcost predict`. One product with a vector does not repay loading torch, so it uses NumPy."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterator

import numpy as np

from .._files import replacing
from .._text import counted
from ..model_file import read_model
from ..tabular import encoder
from ..tabular.columns import Cells
from ..tabular.readers import read_table
from ..tabular.schema import Column, Schema
from ..tabular.table import Table
from ..tabular.training_data import split_names
from ..tabular.values import Categories
from .options import listed, text_options
from .output import csv_cell, say
from .scores import logits_of, probabilities, score

ROWS_AT_A_TIME = 2**16
OWN_COLUMNS = ["probability", "prediction"]


def predict(options: Namespace) -> int:
    state, schema, status = read_model(options.model)
    if state["weight"].ndim > 1:
        raise ValueError(f"{options.model} has {len(state['weight'])} labels, and predict takes one; use load_model")
    table = _read(options, schema)
    kept = {name: Cells(table, name).as_text() for name in split_names(table, options.keep)}
    if clashes := [name for name in kept if name in OWN_COLUMNS]:
        raise ValueError(f"--keep {clashes[0]} would give the output two columns of that name")
    y, weight = _labels(table, schema)
    rows = len(np.trim_zeros(~table.empty_rows, "b"))  # an empty row between others keeps its place
    offset, missing = _offset(table, schema)
    X, gaps = encoder.apply(table, schema)
    logits, gaps = logits_of(X, state) + offset, gaps + missing
    for gap in gaps:
        logits[gap.rows] = np.nan
    logits, gaps = logits[:rows], [gap._replace(rows=gap.rows[gap.rows < rows]) for gap in gaps]
    unscored = int(np.isnan(logits).sum())
    why = "; ".join(str(gap) for gap in gaps if len(gap.rows)) or "their values are not finite"
    if unscored == rows:
        raise ValueError(f"no row can be scored: {why if rows else 'the file has no rows'}")

    with contextlib.nullcontext(sys.stdout.buffer) if options.out is None else replacing(options.out) as stream:
        stream.writelines(_csv(logits, schema, kept))
        stream.flush()
    for note in table.notes:
        say(note)
    if status not in ("converged", None):
        say(f"warning: the fit of this model ended as {status}, so its probabilities are not to be trusted.")
    if unscored:
        say(f"{unscored:,} of {rows:,} rows have no prediction: {why}.")
    if y is not None:
        _report_scores(logits, y[:rows], None if weight is None else weight[:rows], schema.target)
    return 0


def _read(options: Namespace, schema: Schema) -> Table:
    """Numbers are read with the marks that they had in training."""
    given, names = text_options(options), [column.name for column in schema.columns]
    marks = {column.decimal for column in schema.columns}
    unusual = [name for name, levels, decimal, _ in schema.columns if levels is not None or decimal == ","]
    table = read_table(
        options.file,
        given._replace(
            is_unnamed=schema.positions is not None,
            missing=schema.missing if given.missing is None else given.missing,
            as_text=[*unusual, *listed(options.keep), *[options.keep] * bool(options.keep)],
            names=names if given.header is None else (),
            trained_decimal="." if "." in marks else None,
        ),
    )
    if table.sparse is None and schema.positions is not None and not (table.has_header and all(map(table.has, names))):
        encoder.name_by_position(table, schema)
    return table


def _offset(table: Table, schema: Schema) -> tuple[np.ndarray | float, list[encoder.Gap]]:
    """And the rows that lack it."""
    if schema.offset is None:
        return 0.0, []
    if not table.has(schema.offset):
        raise ValueError(f"the model was fitted with an offset, so the file needs the column {schema.offset!r}")
    values, gaps = encoder.apply(table, schema._replace(columns=[Column(schema.offset, decimal=_decimal(schema))]))
    return values @ np.ones(1), gaps


def _decimal(schema: Schema) -> str | None:
    return next((column.decimal for column in schema.columns if column.decimal), None)


def _labels(table: Table, schema: Schema) -> tuple[np.ndarray | None, np.ndarray | None]:
    """y and its weights, if the file has the target."""
    if not all(table.has(name) for name in (schema.target, schema.trials) if name):
        return None, None
    try:
        target = Cells(table, table.find(schema.target))
        if not schema.trials:
            return encoder.known_labels(target, schema.classes), None
        successes, trials = target.numbers()[0], Cells(table, table.find(schema.trials)).numbers()[0]
    except ValueError as error:  # the predictions do not depend on it
        say(f"No scores: {error}.")
        return None, None
    shares = np.divide(
        successes,
        trials,
        out=np.full(len(trials), np.nan),
        where=(successes >= 0) & (successes <= trials) & (trials > 0),
    )
    return shares if schema.classes.positive == "1" else 1 - shares, trials


def _report_scores(logits: np.ndarray, y: np.ndarray, weight: np.ndarray | None, target: str) -> None:
    if (known := ~np.isnan(logits + y)).any():
        rows = slice(None) if known.all() else known
        scores = score(logits[rows], y[rows], None if weight is None else weight[rows])
        auc = f", AUC {scores.auc:.4f}" * (scores.auc == scores.auc)
        figures = f"J = {scores.cost:.9f}, accuracy {scores.accuracy:.4f}{auc}"
        say(f"Against {target!r} in {counted(scores.rows, 'row')}: {figures}.")


def _csv(logits: np.ndarray, schema: Schema, kept: dict[str, Categories]) -> Iterator[bytes]:
    yield (",".join([*map(csv_cell, kept), *OWN_COLUMNS]) + "\n").encode()
    classes = [csv_cell(schema.classes.negative), csv_cell(schema.classes.positive)]
    spelled = [(np.array([*map(csv_cell, column.levels), ""], object), column.codes) for column in kept.values()]
    for start in range(0, len(logits), ROWS_AT_A_TIME):
        part = logits[start : start + ROWS_AT_A_TIME]
        pairs = zip(probabilities(part).tolist(), (part > 0).tolist(), strict=True)
        lines = [f"{p:.12g},{classes[positive]}\n" if p == p else ",\n" for p, positive in pairs]
        copied = [cells[codes[start : start + len(part)]] for cells, codes in spelled]
        yield "".join(map(",".join, zip(*copied, lines, strict=True)) if copied else lines).encode()
