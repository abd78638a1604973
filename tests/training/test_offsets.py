"""A fixed term in each row's logit."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from reference import assert_near, base_data, correlated, ends_as, labels, newton
from scipy.special import expit

from torch_logcost import fit, fit_path, load_model, save_model
from torch_logcost.training.steps import subsample


def with_offset(m=800, n=4):
    X, random = correlated(m, n)[0], np.random.default_rng(1)
    offset = 2 * random.standard_normal(m) + X[:, 0]
    return X, labels(offset + X[:, 1] - 1, random), offset


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("options", [{}, {"l2": 0.01}, {"solver": "gd"}, {"lr": 2.0}, {"bias": False}], ids=str)
def test_every_solver(device, form, options):
    X, y, offset = with_offset(200, 2)
    weight = np.arange(200) % 3
    w, b, cost = newton(X, y, options.get("l2", 0), weight, options.get("bias", True), offset)
    result = fit(form(X), y, offset=offset, sample_weight=weight, device=device, tol=1e-13, **options)
    assert result.cost == pytest.approx(cost, rel=1e-12)
    assert_near(result.unit(X), X @ w + b, 1e-5)


def test_a_large_common_offset_goes_into_the_bias():
    X, y, offset = with_offset()
    near, far = (fit(X, y, offset=offset + shift) for shift in (0, 1e4))
    assert_near(far.unit(X), near.unit(X) - 1e4, 1e-10)
    assert_near(far.inference().std_errors, near.inference().std_errors, 1e-6)


def test_standard_errors_see_the_offset():
    X, y, offset = with_offset()
    w, b, _ = newton(X, y, offset=offset)
    A, p = np.column_stack([np.ones(len(y)), X]), expit(X @ w + b + offset)
    expected = np.linalg.inv(A.T @ (A * (p * (1 - p))[:, None])).diagonal() ** 0.5
    assert_near(fit(X, y, offset=offset).inference().std_errors, expected, 1e-7)


def test_every_head_start(monkeypatch):
    X, y, offset = with_offset(60, 3000)
    basis = np.linalg.svd(X, full_matrices=False)[2]
    assert fit(X, y, l2=0.1, offset=offset).cost == pytest.approx(
        newton(X @ basis.T, y, 0.1, offset=offset)[2], rel=1e-11
    )
    monkeypatch.setattr(subsample, "LEAST_ENTRIES", 0)
    X, y, offset = with_offset(20_000)
    assert fit(X, y, offset=offset).cost == pytest.approx(newton(X, y, offset=offset)[2], rel=1e-12)
    Y = np.column_stack([y ^ (np.arange(len(y)) % period == 0) for period in range(5, 13)])
    found = [each.cost for each in fit(X, Y, l2=0.01, offset=offset).by_label]
    assert found == pytest.approx([newton(X, y, 0.01, offset=offset)[2] for y in Y.T], rel=1e-12)


def test_the_lasso_and_cross_validation():
    X, y, offset = with_offset()
    chosen = fit(X, y, l1="cv", offset=offset)
    assert chosen.validation.costs.min() == pytest.approx(newton(X, y, offset=offset)[2], rel=0.02)
    for result in (chosen, *fit_path(X, y, l1s=[0.05, 0.01], offset=offset)):
        gradient = X.T @ (expit(result.unit(X).detach().numpy() + offset) - y) / len(y)
        assert np.abs(gradient).max() == pytest.approx(result.l1, rel=1e-5)


def test_separation_and_dependence_are_those_of_x():
    X, y, offset = with_offset()
    result = ends_as("separated", np.column_stack([X, X[:, 0], y & (offset < -1)]), y, offset=5 * offset)
    assert (result.separating_columns, result.dependent_columns) == ([5], [0, 4])
    assert ends_as("separated", X, X[:, 0] > 0, offset=5 * offset).cost < 1e-3


def test_prediction_needs_the_offset(tmp_path, command):
    X, y, offset = with_offset(n=2)
    frame = pd.DataFrame({"a": X[:, 0], "log_time": offset, "b": X[:, 1]})
    w, b, cost = newton(X, y, offset=offset)
    expected = expit(X @ w + b + offset)
    save_model(fit(frame, y, offset="log_time"), tmp_path / "python")
    frame.assign(y=1 * y).to_csv(tmp_path / "all.csv", index=False)
    frame[["a", "b"]].to_csv(tmp_path / "lacking.csv", index=False)
    assert command("train", "all.csv", "--offset", "log_time", "--out", "command", "--json")["cost"] == pytest.approx(
        cost
    )
    for model in ("python", "command"):
        unit = load_model(tmp_path / model)
        assert_near(unit.predict_proba(frame), expected, 1e-7)
        assert unit.cost(frame, y).item() == pytest.approx(cost)
        command("predict", model, "all.csv", "--out", "out.csv")
        assert_near(torch.tensor(pd.read_csv(tmp_path / "out.csv")["probability"]), expected, 1e-7)
        assert "'log_time'" in command("predict", model, "lacking.csv", code=1).err
        for lacking in (frame[["a", "b"]], X):
            with pytest.raises(ValueError, match="offset"):
                unit.predict_proba(lacking)


@pytest.mark.parametrize(
    ("offset", "words"), [([np.nan] * 9, r"offset\[0\] is nan"), ([1, 2], "9 rows"), ("t", "no data frame")]
)
def test_bad_offsets(offset, words):
    with pytest.raises(ValueError, match=words):
        fit(*base_data(9), offset=offset)


def test_an_offset_that_is_also_a_feature():
    X, y, offset = with_offset()
    with pytest.raises(ValueError, match="pass offset='offset'"):
        fit(pd.DataFrame({"a": X[:, 0], "offset": offset}), y, offset=offset)
