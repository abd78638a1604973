"""Many labels, the lasso, cross-validation and Firth, each against its fastest peer within 1e-6 of the optimum."""

import importlib.util
import itertools
import multiprocessing
import shutil
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegressionCV

from torch_logcost import fit, fit_path

from . import lasso_peers
from .fits import ACCURACY, TOLERANCES, correlated, fastest_peer, limited, peers
from .text import which_package
from .timing import duration, header, race, ratio, row, rows, seconds

TIMED_LABELS = 5
PEER_SECONDS = 45  # for a peer's whole search


def embeddings(m: int, n: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows of length 1 whose spectrum falls off as that of sentence embeddings does, and labels of 2% to 30%."""
    random = np.random.default_rng(0)
    X = (
        random.standard_normal((m, n)) / np.sqrt(1 + np.arange(n)) @ np.linalg.qr(random.standard_normal((n, n)))[0]
        + 0.02
    )
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    logits = X @ random.standard_normal((n, k))
    logits = 2 * (logits - logits.mean(0)) / logits.std(0) - random.uniform(1.5, 5.5, k)
    return X.astype(np.float32), random.random((m, k)) < expit(logits)


def _loop(X: Any, Y: np.ndarray, **options: Any) -> None:
    for y in Y.T:
        fit(X, y, **options)


def many_labels(device: torch.device) -> None:
    """`fit` with many labels, l2 = 1/m"""
    header("Data", "Labels", "Ours", "A loop of `fit`", "Ratio", "scikit-learn", "Its settings", "Ratio")
    text, _ = which_package("pandas", "matplotlib")
    common = np.argsort(-(text > 0).sum(0).A1)[100:120]
    words = text[:, np.setdiff1d(np.arange(text.shape[1]), common)], (text[:, common] > 0).toarray()
    for name, (X, Y) in [
        *(("embeddings", embeddings(20_000, 384, k)) for k in rows([2, 100, 1000], 100)),
        *rows([("docstrings", words)]),
    ]:
        (m, n), k, some = X.shape, Y.shape[1], Y[:, :20]
        ours, loop = race(partial(fit, X, Y, l2=1 / m), partial(_loop, X, some, l2=1 / m), rounds=2)
        loop, theirs = loop * k / some.shape[1], ["", "", ""]
        if k == 100:
            found = [
                fastest_peer(X, 1.0 * y, [1 / m], peers("lbfgs", "newton-cholesky", "newton-cg"))
                for y in Y.T[:TIMED_LABELS]
            ]
            took = sum(race(*(work for _, work in found), rounds=2)) * k / TIMED_LABELS
            theirs = [duration(took), found[0][0], ratio(took, ours)]
        row(f"{name}, {m:,} × {n:,}", f"{k:,}", duration(ours), duration(loop), ratio(loop, ours), *theirs)


def _fastest_lasso(X: Any, y: np.ndarray, l1s: np.ndarray) -> tuple[float, str]:
    estimates = np.array([result._estimates for result in fit_path(X, y, l1s=l1s)])
    goal = lasso_peers.costs(X, y, l1s, estimates[:, :-1], estimates[:, -1]) + ACCURACY
    best = PEER_SECONDS / 3, "none in time"
    for name, dtype, threads in [("adelie", "f4", 1), ("glmnet", "f8", 1), ("skglm", "f8", 1), ("liblinear", "f8", 1)]:
        if not (shutil.which("Rscript") if name == "glmnet" else name == "liblinear" or importlib.util.find_spec(name)):
            print(f"<!-- {name} is not installed -->")
            continue
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            search = pool.apply_async(
                lasso_peers.search, (getattr(lasso_peers, name), dtype, threads, X, y, l1s, goal, best[0])
            )
            search.wait(min(PEER_SECONDS, 10 + 6 * best[0]))
            took, tol = search.get() if search.ready() else (np.inf, 0)
        best = min(best, (took, f"{name}, {np.dtype(dtype)}, tol {tol:g}, {threads} thr."))
    return best


def lasso(device: torch.device) -> None:
    """The lasso: 50 penalties down to a hundredth of the strongest (a thousandth on tall data), and the last alone"""
    header("Data", "Penalties", "Kept", "Ours", "Fastest peer", "Its settings", "Ratio")
    text, labels = which_package("scipy", "sklearn")
    problems = {
        "tall": correlated(60_000, 200),
        "wide": correlated(2000, 20_000),
        "docstrings": (text.astype("f4"), labels),
    }
    for name, (X, y) in problems.items():
        path = (
            np.abs(X.T @ (y - y.mean())).max()
            / len(y)
            * np.geomspace(1, 1e-3 if name == "tall" else 1e-2, 50, dtype=float)
        )
        for l1s in (path, path[-1:]):
            theirs, settings = _fastest_lasso(X, y, l1s)
            (ours,) = race(partial(fit_path, X, y, l1s=l1s), rounds=3)
            kept = int(fit(X, y, l1=l1s[-1]).unit.weight.count_nonzero())
            shape = f"{name}, {X.shape[0]:,} × {X.shape[1]:,}"
            row(shape, len(l1s), f"{kept:,}", duration(ours), duration(theirs), settings, ratio(theirs, ours))


def cross_validation(device: torch.device) -> None:
    """`l2="cv"` against `LogisticRegressionCV`, over the same folds and penalties"""
    header("Rows × columns", "Penalties", "Ours", "Theirs", "Its settings", "Ratio")
    X, y = correlated(100_000, 100)
    folds = np.arange(len(y)) % 5
    ours = partial(fit, X, y, l2="cv", folds=folds)
    curve = ours().validation
    splits = [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(5)]
    shared = {"Cs": 1 / (curve.penalties * 0.8 * len(y)), "cv": splits, "scoring": "neg_log_loss", "max_iter": 1000}
    best = np.inf, ""
    for solver in rows(["newton-cholesky", "lbfgs"], "newton-cholesky"):
        for tol in TOLERANCES[2::2]:
            model = LogisticRegressionCV(solver=solver, tol=tol, l1_ratios=(0,), use_legacy_attributes=False, **shared)
            took = seconds(partial(limited, 1, partial(model.fit, X, y)))
            if np.abs(model.scores_.mean(0).ravel() + curve.costs).max() < ACCURACY * 10:
                took = min(took, seconds(partial(model.fit, X, y)))
                best = min(best, (took, f"{solver}, tol {tol:g}"))
            if took >= best[0]:
                break
    (mine,) = race(ours, rounds=3)
    row(
        f"{len(y):,} × {X.shape[1]}", len(curve.costs), duration(mine), duration(best[0]), best[1], ratio(best[0], mine)
    )


def firth(device: torch.device) -> None:
    """`firth=True` against firthmodels, the estimate alone"""
    from firthmodels import FirthLogisticRegression

    header("Rows × columns", "Ours", "Theirs", "Its settings", "Ratio", "Our profile intervals")
    X, y = correlated(100_000, 50)
    X, best = X.astype(np.float64), (np.inf, "")
    result = fit(X, y, firth=True)
    for backend, threads, tol in itertools.product(("numpy", "numba"), (1, 2), (1e-1, 1e-4)):
        model = FirthLogisticRegression(backend=backend, gtol=tol, xtol=tol)
        (took,) = race(partial(limited, threads, partial(model.fit, X, y)), rounds=2)
        if np.abs(model.coef_ - result._estimates[:-1]).max() < ACCURACY:
            best = min(best, (took, f"{backend}, tol {tol:g}, {threads} thr."))
    (ours,) = race(partial(fit, X, y, firth=True))
    row(
        "100,000 × 50",
        duration(ours),
        duration(best[0]),
        best[1],
        ratio(best[0], ours),
        duration(seconds(result.inference)),
    )
