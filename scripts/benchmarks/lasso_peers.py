"""The lasso's peers. Each runs in a process of its own, since importing adelie changes OpenMP's settings."""

import shutil
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

# A peer prepares its data, which is not timed, and gives a function from a tolerance to (weights, biases, seconds).
Run = Callable[[float], tuple[Any, np.ndarray, float]]
GLMNET = """
a <- commandArgs(TRUE); suppressMessages(library(glmnet))
load <- function(name, what = "double") readBin(file.path(a[1], name), what, file.size(file.path(a[1], name)))
y <- load("y"); l1s <- load("l1s"); n <- as.integer(a[3])
X <- if (file.exists(file.path(a[1], "i"))) {
  sparseMatrix(load("i", "integer"), p = load("p", "integer"), x = load("x"), dims = c(length(y), n), index1 = FALSE)
} else matrix(load("x"), length(y))
run <- function(l1s) glmnet(X, y, "binomial", lambda = l1s, standardize = FALSE, thresh = as.double(a[2]))
invisible(run(1e3)); took <- system.time(fit <- run(l1s))[["elapsed"]]
writeBin(c(took, as.vector(as.matrix(coef(fit)))), file.path(a[1], "out"))
"""


def _timed(work: Callable[[float], tuple[Any, np.ndarray]]) -> Run:
    def run(tol: float) -> tuple[Any, np.ndarray, float]:
        start = time.perf_counter()
        return *work(tol), time.perf_counter() - start

    return run


def _by_column(X: Any, dtype: str) -> Any:
    return X.tocsc().astype(dtype) if scipy.sparse.issparse(X) else np.asfortranarray(X, dtype)


def adelie(X: Any, y: np.ndarray, l1s: np.ndarray, dtype: str, threads: int) -> Run:
    import adelie as ad

    X = _by_column(X, dtype)
    matrix = (ad.matrix.sparse if scipy.sparse.issparse(X) else ad.matrix.dense)(X, method="naive", n_threads=threads)

    def work(tol: float) -> tuple[Any, np.ndarray]:
        options = {"tol": tol, "irls_tol": tol, "n_threads": threads, "early_exit": False, "progress_bar": False}
        state = ad.grpnet(matrix, ad.glm.binomial(y.astype(dtype)), lmda_path=l1s.astype(dtype), **options)
        return state.betas, state.intercepts

    return _timed(work)


def glmnet(X: Any, y: np.ndarray, l1s: np.ndarray, dtype: str, threads: int) -> Run:
    X = _by_column(X, "f8")
    parts = {"x": X.data, "i": X.indices, "p": X.indptr} if scipy.sparse.issparse(X) else {"x": X.T}

    def run(tol: float) -> tuple[Any, np.ndarray, float]:
        with tempfile.TemporaryDirectory() as folder:
            for name, values in (parts | {"y": y.astype("f8"), "l1s": l1s}).items():
                values.astype("i4" if name in "ip" else "f8").tofile(Path(folder, name))
            command = [
                shutil.which("Rscript") or "Rscript",
                "-e",
                GLMNET.replace("{\n", "{").replace("\n}", "}").replace("\n", ";").strip(";"),
            ]
            subprocess.run([*command, folder, str(tol), str(X.shape[1])], check=True, capture_output=True)
            out = np.fromfile(Path(folder, "out"))
        found = out[1:].reshape(-1, X.shape[1] + 1)
        return found[:, 1:], found[:, 0], out[0]

    return run


def _one_by_one(
    model: Any, strength: Callable[[float], dict[str, float]], X: Any, y: np.ndarray, l1s: np.ndarray
) -> Run:
    def work(tol: float) -> tuple[Any, np.ndarray]:
        fresh, found = model(tol), []
        for l1 in l1s:
            fresh.set_params(**strength(l1)).fit(X, y)
            found.append(np.append(fresh.coef_, fresh.intercept_))
        return np.array(found)[:, :-1], np.array(found)[:, -1]

    return _timed(work)


def skglm(X: Any, y: np.ndarray, l1s: np.ndarray, dtype: str, threads: int) -> Run:
    from skglm import SparseLogisticRegression

    X = _by_column(X, dtype)
    SparseLogisticRegression(l1s[0] / 2).fit(X, y)  # compiles
    return _one_by_one(
        lambda tol: SparseLogisticRegression(tol=tol, warm_start=True), lambda l1: {"alpha": l1}, X, y, l1s
    )


def liblinear(X: Any, y: np.ndarray, l1s: np.ndarray, dtype: str, threads: int) -> Run:
    from sklearn.linear_model import LogisticRegression

    def model(tol: float) -> Any:  # it penalises the intercept, unless the intercept's column is large
        return LogisticRegression(l1_ratio=1, solver="liblinear", tol=tol, intercept_scaling=100, max_iter=1000)

    return _one_by_one(model, lambda l1: {"C": 1 / (l1 * len(y))}, X.astype(dtype), y, l1s)


def costs(X: Any, y: np.ndarray, l1s: np.ndarray, weights: Any, biases: np.ndarray) -> np.ndarray:
    weights = (weights.toarray() if scipy.sparse.issparse(weights) else weights).astype(float)
    if len(weights) < len(l1s):
        return np.full(len(l1s), np.inf)
    logits = X.astype(float) @ weights.T + biases
    return np.logaddexp(0, (1 - 2 * y[:, None]) * logits).mean(0) + l1s * np.abs(weights).sum(1)


def search(
    peer: Any, dtype: str, threads: int, X: Any, y: np.ndarray, l1s: np.ndarray, goal: np.ndarray, to_beat: float
) -> tuple[float, float]:
    """The seconds at the loosest tolerance that brings every cost under `goal`, and that tolerance; or infinity."""
    warnings.simplefilter("ignore")
    run = peer(X, y, l1s, dtype, threads)
    for tol in 10.0 ** -np.arange(2 if peer in (skglm, liblinear) else 5, 13):
        *found, took = run(tol)
        if took > 1.5 * to_beat:  # tighter only takes longer
            break
        if (costs(X, y, l1s, *found) < goal).all():
            return min(took, run(tol)[2]), tol
    return np.inf, 0.0
