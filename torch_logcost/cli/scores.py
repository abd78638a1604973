"""How well logits fit labels. A weighted or fractional row counts as that much of each class."""

from typing import NamedTuple

import numpy as np
import torch

from ..costs.bce import bce_cost


class Scores(NamedTuple):
    rows: int
    cost: float  # J, with no penalty
    accuracy: float
    auc: float


def score(logits: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> Scores:
    shares = np.full(len(y), 1 / len(y)) if weight is None else weight / weight.sum()
    positive = shares * y
    negative = shares - positive
    cost = bce_cost(*map(torch.from_numpy, (logits, y, shares)), reduction="sum").item()
    return Scores(len(y), cost, float(np.where(logits > 0, positive, negative).sum()), _auc(logits, positive, negative))


def _auc(logits: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> float:
    """The chance that a positive outranks a negative, with half for a tie."""
    order = np.argsort(logits)
    last_of_tie = np.append(np.diff(logits[order]) != 0, True)
    positives, negatives = (np.append(0, mass[order].cumsum()[last_of_tie]) for mass in (positive, negative))
    pairs = positives[-1] * negatives[-1]
    return float(np.trapezoid(negatives, positives) / pairs) if pairs else np.nan
