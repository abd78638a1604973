"""A finished training run, as a table for people or as JSON for programs."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from ..tabular.training_data import Training
from ..training.result import FitResult
from .scores import Scores
from .text import printable

MAX_TABLE_ROWS = 300


class Report(NamedTuple):
    data: Training
    result: FitResult
    fitted: Scores
    held_out: Scores | None


def _terms(report: Report) -> tuple[list[tuple[str, float, float]], str]:
    """(name, coefficient, standard error) with the intercept first, and why errors are absent if they are."""
    unit, names = report.result.unit, report.data.schema.feature_names
    values = unit.weight.tolist()
    if unit.bias is not None:
        names, values = ["(intercept)", *names], [unit.bias.item(), *values]
    try:
        errors, note = report.result.inference().std_errors.tolist(), ""
    except ValueError as error:
        errors, note = [math.nan] * len(names), f"{str(error).capitalize()}."
    return list(zip(names, values, errors, strict=True)), note


def as_json(report: Report) -> str:
    def finite(value: Any) -> Any:
        return value if math.isfinite(value) else None

    data, result, fitted, held_out = report
    terms = _terms(report)[0]
    _, intercept, intercept_error = ("", 0.0, math.nan) if result.unit.bias is None else terms.pop(0)
    return json.dumps(
        {
            "status": result.status,
            "cost": result.cost,
            "iterations": result.iterations,
            "rows": fitted.rows,
            "dropped_rows": data.dropped_rows,
            "positive_class": data.schema.positive_class,
            "intercept": intercept,
            "coefficients": {name: value for name, value, _ in terms},
            "std_errors": {name: finite(error) for name, _, error in terms},
            "intercept_std_error": finite(intercept_error),
            "accuracy": fitted.accuracy,
            "auc": finite(fitted.auc),
            "holdout": held_out and {name: finite(value) for name, value in held_out._asdict().items()},
            "message": result.message,
        }
    )


def as_text(report: Report) -> str:
    data, result, fitted, held_out = report
    (terms, note), schema = _terms(report), data.schema
    lines = [f"Target {schema.target}: the positive class is {schema.positive_class}, against {schema.negative_class}."]
    if baselines := [f"{name}={levels[0]}" for name, levels in schema.columns if levels]:
        lines.append(f"Baselines: {', '.join(baselines)}.")
    if len(terms) > MAX_TABLE_ROWS:
        note = f"These are the first {MAX_TABLE_ROWS} of {len(terms):,}; --json gives all. {note}"
    with np.errstate(over="ignore"):
        cells = [
            [name, f"{value:.6g}", f"{error:.6g}" if math.isfinite(error) else "-", f"{np.exp(value):.6g}"]
            for name, value, error in terms[:MAX_TABLE_ROWS]
        ]
    lines += ["", *_aligned([["", "coefficient", "std error", "odds ratio"], *cells]), *[note] * bool(note), ""]
    cells = [
        [name, f"{scores.rows:,}", f"{scores.cost:.9f}", f"{scores.accuracy:.4f}", f"{scores.auc:.4f}"]
        for name, scores in (("fitted", fitted), ("held out", held_out))
        if scores
    ]
    lines += [*_aligned([["", "rows", "J", "accuracy", "AUC"], *cells]), ""]
    if result.l2:
        lines.append(f"With the penalty, the cost is {result.cost:.9f}.")
    lines.append(f"Stopped after {result.iterations} steps: {result.status}. {result.message}")
    return "\n".join(map(printable, lines))


def _aligned(rows: list[list[str]]) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in rows]
    first, *others = (min(48, max(map(len, column))) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
