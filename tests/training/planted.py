"""Seeded problems with planted faults, and an independent verdict on each.

`python tests/training/planted.py FIRST LAST` checks a long run of seeds.
"""

import collections
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.optimize import linprog
from scipy.special import expit

from torch_logcost import fit
from torch_logcost.training.curvature import schedule

FAULTS = ["outlier", "fill column", "fill rows", "collinear pair", "duplicate", "rare level", "offset", "scales"]
FILLS = [-999, 99999, 1e7, 99999999, 1e10, -1e12, 1e15, 9.97e36]


class Problem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    options: dict
    faults: list
    is_sparse: bool
    has_matrix: bool  # without one, the solver works as it does past 8,192 columns
    ordinary: np.ndarray  # rows with no planted cell


def plant(seed):
    random = np.random.default_rng(seed)
    m, n = [(40, 3), (300, 4), (2000, 6), (9000, 5), (600, 60), (50, 200)][random.integers(6)]
    dtype, is_sparse = random.choice(["f4", "f8"]), random.random() < 0.4
    X = random.standard_normal((m, n)) * (random.random((m, n)) < (0.5 if is_sparse else 1))
    logits, ordinary = X @ random.standard_normal(n) * random.choice([1, 3]) / n**0.5, np.ones(m, bool)
    faults = sorted(random.choice(FAULTS, random.integers(1, 3), replace=False).tolist(), key=FAULTS.index)
    if "collinear pair" in faults:
        difference = random.standard_normal(m)
        X[:, 1] = X[:, 0] + difference * 10.0 ** -random.uniform(3, 5.5 if dtype == "f4" else 9)
        logits += difference * random.integers(2)
    y = 1.0 * (random.random(m) < expit(logits))
    y[:2] = 0, 1
    for fault in faults:
        column = random.integers(n)
        rows = random.choice(m, 1 if fault == "outlier" else random.choice([1, 2, 5, m // 10]), replace=False)
        if fault == "outlier":
            X[rows, column] = random.choice([-1, 1]) * 10 ** random.uniform(3, 18)
        elif fault == "fill column":
            rows = np.flatnonzero(random.random(m) < 0.7) if random.random() < 0.15 else rows
            X[rows, column] = random.choice(FILLS)
        elif fault == "fill rows":
            X[rows] = random.choice(FILLS[:4])
        elif fault == "duplicate":
            X = np.column_stack([X, X[:, column]])
        elif fault == "rare level":
            X = np.column_stack([X, np.isin(np.arange(m), rows) != (random.random() < 0.3)])
        elif fault == "offset":
            X[:, -1] += 10 ** random.uniform(1, 3 if dtype == "f4" else 7)
        elif fault == "scales":
            X[:, X.max(0) < 1e30] *= 2.0 ** random.integers(-20, 20, (X.max(0) < 1e30).sum())
        ordinary[rows] &= fault not in FAULTS[:3]
    has_matrix = random.random() < 0.7
    options = {
        "l2": random.choice([0, 0, 1e-8, 1e-4, 1 / m, 0.1] if n < m else [0, 1e-4, 1 / m, 0.1]),
        "bias": random.random() < 0.9 or "offset" in faults,
        "solver": "gd" if random.random() < 0.1 and has_matrix else "auto",
        "sample_weight": random.exponential(1, m) if random.random() < 0.2 else np.ones(m),
    }
    return Problem(X.astype(dtype), y, options, faults, is_sparse, has_matrix, ordinary)


def cost(A, y, shares, ridge, theta):
    z = (A.astype(np.longdouble) @ theta.astype(np.longdouble)).astype(float)
    return shares @ np.logaddexp(0, (1 - 2 * y) * z) + ridge @ theta**2 / 2


def newton(A, y, shares, ridge, theta):
    """Newton's method by QR of the weighted rows. It never trusts a small step, and tries longer ones."""
    best, idle = cost(A, y, shares, ridge, theta), 0
    for _ in range(150):
        margins = np.clip((2 * y - 1) * (A @ theta), -200, 700)
        root = np.sqrt(shares * expit(margins) * expit(-margins))
        rows = np.vstack([A * root[:, None], np.diag(ridge**0.5)])
        wanted = np.append((2 * y - 1) * shares * expit(-margins) / root, -(ridge**0.5) * theta)
        scale = np.abs(rows).max(0) + 1e-300
        step = scipy.linalg.lstsq(rows / scale, wanted, 1e-13, lapack_driver="gelsy")[0] / scale
        found = best
        for lengths in (4.0 ** np.arange(3), 0.25 ** np.arange(1, 30)):
            for length in lengths:
                if (trial := cost(A, y, shares, ridge, theta + length * step)) <= found * (1 + 1e-15):
                    found, chosen = trial, theta + length * step
                    if length > 1 or length == 1:
                        continue
                    break
                if length >= 1:
                    break
            if found is not best:
                theta = chosen
                break
        idle, best = (idle + 1 if found > best * (1 - 1e-13) else 0), found
        if idle >= 4 or best < 1e-14:
            break
    return best, theta


def is_separated(A, y):
    """None where the linear program's own tolerances leave it open."""
    A = np.unique(A, axis=1)
    signed = A * (2 * y - 1)[:, None] / [np.quantile(abs(a[a != 0]), 0.1) if a.any() else 1 for a in A.T]
    signed = signed[signed.any(1)] / np.abs(signed[signed.any(1)]).max(1, keepdims=True)
    best = linprog(-signed.sum(0), -signed, np.zeros(len(signed)), bounds=(-1, 1))
    if not best.success:
        return None
    losing = signed @ best.x < -1e-11 * (np.abs(signed) @ np.abs(best.x))
    return False if best.fun > -1e-13 else None if losing.any() or best.fun > -1e-4 else True


def check(seed):
    """Gives the status, and raises if it is false."""
    X, y, options, faults, is_sparse, has_matrix, ordinary = plant(seed)
    columns = schedule.MAX_MATRIX_COLUMNS * has_matrix
    with warnings.catch_warnings(action="ignore"), mock.patch.object(schedule, "MAX_MATRIX_COLUMNS", columns):
        result = fit(scipy.sparse.csr_array(X) if is_sparse else X, y, **options)
    about = f"seed {seed}: {X.shape} {X.dtype} {faults} sparse={is_sparse} matrix={has_matrix} "
    about += f"l2={options['l2']:g} {options['solver']}: {result.status} after {result.iterations}"
    A = np.column_stack([X.astype(float), *[np.ones(len(y))] * options["bias"]])
    shares = options["sample_weight"] / options["sample_weight"].sum()
    ridge, ours = (
        np.append(np.full(X.shape[1], options["l2"]), [0.0] * options["bias"]),
        result._estimates[: A.shape[1]],
    )
    # Two such faults together can put the singular values more than 1e11 apart, which is past float64.
    is_extreme = "fill rows" in faults and (len(faults) > 1 or X.shape[1] > len(y))
    is_extreme |= "duplicate" in faults and ("offset" in faults or np.abs(X).max() > 1e9)
    if is_extreme and (result.status == "stalled" or "not final" in result.message):
        return "stalled"
    assert result.status in ("converged", "separated"), about
    if not options["l2"] and len(y) <= 2000:
        assert is_separated(A, y) in (None, result.status == "separated"), about
    assert options["l2"] == 0 or result.status == "converged", about
    if "duplicate" not in faults and len(y) > 2 * X.shape[1]:
        assert not result.dependent_columns or np.linalg.matrix_rank(A[ordinary]) < A.shape[1], about
    is_rounded_copy = "duplicate" in faults and "offset" in faults and result.dependent_columns
    if "completely" not in result.message and not is_rounded_copy:
        with np.errstate(all="ignore"):
            starts = [0 * ours, ours]
            if not ordinary.all():
                starts.append(newton(A[ordinary], y[ordinary], shares[ordinary], ridge, 0 * ours)[1])
            lowest = min(newton(A, y, shares, ridge, start)[0] for start in starts)
        reached = cost(A, y, shares, ridge, ours)
        assert reached <= lowest * (1 + (1e-8 if is_extreme else 1e-9)) + 1e-12, (
            f"{about}, J = {reached} where {lowest} can be had"
        )
        assert abs(result.cost - reached) <= 1e-7 * reached + 1e-12, f"{about}, J = {result.cost} for {reached}"
    return result.status.value


if __name__ == "__main__":
    outcomes = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            outcomes[check(seed)] += 1
        except Exception as error:
            outcomes["failed"] += 1
            print(error if isinstance(error, AssertionError) else f"seed {seed}: {error!r}", flush=True)
    print(dict(outcomes))
