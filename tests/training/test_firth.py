"""Firth's estimate and its profile, against logistf's published values and a direct maximisation."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from reference import assert_near, base_data, coefficients, correlated, ends_as
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit
from scipy.stats import chi2

from torch_logcost import fit


def test_logistfs_values(data):
    frame = pd.read_csv(data / "endometrial.csv")
    table = fit(frame[["NV", "PI", "EH"]], frame["HG"], firth=True).inference()
    assert table.estimates.tolist() == pytest.approx([3.77455951, 2.92927330, -0.03475175, -2.60416387], rel=1e-6)
    assert table.std_errors.tolist() == pytest.approx([1.48869, 1.55076, 0.03958, 0.77602], rel=1e-4)
    assert table.lower.tolist() == pytest.approx([1.0825371, 0.6097244, -0.1244587, -4.3651832], rel=2e-5)
    assert table.upper.tolist() == pytest.approx([7.2092805, 7.8546317, 0.0404555, -1.2327211], rel=2e-5)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_factor_gets_half_an_event_added_to_each_cell(device, form):
    events, trials = np.array([0, 3, 1, 5, 0]), np.array([4, 9, 1, 5, 300])
    result = fit(form(np.eye(5)), events / trials, sample_weight=trials, bias=False, firth=True, device=device)
    assert coefficients(result) == pytest.approx(logit((events + 0.5) / (trials + 1)), rel=1e-6)


@pytest.mark.parametrize("is_separated", [False, True])
def test_the_estimate_and_its_profile_by_direct_maximisation(is_separated):
    X, y = base_data(40)
    X, y, offset = X + np.array([5, 0]), X[:, 0] > 0.2 if is_separated else y, np.linspace(-1, 1, 40)
    A = np.column_stack([np.ones(40), X])

    def fall(theta):
        z = A @ theta + offset
        information = A.T @ (A * (expit(z) * expit(-z))[:, None])
        return -log_expit(np.where(y, z, -z)).sum() - np.linalg.slogdet(information)[1] / 2

    def held(j, value):
        """From several starts, since the cost is not convex."""
        starts = [np.delete(best.x, j) * scale for scale in (1, value / best.x[j])]
        found = (
            minimize(lambda rest: fall(np.insert(rest, j, value)), start, method="Nelder-Mead", tol=1e-10)
            for start in [*starts, starts[1] * [1, 0]]
        )
        return min(each.fun for each in found)

    best = minimize(fall, np.zeros(3), tol=1e-10)
    result = fit(X, y, offset=offset, firth=True)
    table = result.inference(0.9)
    assert_near(table.estimates, best.x, 1e-4)
    assert result.cost == pytest.approx(best.fun / 40, rel=1e-9) and "profile" in repr(table)
    for j in range(3):
        falls = [2 * (held(j, float(value)) - best.fun) for value in (table.lower[j], table.upper[j], 0)]
        assert falls == pytest.approx([chi2.ppf(0.9, 1)] * 2 + [chi2.isf(table.p_values[j], 1)], rel=1e-5)


def test_large_data_dependent_columns_and_many_labels():
    X, y = correlated(20_000, 6)
    X = np.column_stack([X, (np.arange(20_000) < 30) & ~y])
    result = fit(X, y, firth=True)
    A, p = np.column_stack([X, np.ones(len(y))]), result.unit.predict_proba(X).numpy()
    leverages = np.square(np.linalg.qr(A * np.sqrt(p * (1 - p))[:, None])[0]).sum(1)
    assert np.abs(A.T @ (y - p + leverages * (0.5 - p))).max() < 1e-4
    doubled = fit(X[:, [0, *range(7)]], np.column_stack([y, ~y]), firth=True)
    assert doubled.dependent_columns == [0, 1]
    assert_near(doubled.unit(X[:, [0, *range(7)]])[:, 1], -result.unit(X), 1e-6)
    ends_as("max_iter", X, y, firth=True, max_iter=1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"l2": 0.1}, "firth.*l2"),
        ({"l1": "cv"}, "firth.*l1"),
        ({"lr": 1}, "firth.*lr"),
        ({"sample_weight": [0.5] * 20}, "whole"),
    ],
)
def test_impossible_options(options, words):
    with pytest.raises(ValueError, match=words):
        fit(*base_data(20), firth=True, **options)


def test_limits():
    with pytest.raises(ValueError, match="at most 500 columns"):
        fit(np.zeros((4, 501)), [0, 1, 0, 1], firth=True)
    with pytest.raises(ValueError, match=r"firth.*robust"):
        fit(*base_data(20), firth=True).inference(robust=True)


def test_a_profile_with_two_valleys():
    X = np.random.default_rng(7).normal(size=(100, 3))
    assert fit(X, X[:, 0] + X[:, 1] > 0, firth=True).inference().upper[2] > 130  # the nearer valley ends at 118
