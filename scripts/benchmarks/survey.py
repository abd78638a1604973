"""The names and options that no other section times, each against what a user would otherwise reach for."""

import pickle
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import torch_logcost.sklearn
from torch_logcost import fit, load_model, save_model

from .costs import torch_cost
from .fits import correlated, limited
from .text import which_package
from .timing import Work, duration, header, race, ratio, row

Contest = tuple[str, Work, str, Work]  # the work, ours, the peer and theirs
TOL = 1e-4  # at which newton-cholesky comes within about 1e-6 of the optimum


def _newton(C: float = np.inf, **options: Any) -> LogisticRegression:
    return LogisticRegression(C=C, solver="newton-cholesky", tol=TOL, **options)


def _real_data() -> Iterator[Contest]:
    X, y = load_breast_cancer(return_X_y=True)
    yield (
        "Breast cancer, 569 × 30, C = 1",
        partial(fit, X, y, l2=1 / 569),
        "newton-cholesky",
        partial(_newton(1).fit, X, y),
    )
    scaled = make_pipeline(StandardScaler(), LogisticRegression(l1_ratio=1, solver="liblinear", intercept_scaling=10))
    yield (
        "the same, lasso, `standardize`",
        partial(fit, X, y, l1=1 / 569, standardize=True),
        "liblinear",
        partial(scaled.fit, X, y),
    )
    X, digits = load_digits(return_X_y=True)
    X, Y = X / 16, digits[:, None] == np.arange(10)
    each = OneVsRestClassifier(_newton(1))
    yield (
        "Digits, 1,797 × 64, ten labels, C = 1",
        partial(fit, X, Y, l2=1 / 1797),
        "newton-cholesky",
        partial(each.fit, X, Y),
    )
    for name, labels, options in (("ten labels", Y, {"l2": "cv"}), ("one label", Y[:, 8], {"l1": "cv"})):
        curve = fit(X, labels, **options).validation
        solver = (
            {"solver": "newton-cholesky", "l1_ratios": (0,)}
            if "l2" in options
            else {"solver": "liblinear", "l1_ratios": (1,)}
        )
        Cs = 1 / (curve.penalties * 0.8 * len(X))
        peer = LogisticRegressionCV(Cs=Cs, scoring="neg_log_loss", use_legacy_attributes=False, **solver)
        theirs = partial((OneVsRestClassifier(peer) if labels.ndim == 2 else peer).fit, X, labels)
        yield f'the same, {name}, `{curve.name}="cv"`', partial(fit, X, labels, **options), solver["solver"], theirs
    X, y = which_package("sympy", "numpy")
    peer = LogisticRegression(C=10, l1_ratio=1, solver="liblinear", intercept_scaling=10)
    name = f"Docstrings, {X.shape[0]:,} × {X.shape[1]:,}, lasso, C = 10"
    yield name, partial(fit, X, y, l1=0.1 / len(y)), "liblinear", partial(peer.fit, X, y)


def _options(X: np.ndarray, y: np.ndarray) -> Iterator[Contest]:
    from glum import GeneralizedLinearRegressor

    values, l2 = np.random.default_rng(1).random(len(y)), 1 / len(y)
    yield (
        "`sample_weight`",
        partial(fit, X, y, sample_weight=values),
        "newton-cholesky",
        partial(_newton().fit, X, y, values),
    )
    yield (
        "`bias=False`",
        partial(fit, X, y, bias=False),
        "newton-cholesky",
        partial(_newton(fit_intercept=False).fit, X, y),
    )
    scaled = make_pipeline(StandardScaler(), _newton(1))
    yield "`standardize`", partial(fit, X, y, l2=l2, standardize=True), "newton-cholesky", partial(scaled.fit, X, y)
    glum = partial(GeneralizedLinearRegressor, family="binomial", gradient_tol=TOL)
    yield "`offset`", partial(fit, X, y, offset=values), "glum", lambda: glum(alpha=0).fit(X, y, offset=values)
    yield "Fractions in y", partial(fit, X, (y + values) / 2), "glum", lambda: glum(alpha=0).fit(X, (y + values) / 2)
    yield (
        "`l1` with `l2`",
        partial(fit, X, y, l1=1e-3, l2=1e-3),
        "glum",
        lambda: glum(alpha=2e-3, l1_ratio=0.5).fit(X, y),
    )
    yield '`solver="gd"`', partial(fit, X, y, solver="gd"), "newton-cholesky", partial(_newton().fit, X, y)
    yield "`lr`, 50 steps", partial(fit, X, y, lr=0.1, max_iter=50), "torch's SGD", partial(_descend, X, y)
    ours, theirs = (
        make(class_weight="balanced") for make in (torch_logcost.sklearn.LogisticRegression, partial(_newton, 1))
    )
    yield "The estimator, `class_weight`", partial(ours.fit, X, y), "newton-cholesky", partial(theirs.fit, X, y)
    yield "its `predict_proba`", partial(ours.predict_proba, X), "scikit-learn", partial(theirs.predict_proba, X)


def _descend(*data: np.ndarray) -> None:
    X, y = map(torch.from_numpy, data)
    parameters = [X.new_zeros(shape).requires_grad_() for shape in (X.shape[1:], ())]
    optimiser = torch.optim.SGD(parameters, lr=0.1)
    for _ in range(50):
        optimiser.zero_grad()
        torch_cost(X, y, *parameters).backward()
        optimiser.step()


def _inference(X: np.ndarray, y: np.ndarray) -> Iterator[Contest]:
    from statsmodels.api import Logit, add_constant

    clusters, with_ones = np.arange(len(y)) % 977, add_constant(X)
    for name, mine, others in (
        ("`fit` and `inference()`", {}, {}),
        ("with `robust`", {"robust": True}, {"cov_type": "HC0"}),
        ("with `clusters`", {"clusters": clusters}, {"cov_type": "cluster", "cov_kwds": {"groups": clusters}}),
    ):
        yield (
            name,
            lambda mine=mine: fit(X, y).inference(**mine),
            "statsmodels",
            lambda others=others: Logit(y, with_ones, check_rank=False).fit(disp=0, tol=TOL, **others).bse,
        )


def _frames(X: np.ndarray, y: np.ndarray, folder: Path) -> Iterator[Contest]:
    import pandas as pd

    frame = pd.DataFrame({f"x{j}": np.char.add("level", (3 * X[:, j]).astype(int).astype(str)) for j in range(6)})
    result, peer = fit(frame, y, l2=1e-4), make_pipeline(OneHotEncoder(), _newton(1)).fit(frame, y)
    for rows in (frame, frame[:1]):
        name = f"`predict_proba` of a frame of text, {len(rows):,} × 6"
        yield name, partial(result.unit.predict_proba, rows), "a pipeline", partial(peer.predict_proba, rows)
    ours, theirs = folder / "ours", folder / "theirs"
    yield "`save_model`", partial(save_model, result, ours), "pickle", lambda: theirs.write_bytes(pickle.dumps(peer))
    yield "`load_model`", partial(load_model, ours), "pickle", lambda: pickle.loads(theirs.read_bytes())


def contests(folder: Path) -> Iterator[Contest]:
    X, y = (each.astype(np.float64) for each in correlated(53_111, 43))
    for part in (_real_data(), _options(X, y), _inference(X, y), _frames(X, y, folder)):
        yield from part


def everything_else(device: torch.device) -> None:
    """Other names and options, in float64: on real data, and then on 53,111 × 43"""
    header("Work", "Ours", "Peer", "Theirs", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        for name, ours, peer, theirs in contests(Path(folder)):
            mine, *others = race(ours, theirs, partial(limited, 1, theirs), rounds=2)
            row(name, duration(mine), peer, duration(min(others)), ratio(min(others), mine))
