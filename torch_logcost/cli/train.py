"""`torch-logcost train`."""

import importlib.util
import sys
import warnings
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ..model_file import write_model
from ..tabular.tables import read_table
from ..tabular.training_data import Roles, Training, training_data
from .predict import logits_of
from .text import say

EXAMPLE = Path(__file__).parent / "data" / "wdbc.csv"
NOT_CONVERGED = 3


def train(options: Namespace) -> int:
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    # Reading leaves Python's lock free, so torch and the kernels load in its shadow.
    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(_read, options)
        from ..training.fit import fit
        from ..training.result import ConvergenceWarning
        from .report import Report, as_json, as_text
        from .scores import score

        if not reading.done():
            score(np.zeros(1), np.zeros(1), None)  # loads numba
        data = reading.result()
    if data.are_counts:
        say(f"{data.schema.target!r} is read as a count of positives, out of each row's weight.")
    if data.dropped_rows:
        counts = ", ".join(f"{count:,} in {name!r}" for name, count in data.missing.items())
        say(f"Dropped {data.dropped_rows:,} rows for missing values: {counts}.")

    held = _held_out_rows(data.y, options.holdout)
    weight = data.weight if not held.any() else ~held * (1.0 if data.weight is None else data.weight)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the report says it
        result = fit(
            data.X,
            data.y,
            sample_weight=weight,
            bias=not options.no_bias,
            progress=sys.stderr.isatty(),
            **{name: getattr(options, name) for name in ("l2", "solver", "lr", "max_iter", "device")},
        )
    result.column_names = data.schema.feature_names
    state = {name: values.numpy() for name, values in result.unit.state_dict().items()}
    logits = logits_of(data.X, state)
    fitted, held_out = (
        score(logits[rows], data.y[rows], None if data.weight is None else data.weight[rows]) if rows.any() else None
        for rows in (~held, held)
    )
    assert fitted is not None
    report = Report(data, result, fitted, held_out)
    shown = as_json(report) if options.json else as_text(report)

    converged = result.status == "converged"
    if options.out and not converged and options.out.exists():
        say(f"{options.out} is left as it was, because this fit ended as {result.status}.")
    elif options.out:
        write_model(options.out, state, data.schema)
    if options.plot:
        from .plots import draw

        draw(options.plot, report, logits, held if held.any() else ~held)
    if options.file is None and not options.json:
        print("Data: Wisconsin Diagnostic Breast Cancer (UCI, CC BY 4.0).")
    print(shown, flush=True)
    return 0 if converged else NOT_CONVERGED


def _read(options: Namespace) -> Training:
    as_text = [name.strip() for name in (options.categorical or "").split(",") if name.strip()]
    return training_data(
        read_table(options.file or EXAMPLE, as_text), Roles(*(getattr(options, name) for name in Roles._fields))
    )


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
