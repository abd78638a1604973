"""The picture of a training run: J against steps, calibration and, for two features, the boundary."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from .._files import replacing
from .._text import printable
from .report import Report
from .scores import probabilities

CALIBRATION_BINS = 10
MAX_POINTS = 3000


def draw(path: Path, report: Report, logits: np.ndarray, shown: np.ndarray) -> None:
    """`shown` marks the rows to judge calibration on."""
    data = report.data
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        panels = 3 if data.X.shape[1] == 2 else 2
        figure = Figure(figsize=(4.4 * panels, 4), layout="constrained")
        axes = figure.subplots(1, panels)
        axes[0].plot(report.result.history, marker=".")
        axes[0].set(title=f"Descent ({report.result.status})", xlabel="step", ylabel="J")
        weight = np.ones(len(data.y)) if data.weight is None else data.weight
        _calibration(axes[1], probabilities(logits[shown]), data.y[shown], weight[shown])
        axes[1].set_title(f"Calibration on the {'held-out' if report.held_out else 'fitted'} rows")
        if panels == 3:
            _boundary(axes[2], report)
        with replacing(path) as stream:
            figure.savefig(stream, format=path.suffix[1:].lower(), dpi=120)


def _calibration(axes: Any, predicted: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
    edges = np.quantile(predicted, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1])
    mass, expected, observed = (np.bincount(np.searchsorted(edges, predicted), weight * x) for x in (1, predicted, y))
    axes.plot([0, 1], [0, 1], ":", color="gray")
    axes.plot(expected[mass > 0] / mass[mass > 0], observed[mass > 0] / mass[mass > 0], marker="o")
    axes.set(xlabel="predicted probability", ylabel="observed share of positives")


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
