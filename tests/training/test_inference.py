"""Robust and clustered errors, likelihoods, and the advice for separated data."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from reference import assert_near, base_data, correlated, ends_as, labels, newton
from scipy.special import expit
from scipy.stats import binom
from test_machinery import Counting

from torch_logcost import fit, kernels
from torch_logcost.training.diagnostics import covariance


def sandwich(X, y, weight, groups):
    """With Stata's factor."""
    w, b, _ = newton(X, y, weight=weight)
    A, p = np.column_stack([np.ones(len(y)), X]), expit(X @ w + b)
    scores = pd.DataFrame(A * (weight * (p - y))[:, None])[weight > 0].groupby(groups[weight > 0]).sum().to_numpy()
    halves = scores @ np.linalg.inv(A.T @ (A * (weight * p * (1 - p))[:, None]))
    return np.sqrt((halves**2).sum(0) * len(scores) / (len(scores) - 1))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("scale", [1e-4, 1, 700])
def test_survey_weights_get_robust_errors_at_any_scale(device, form, scale, monkeypatch):
    monkeypatch.setattr(covariance, "SCORE_ENTRIES", 60)
    X, y = correlated(600, 5)
    X, weight = X + 3, np.random.default_rng(1).lognormal(size=600) * (np.arange(600) % 9 > 0)
    result = fit(form(X), y, sample_weight=scale * weight, device=device)
    assert_near(result.inference().std_errors, sandwich(X, y, weight, np.arange(600)), 1e-7)
    assert "robust" in repr(result.inference()) and "model-based" in repr(result.inference(robust=False))
    towns = np.array([f"town {row % 45}" for row in range(600)])
    table = result.inference(clusters=towns)
    assert_near(table.std_errors, sandwich(X, y, weight, towns), 1e-7)
    assert "on 40 clusters" in repr(table)


def test_whole_weights_are_counts_unless_overruled():
    X, y = base_data(300)
    weight = 100.0 * (1 + np.arange(300) % 3)
    result = fit(X, y, sample_weight=weight)
    assert result.inference().kind == "model-based"
    assert_near(result.inference(robust=True).std_errors, sandwich(X, y, weight, np.arange(300)), 1e-7)


@pytest.mark.parametrize("options", [{}, {"robust": True}, {"clusters": torch.arange(3000) % 70}])
def test_inference_reads_x_twice_at_most(monkeypatch, options):
    X, y = correlated(3000, 8)
    result, counting = fit(X, y), Counting(kernels.backend_for(torch.ones(1)), X.shape)
    monkeypatch.setitem(kernels._chosen, "cpu", counting)
    result.inference(**options)
    assert 1 <= counting.reads <= 2 and counting.gram_reads <= 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"clusters": np.zeros(50)}, "two clusters"),
        ({"clusters": np.zeros(49)}, r"50 rows.*\(49,\)"),
        ({"clusters": [None, "a"] * 25}, "missing"),
        ({"clusters": np.arange(50), "robust": False}, "clusters.*robust"),
    ],
)
def test_bad_clusters(options, words):
    with pytest.raises(ValueError, match=words):
        fit(*base_data(50)).inference(**options)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("spread", [0, 2])
def test_the_likelihood_of_grouped_rows(bias, spread):
    X, random = base_data(60)[0], np.random.default_rng(1)
    trials, offset = random.integers(1, 9, 60), spread * random.standard_normal(60)
    successes = random.binomial(trials, expit(X[:, 0] + offset))
    y = successes / trials
    result = fit(X[:, [0, 1, 1]], y, sample_weight=trials, bias=bias, offset=offset if spread else None)

    def log_likelihood(p):
        return binom.logpmf(successes, trials, p).sum()

    w, b, _ = newton(X, y, weight=trials, bias=bias, offset=offset)
    full, saturated = log_likelihood(expit(X @ w + b + offset)), log_likelihood(y)
    null = log_likelihood(expit(offset + newton(X[:, :0], y, weight=trials, offset=offset)[1] * bias))
    result = pickle.loads(pickle.dumps(result))
    expected = [full, 2 * (saturated - full), 2 * (saturated - null), 2 * (2 + bias - full)]
    assert [result.log_likelihood, result.deviance, result.null_deviance, result.aic] == pytest.approx(
        expected, rel=1e-10
    )


def test_a_penalty_is_no_part_of_the_likelihood():
    X, y = base_data()
    result = fit(X, y, l1=0.01, l2=0.1)
    assert result.deviance == pytest.approx(4000 * result.unit.cost(X, y).item()) and np.isnan(result.aic)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_leak_and_a_rare_level_get_their_own_advice(form):
    X, random = base_data(3000)[0], np.random.default_rng(1)
    y = labels(X[:, 0] - 2.5, random)
    leak, rare = y & (random.random(3000) < 0.5), ~y & (random.random(3000) < 0.01)
    both = ends_as("separated", form(np.column_stack([X, leak, rare])), y).message
    assert "given away by column 2: drop" in both and "is behind column 3: merge it, or use Firth" in both
    assert "given away" not in ends_as("separated", form(np.column_stack([X, ~rare])), y).message
    assert "given away by column 2" in ends_as("separated", form(np.column_stack([X, y])), y).message
    assert "too few rows" in ends_as("separated", *correlated(30, 25)).message


def test_counts_make_a_leak_as_rows_do():
    assert "given away" in ends_as("separated", [[0], [0], [1]], [0, 1, 1], sample_weight=[1125, 375, 500]).message


def test_rounded_shares_keep_their_binomial_coefficients():
    X, trials, successes = [[1], [2], [3]], np.array([70, 90, 110]), np.array([11, 40, 83])
    exact, rounded = (fit(X, (successes / trials).round(digits), sample_weight=trials).aic for digits in (16, 4))
    assert rounded == pytest.approx(exact, abs=0.05)


def test_clusters_that_are_misaligned_missing_or_fitted_exactly():
    X, y = base_data(90)
    towns = pd.Series(np.array(["a", "b", "c"])[np.arange(90) % 3])
    result = fit(pd.DataFrame({"town": towns}), y)
    assert result.inference(clusters=towns).std_errors.isnan().all()
    for clusters, words in ((towns.sort_values(), "indexes"), (towns.where(X[:, 0] > -1).tolist(), "missing")):
        with pytest.raises(ValueError, match=words):
            result.inference(clusters=clusters)
