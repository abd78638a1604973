"""A y of shape (m, k): each label gets the answer of its own fit."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from reference import assert_near, correlated, newton
from scipy.special import expit

from torch_logcost import ConvergenceWarning, fit, fit_path, load_model, save_model
from torch_logcost.training import problem
from torch_logcost.training.objective import Objective


def probe(m=1500, n=12, k=9):
    X, random = correlated(m, n)[0], np.random.default_rng(1)
    return X, random.random((m, k)) < expit(X @ random.normal(0, n**-0.5, (n, k)) - random.uniform(0, 3, k))


@pytest.mark.parametrize(
    "options",
    [{}, {"l2": 1e-3}, {"l2": 0.01, "standardize": True}, {"l2": 0.01, "bias": False}, {"l1": 0.01}, {"solver": "gd"}],
    ids=str,
)
@pytest.mark.parametrize("change", [lambda X: X, lambda X: (X + 50) * np.logspace(-2, 2, 12), scipy.sparse.csr_array])
def test_each_label_equals_its_own_fit(options, change):
    X, Y = probe()
    X, weight = change(X), np.arange(len(Y)) % 3
    result = fit(X, Y, sample_weight=weight, **options)
    own = [fit(X, y, sample_weight=weight, **options) for y in Y.T]
    assert result.statuses == ["converged"] * 9 and result.unit.weight.shape == (9, 12)
    assert [each.cost for each in result.by_label] == pytest.approx([each.cost for each in own], rel=1e-12)
    assert result.cost == pytest.approx(np.mean([each.cost for each in own]), rel=1e-12) == result.history[-1]
    assert_near(result.unit(X), torch.stack([each.unit(X) for each in own], 1), 1e-6)


@pytest.mark.parametrize(
    "form",
    [
        scipy.sparse.csc_array,
        lambda Y: torch.tensor(Y).to_sparse(),
        lambda Y: 2 * Y - 1,
        pd.DataFrame,
        np.ndarray.tolist,
    ],
)
def test_forms_of_y_along_a_path_and_in_groups(device, form, monkeypatch):
    monkeypatch.setattr(problem, "MOST_GROUP", 8)
    X, Y = probe(300, 4, 15)
    for result in fit_path(X.astype("f4"), form(Y), [1e-3, 0.1], device=device):
        expected = [newton(X.astype("f4"), y, result.l2)[2] for y in Y.T]
        assert [each.cost for each in result.by_label] == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_labels_share_their_passes(monkeypatch, dtype):
    calls, evaluate = [], Objective.evaluate
    monkeypatch.setattr(Objective, "evaluate", lambda *given: (calls.append(1), evaluate(*given))[1])
    X, Y = probe(4000, 30, 40)
    assert fit(X.astype(dtype), Y, l2=1e-3).iterations < 30 and len(calls) < 4


@pytest.mark.parametrize("l2", [0, 0.01])
def test_a_bad_label_spoils_no_other(l2):
    X, Y = probe()
    Y[:, 1], Y[:, 4], Y[:, 6] = False, True, X[:, 0] > 0
    with pytest.warns(ConvergenceWarning, match=r"labels 1, 4 \(only one class\)") as warned:
        result = fit(X, Y, l2=l2)
    assert len(warned) == 1 and result.status == "separated"
    assert [j for j, status in enumerate(result.statuses) if status != "converged"] == [1, 4] + [6] * (not l2)
    assert result.by_label[0].cost == pytest.approx(newton(X, Y[:, 0], l2)[2], rel=1e-12)
    assert_near(result.unit.predict_proba(X)[:, [1, 4]], Y[:, [1, 4]], 1e-12)
    if not l2:
        assert_near(result.by_label[2].inference().std_errors, fit(X, Y[:, 2]).inference().std_errors, 1e-6)
        with pytest.raises(ValueError, match="by_label"):
            result.inference()


def test_a_frame_saves_loads_and_pickles(tmp_path, command):
    X, Y = probe(n=2)
    frame = pd.DataFrame({"age": X[:, 0], "city": np.where(X[:, 1] > 0, "Oslo", "Bern")})
    result = pickle.loads(pickle.dumps(fit(frame, Y, l2=0.01)))
    save_model(result, tmp_path / "model")
    assert_near(load_model(tmp_path / "model").cost(frame[["city", "age"]], Y), result.unit.cost(frame, Y))
    assert "9 labels" in repr(result) and "9 labels" in command("predict", "model", "new.csv", code=1).err


def test_errors_name_the_label():
    X, Y = probe()
    with pytest.raises(ValueError, match=r"label 3, y must.*y\[0\] is 7"):
        fit(X, Y + 7.0 * (np.arange(9) == 3) * ~Y[0, 3] + 6.0 * (np.arange(9) == 3) * Y[0, 3])
    with pytest.raises(ValueError, match=r"\(9, 1500\).*1500 rows"):
        fit(X, Y.T)
