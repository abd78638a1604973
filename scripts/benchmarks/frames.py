"""`fit` on a data frame of categories, and what the estimator adds to `fit`."""

from functools import partial

import numpy as np
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import torch_logcost.sklearn
from torch_logcost import fit

from .fits import ACCURACY, TOLERANCES, correlated
from .timing import duration, header, race, ratio, row

LEVELS = (2, 3, 5, 7, 12, 20, 31, 50, 100, 250)


def categories(device: torch.device) -> None:
    """`fit` on a pandas frame of 1,000,000 rows and ten categories, l2 = 1/m"""
    import pandas as pd
    from glum import GeneralizedLinearRegressor

    m, random = 10**6, np.random.default_rng(0)
    codes = [(count * random.random(m) ** 2).astype(int) for count in LEVELS]
    y = random.random(m) < expit(
        sum(random.normal(0, 0.4, count)[code] for count, code in zip(LEVELS, codes, strict=True))
    )
    frame = pd.DataFrame({
        f"c{count}": pd.Categorical.from_codes(code, [f"level{k:03}" for k in range(count)])
        for count, code in zip(LEVELS, codes, strict=True)
    })  # fmt: skip
    ours, X = partial(fit, frame, y, l2=1 / m), OneHotEncoder(drop="first").fit_transform(frame)
    optimum = ours().cost

    def pipeline(solver: str, tol: float) -> tuple[np.ndarray, float]:
        model = LogisticRegression(solver=solver, tol=tol, max_iter=1000)
        make_pipeline(OneHotEncoder(drop="first"), model).fit(frame, y)
        return model.coef_[0], model.intercept_[0]

    def glum(tol: float) -> tuple[np.ndarray, float]:
        options = {"family": "binomial", "alpha": 1 / m, "l1_ratio": 0, "drop_first": True, "gradient_tol": tol}
        model = GeneralizedLinearRegressor(**options).fit(frame, y)
        return model.coef_, model.intercept_

    def is_accurate(w: np.ndarray, b: float) -> bool:
        return np.logaddexp(0, (1 - 2 * y) * (X @ w + b)).mean() + w @ w / (2 * m) < optimum + ACCURACY

    header("Peer", "Ours", "Theirs", "Ratio")
    peers = {f"`OneHotEncoder` and {solver}": partial(pipeline, solver) for solver in ("newton-cholesky", "lbfgs")}
    for name, solve in (peers | {"glum": glum}).items():
        tol = next(tol for tol in TOLERANCES[2::2] if is_accurate(*solve(tol)))
        mine, theirs = race(ours, partial(solve, tol), rounds=2, each=0.5)
        row(f"{name}, tol {tol:g}", duration(mine), duration(theirs), ratio(theirs, mine))


def estimator(device: torch.device) -> None:
    """`torch_logcost.sklearn.LogisticRegression` against `fit`"""
    header("Rows × columns", "`fit`", "The estimator", "Added")
    for m, n in ((10**6, 30), (100_000, 200)):
        X, y = correlated(m, n)
        y = y.astype(int)
        works = partial(fit, X, y, l2=1 / m), partial(torch_logcost.sklearn.LogisticRegression().fit, X, y)
        plain, wrapped = race(*works, each=0.4)
        row(f"{m:,} × {n}", duration(plain), duration(wrapped), f"{wrapped / plain - 1:.0%}")
