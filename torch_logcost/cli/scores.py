"""How well logits fit labels. A weighted or fractional row counts as that much of each class.

In NumPy, so that `predict` need not load torch.
"""

from typing import Any, NamedTuple

import numpy as np


class Scores(NamedTuple):
    rows: int
    cost: float  # J, with no penalty
    accuracy: float
    auc: float


def logits_of(X: Any, state: dict[str, np.ndarray]) -> np.ndarray:
    return X @ state["weight"] + state.get("bias", 0.0)


def probabilities(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits))


def score(logits: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> Scores:
    shares = np.full(len(y), 1 / len(y)) if weight is None else weight / weight.sum()
    positive = shares * y
    negative = shares - positive
    wrong = np.where(logits > 0, negative, positive)
    cost = float((wrong * np.abs(logits) + shares * np.log1p(np.exp(-np.abs(logits)))).sum())
    return Scores(len(y), cost, float(np.where(logits > 0, positive, negative).sum()), _auc(logits, positive, negative))


def _auc(logits: np.ndarray, positive: np.ndarray, negative: np.ndarray) -> float:
    """The chance that a positive outranks a negative, with half for a tie."""
    order = np.argsort(logits)
    last_of_tie = np.append(np.diff(logits[order]) != 0, True)
    positives, negatives = (np.append(0, mass[order].cumsum()[last_of_tie]) for mass in (positive, negative))
    pairs = positives[-1] * negatives[-1]
    return float(np.trapezoid(negatives, positives) / pairs) if pairs else np.nan
