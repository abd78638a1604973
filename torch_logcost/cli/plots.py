"""The picture of a training run: the descent, calibration, and what else applies to it."""

from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from .._files import replacing
from .._text import printable
from ..tabular.training_data import Training
from ..training.result import FitResult, Validation
from .report import Report
from .scores import probabilities

CALIBRATION_BINS = 10
MAX_POINTS, MARKED_STEPS = 3000, 200
MAX_LINES, NAMED_LINES, NAME_LENGTH = 300, 8, 24


def draw(
    path: Path, report: Report, least: float, logits: np.ndarray, shown: np.ndarray, lasso_path: list[FitResult]
) -> None:
    """`least` is the minimum of the cost, and `shown` marks the rows to judge calibration on."""
    data = report.data
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        extras = [partial(_boundary, report=report)] * (data.X.shape[1] == 2)
        extras += [partial(_path, results=lasso_path, data=data)] * bool(lasso_path)
        if report.result.validation is not None:
            extras.append(partial(_validation, curve=report.result.validation))
        panels = 2 + len(extras)
        figure = Figure(figsize=(4.4 * panels, 4), layout="constrained")
        axes = figure.subplots(1, panels)
        _descent(axes[0], report, least)
        weight = np.ones(len(data.y)) if data.weight is None else data.weight
        _calibration(axes[1], probabilities(logits[shown]), data.y[shown], weight[shown])
        axes[1].set_title(f"Calibration on the {'held-out' if report.held_out else 'fitted'} rows")
        for panel, extra in zip(axes[2:], extras, strict=True):
            extra(panel)
        with replacing(path) as stream:
            figure.savefig(stream, format=path.suffix[1:].lower(), dpi=120)


def _descent(axes: Any, report: Report, least: float) -> None:
    """J itself would look flat after the first steps."""
    result = report.result
    heights = np.array(result.history) - (least := min(least, *result.history))
    axes.plot(np.where(heights > 0, heights, np.nan), marker="." if len(heights) <= MARKED_STEPS else "")
    floor = "its lower limit" if result.status == "separated" or not least else "its minimum"
    axes.set(title=f"Descent ({result.status})", xlabel="step", ylabel=f"{report.cost_name}, above {floor} {least:.6g}")
    axes.xaxis.get_major_locator().set_params(integer=True)
    if heights.any():
        axes.set_yscale("log")
        decades = np.log10(heights[heights > 0])
        axes.set_ylim(10 ** np.floor(decades.min() - 0.05), 10 ** np.ceil(decades.max() + 0.05))
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter="")


def _calibration(axes: Any, predicted: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
    edges = np.quantile(predicted, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1])
    weights, expected, observed = (
        np.bincount(np.searchsorted(edges, predicted), weight * x) for x in (1, predicted, y)
    )
    axes.plot([0, 1], [0, 1], ":", color="gray")
    axes.plot(expected[weights > 0] / weights[weights > 0], observed[weights > 0] / weights[weights > 0], marker="o")
    axes.set(xlabel="predicted probability", ylabel="observed share of positives")


def _path(axes: Any, results: list[FitResult], data: Training) -> None:
    """In standard deviations, so that columns in different units can be compared."""
    weights = np.array([result.unit.weight.tolist() for result in results])
    kept = np.flatnonzero(weights.any(0))
    spreads = np.array([(data.X[:, [column]] @ np.ones(1)).std() for column in kept[: 10 * MAX_LINES]])
    effects, names = weights[:, kept[: len(spreads)]] * spreads, data.schema.feature_names
    for rank, line in enumerate(np.argsort(-np.abs(effects).max(0, initial=0))[:MAX_LINES]):
        name = printable(names[kept[line]]).lstrip("_")[:NAME_LENGTH]
        style = {"label": name} if rank < NAMED_LINES else {"color": "silver", "zorder": 1}
        axes.plot([result.l1 for result in results], effects[:, line], **style)
    axes.set(title="Lasso path", xlabel="l1", ylabel="weight × standard deviation")
    _falling_log_scale(axes)
    if len(kept):
        axes.legend(fontsize="x-small")


def _validation(axes: Any, curve: Validation) -> None:
    axes.errorbar(curve.penalties, curve.costs, curve.std_errors, marker=".", ecolor="silver")
    axes.axvline(curve.best, linestyle=":", color="gray")
    axes.set(title=f"Cross-validation: {curve.name} = {curve.best:.3g}", xlabel=curve.name, ylabel="held-out J")
    _falling_log_scale(axes)


def _falling_log_scale(axes: Any) -> None:
    """With plain ticks: the usual ones need the parsing of mathematics, which is off for the user's names."""
    axes.set_xscale("log")
    axes.xaxis.get_major_locator().set_params(numticks=6)
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter="", inverted=True)


def _boundary(axes: Any, report: Report) -> None:
    data, schema = report.data, report.data.schema
    step = -(-len(data.y) // MAX_POINTS)
    X, y = data.X[::step] @ np.eye(2), data.y[::step]
    for label, chosen in ((schema.classes.negative, y <= 0.5), (schema.classes.positive, y > 0.5)):
        axes.scatter(*X[chosen].T, s=14, label=printable(f"{schema.target} = {label}".lstrip("_")))
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    grid = np.stack(np.meshgrid(np.linspace(left, right), np.linspace(bottom, top)), -1)
    logits = report.result.unit(grid).detach().numpy()
    if logits.min() < 0 < logits.max():
        axes.contour(grid[..., 0], grid[..., 1], logits, levels=[0], colors="black")
    horizontal, vertical = map(printable, schema.feature_names)
    axes.set(title="Decision boundary", xlabel=horizontal, ylabel=vertical)
    axes.legend()
