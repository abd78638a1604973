"""`torch-logcost predict`. One product with a vector does not repay loading torch, so it uses NumPy."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._files import replacing
from ..model_file import read_model
from ..tabular.prediction_data import prediction_data
from ..tabular.schema import Schema
from ..tabular.tables import read_table
from .text import csv_cell, say

ROWS_AT_A_TIME = 2**16


def predict(options: Namespace) -> int:
    state, schema = read_model(options.model)
    table = read_table(options.file, as_text=[name for name, levels in schema.columns if levels is not None])
    X, unusable, causes = prediction_data(table, schema)
    logits = np.where(unusable, np.nan, logits_of(X, state))
    if options.out is None:
        sys.stdout.buffer.writelines(_csv(logits, schema))
        sys.stdout.flush()
    else:
        with replacing(options.out) as stream:
            stream.writelines(_csv(logits, schema))
    if empty := np.isnan(logits).sum():
        why = "; ".join(causes) or "their values are not finite"
        say(f"{empty:,} of {len(logits):,} rows have no prediction: {why}.")
    return 0


def logits_of(X: Any, state: dict[str, np.ndarray]) -> np.ndarray:
    return X @ state["weight"] + state.get("bias", 0.0)


def probabilities(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def _csv(logits: np.ndarray, schema: Schema) -> Iterator[bytes]:
    yield b"probability,prediction\n"
    classes = [csv_cell(schema.negative_class), csv_cell(schema.positive_class)]
    for start in range(0, len(logits), ROWS_AT_A_TIME):
        part = logits[start : start + ROWS_AT_A_TIME]
        pairs = zip(probabilities(part).tolist(), (part > 0).tolist(), strict=True)
        yield "".join([f"{p:.12g},{classes[positive]}\n" if p == p else ",\n" for p, positive in pairs]).encode()
