"""`torch-logcost train`."""

import contextlib
import importlib.util
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._text import counted
from ..model_file import Model, write_model
from ..tabular.readers import read_table
from ..tabular.training_data import Roles, Training, training_data
from .options import listed, text_options
from .output import say
from .scores import logits_of, score

if TYPE_CHECKING:
    from ..training.result import FitResult

PATH_POINTS, PATH_TOL = 40, 1e-8
EXAMPLE = Path(__file__).parent / "data" / "wdbc.csv"
NOT_CONVERGED = 3
HEAD_START = 0.05  # seconds, for the part of reading that does need Python's lock


def train(options: Namespace) -> int:
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    if options.folds is not None and "cv" not in (options.l1, options.l2):
        raise ValueError("--folds needs --l1 cv or --l2 cv")
    sandwich = "cluster" if options.cluster else "robust" if options.robust else None
    if sandwich and (other := next((name for name in ("l1", "l2", "firth") if getattr(options, name)), None)):
        raise ValueError(f"--{sandwich} cannot be used with --{other}, which gives no sandwich errors")
    # Reading leaves Python's lock free, so torch and the kernels load in its shadow.
    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(_read, options)
        wait([reading], HEAD_START)
        from ..training.data.centring import naming_columns
        from ..training.fit import fit_quietly

        if not reading.done():
            fit_quietly(np.eye(3, 2, order="F"), np.array([0.5, 0.4, 0.6]))  # loads numba and the kernels
        data = reading.result()
    _say_what_was_left_out(data)
    with _naming_a_full_card(), naming_columns(data.schema.feature_names):
        return _fit_and_report(data, options)


def _say_what_was_left_out(data: Training) -> None:
    for note in data.notes:
        say(note)
    if data.unused:
        reasons = "; ".join(f"{name!r} {reason}" for name, reason in data.unused.items())
        say(f"Left out {counted(len(data.unused), 'column')}: {reasons}. --features or --categorical overrules that.")
    if data.dropped_rows:
        counts = ", ".join(f"{count:,} in {name!r}" for name, count in data.missing.items())
        say(f"Dropped {counted(data.dropped_rows, 'row')} for missing values: {counts}.")


def _fit_and_report(data: Training, options: Namespace) -> int:
    from ..training.fit import fit_quietly
    from .report import Report, as_json, as_text

    held = _held_out_rows(data.y, options.holdout)
    weight = data.weight if not held.any() else ~held * (1.0 if data.weight is None else data.weight)
    shared = {name: getattr(options, name) for name in ("standardize", "max_iter", "device")}
    shared |= {
        "sample_weight": weight,
        "offset": data.offset,
        "bias": not options.no_bias,
        "progress": sys.stderr.isatty(),
    }
    own = {
        name: value
        for name in ("l1", "l2", "folds", "firth", "solver", "lr")
        if (value := getattr(options, name)) is not None
    }
    result = fit_quietly(data.X, data.y, **shared, **own)  # the report says how it ended
    result.column_names = data.schema.feature_names
    if options.weight and data.trials is not None:
        _repeat_binomials(result, data, weight)
    model = Model.of(result, data.schema)
    logits = logits_of(data.X, model.state) + (0 if data.offset is None else data.offset)
    fitted, held_out = (
        score(logits[rows], data.y[rows], None if data.weight is None else data.weight[rows]) if rows.any() else None
        for rows in (~held, held)
    )
    assert fitted is not None
    report = Report(data, result, fitted, held_out, options.robust, bool(result.l1 or result.l2 or options.firth))
    shown = as_json(report) if options.json else as_text(report)

    converged = result.status == "converged"
    if options.out and not converged and options.out.exists():
        say(f"{options.out} is left as it was, because this fit ended as {result.status}.")
    elif options.out:
        write_model(options.out, model)
    if options.plot:
        from .plots import draw

        # A descent that was cut short has not seen the minimum that its height is measured from.
        is_short = result.status in ("max_iter", "diverged")
        full = own | {"l1": result.l1, "l2": result.l2, "solver": "auto", "lr": None, "max_iter": None}
        least = (fit_quietly(data.X, data.y, **shared | full) if is_short else result)._infimum
        draw(options.plot, report, least, logits, held if held.any() else ~held, _lasso_path(data, result, shared))
    if options.file is None and not options.json:
        print("Data: Wisconsin Diagnostic Breast Cancer (UCI, CC BY 4.0).")
        shown += f"\n\n{_suggestion(options, result.status)}"
    print(shown, flush=True)
    return 0 if converged else NOT_CONVERGED


def _suggestion(options: Namespace, status: str) -> str:
    """For someone who is trying the built-in data."""
    if options.lr is None:
        return "Next, try --lr 1e-5 for the textbook fixed-step descent, or --plot descent.png to see J fall."
    if status == "diverged":
        return "Next, try an --lr ten times smaller, or --plot descent.png to see J rise."
    return "Next, try an --lr ten times larger, or --plot descent.png to see J fall."


@contextlib.contextmanager
def _naming_a_full_card() -> Iterator[None]:
    from ..training.data.devices import is_out_of_memory

    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise MemoryError("the GPU is full; use --device cpu or auto") from None


def _repeat_binomials(result: "FitResult", data: Training, weight: Any) -> None:
    """A weight repeats a group of trials, where `fit` saw one larger group."""
    import torch

    from ..training.likelihood import log_binomials

    y, trials, weight = (torch.tensor(each, dtype=torch.float64) for each in (data.y, data.trials, weight))
    change = float((log_binomials(y, trials) * weight / trials).nansum() - log_binomials(y, weight).sum())
    result.log_likelihood, result.aic = result.log_likelihood + change, result.aic - 2 * change


def _lasso_path(data: Training, result: "FitResult", options: dict[str, Any]) -> "list[FitResult]":
    """From where every weight is 0 down to the result's own penalty."""
    from ..training.fit import fit_path

    if not result.l1:
        return []
    l1s = np.geomspace(max(result._strongest_l1, 2 * result.l1), result.l1, PATH_POINTS)
    with warnings.catch_warnings(action="ignore"):  # the report says how the last one ended
        return fit_path(data.X, data.y, result.l2, l1s=l1s, tol=PATH_TOL, **options)


def _read(options: Namespace) -> Training:
    if sys.platform == "linux":  # there it is this thread's alone, and Arrow's; the imports cannot be shared out
        os.nice(10)
    table = read_table(
        options.file or EXAMPLE,
        text_options(options)._replace(as_text=[*listed(options.categorical), *filter(None, [options.cluster])]),
    )
    return training_data(table, Roles(*(getattr(options, name) for name in Roles._fields)))


def _held_out_rows(y: np.ndarray, fraction: float | None) -> np.ndarray:
    """That share of each class, the same on every run."""
    held = np.zeros(len(y), bool)
    if fraction is not None:
        random = np.random.default_rng(0)
        for rows in (np.flatnonzero(y > 0.5), np.flatnonzero(y <= 0.5)):
            held[random.permutation(rows)[: min(round(fraction * len(rows)), len(rows) - 1)]] = True
        if not held.any():
            raise ValueError(f"--holdout {fraction:g} of {len(y)} rows holds out none")
    return held
