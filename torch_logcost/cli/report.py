"""A finished training run, as a table for people or as JSON for programs."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from .._text import aligned, counted, printable
from ..tabular.training_data import Training
from ..training.inference import MAX_TABLE_ROWS, Inference
from ..training.likelihood import Likelihood
from ..training.result import FitResult
from .scores import Scores

STEPS_SHOWN = (0, 1, 2, 3, 5, 10, 30, 100, 1000)
_ODDS_RATIOS = (
    "An odds ratio is exp(coefficient × per), where per is a standard deviation, or the gap between two values."
)
SPREAD_ROWS = 20_000  # from which a standard deviation is taken to two digits


class Report(NamedTuple):
    data: Training
    result: FitResult
    fitted: Scores
    held_out: Scores | None
    is_robust: bool  # by the user's wish
    is_penalised: bool  # by l1, l2 or Firth

    @property
    def cost_name(self) -> str:
        return "J + penalty" if self.is_penalised else "J"


def _table(report: Report) -> tuple[Inference, str]:
    """And why it has no standard errors, if it has none."""
    result, data = report.result, report.data
    try:
        # Trials are counts, so it is the weight column alone that must be whole.
        repeats = 1.0 if data.trials is None else np.where(data.trials > 0, data.trials, 1)
        robust = data.weight is not None and not np.allclose(
            data.weight / repeats, np.round(data.weight / repeats), 1e-14, 0
        )
        return result.inference(
            robust=robust or report.is_robust or data.clusters is not None, clusters=data.clusters
        ), ""
    except ValueError as error:
        return result._table(), f"{str(error)[0].upper()}{str(error)[1:]}."


def as_json(report: Report) -> str:
    def finite(value: Any) -> Any:
        return value if math.isfinite(value) else None

    data, result, fitted, held_out, *_ = report
    table, names, has_bias = _table(report)[0], data.schema.feature_names, result.unit.bias is not None
    errors, p_values = ([finite(value) for value in values.tolist()] for values in (table.std_errors, table.p_values))
    intervals = [
        [low, high] if low == low else None
        for low, high in zip(table.lower.tolist(), table.upper.tolist(), strict=True)
    ]
    return json.dumps(
        {
            "status": result.status,
            "cost": result.cost,
            "iterations": result.iterations,
            "l1": result.l1,
            "l2": result.l2,
            "rows": fitted.rows,
            "dropped_rows": data.dropped_rows,
            "unused_columns": data.unused,
            "positive_class": data.schema.classes.positive,
            "intercept": 0.0 if result.unit.bias is None else result.unit.bias.item(),
            "coefficients": dict(zip(names, result.unit.weight.tolist(), strict=True)),
            "std_errors": dict(zip(names, errors[has_bias:], strict=True)),
            "p_values": dict(zip(names, p_values[has_bias:], strict=True)),
            "intervals": dict(zip(names, intervals[has_bias:], strict=True)),
            "intercept_std_error": errors[0] if has_bias else None,
            "std_error_kind": table.kind or None,
            **{name: finite(getattr(result, name)) for name in Likelihood._fields},
            "accuracy": fitted.accuracy,
            "auc": finite(fitted.auc),
            "holdout": held_out and {name: finite(value) for name, value in held_out._asdict().items()},
            "message": result.message,
        }
    )


def _descent(report: Report) -> list[str]:
    history, last = report.result.history, report.result.iterations
    reported = int(np.argmin(history)) if report.result.status == "diverged" else last
    steps = sorted({*(step for step in STEPS_SHOWN if step < last), reported, last})
    return aligned([["step", report.cost_name], *([str(step), f"{history[step]:.9f}"] for step in steps)])


def _rises(data: Training, columns: np.ndarray) -> np.ndarray:
    """For the odds ratios. A rise of 1 can be far outside a raw column's range, or far too small to show."""
    rows = np.random.default_rng(0).choice(len(data.y), min(len(data.y), SPREAD_ROWS), replace=False)
    shown, rises = columns[:MAX_TABLE_ROWS], np.ones(len(columns))
    rows, chosen = np.sort(rows), np.maximum(shown, 0)
    X = data.X[np.ix_(rows, chosen)] if isinstance(data.X, np.ndarray) else data.X[rows][:, chosen]
    for place, values in enumerate((X @ np.eye(len(shown))).T):
        low, high = values.min(), values.max()
        rises[place] = (high - low or 1) if np.isin(values, (low, high)).all() else f"{(values - low).std():.2g}"
    return np.where(columns < 0, np.nan, rises)


def as_text(report: Report) -> str:
    data, result, fitted, held_out, *_ = report
    (table, note), schema = _table(report), data.schema
    lines = [
        f"Target {schema.target}: the positive class is {schema.classes.positive}, against {schema.classes.negative}."
    ]
    if baselines := [f"{column.name}={column.levels[0]}" for column in schema.columns if column.levels]:
        lines.append(f"Baselines: {', '.join(baselines)}.")
    columns = np.arange(-(result.unit.bias is not None), result.unit.in_features)  # −1 is the intercept
    if result.l1:
        kept = result.unit.weight.count_nonzero()
        note = f"The lasso kept {kept:,} of {counted(result.unit.in_features, 'column')}. {note}"
        rows = np.flatnonzero(table.estimates.numpy())
        table, columns = table.only(rows.tolist()), columns[rows]
    lines += ["", *_descent(report), "", *table._text(_rises(data, columns)).splitlines(), *[note] * bool(note)]
    lines += [*["The intervals are for the coefficients."] * bool(table.kind), _ODDS_RATIOS, ""]
    cells = [
        [name, f"{scores.rows:,}", f"{scores.cost:.9f}", f"{scores.accuracy:.4f}", f"{scores.auc:.4f}"]
        for name, scores in (("fitted", fitted), ("held out", held_out))
        if scores
    ]
    lines += [*aligned([["", "rows", "J", "accuracy", "AUC"], *cells]), ""]
    figures = f"Log-likelihood {result.log_likelihood:.3f}, deviance {result.deviance:.3f}"
    aic = f", AIC {result.aic:.3f}" * math.isfinite(result.aic)
    lines.append(f"{figures}, null deviance {result.null_deviance:.3f}{aic}.")
    if (curve := result.validation) is not None:
        best = curve.costs.argmin()
        held = f"{curve.costs[best]:.6f} ± {curve.std_errors[best]:.6f}"
        lines.append(f"Cross-validation chose {curve.name} = {curve.best:.6g}, with a held-out J of {held}.")
    if report.is_penalised:
        lines.append(f"With the penalty, the cost is {result.cost:.9f}.")
    lines.append(f"Stopped after {result.iterations} steps: {result.status}. {result.message}")
    return "\n".join(map(printable, lines))
