"""Penalties chosen on held-out rows, against fits to copies of each fold's rows."""

import numpy as np
import pytest
import scipy.sparse
from reference import base_data, correlated, dataset, labels

from torch_logcost import fit
from torch_logcost.training import cross_validation
from torch_logcost.training.cross_validation import _Fold
from torch_logcost.training.folds import held_out_rows


def held_out_costs(X, y, folds, weight, **options):
    costs = []
    for fold in np.unique(folds):
        unit = fit(X[folds != fold], y[folds != fold], sample_weight=weight[folds != fold], **options).unit
        costs.append(unit.cost(X[folds == fold], y[folds == fold], sample_weight=weight[folds == fold]).item())
    return np.array(costs)


@pytest.mark.parametrize("name", ["l1", "l2"])
@pytest.mark.parametrize("kind", ["plain", "sparse", "standardised", "many labels"])
def test_the_curve_is_that_of_separate_fits(name, kind):
    X, y = correlated(600, 40)
    folds, weight = np.array(["a", "b", "c"])[np.arange(600) % 3], np.ones(600) + np.arange(600) // 3 % 2
    options = {"standardize": kind == "standardised"}
    if kind == "standardised":
        X[folds == "a"] *= 3  # so that statistics from all rows would show
    X = scipy.sparse.csr_array(X) if kind == "sparse" else X
    y = np.column_stack([y, *(labels(X[:, j], np.random.default_rng(j)) for j in range(7))]) if "many" in kind else y
    result = fit(X, y, folds=folds, sample_weight=weight, **{name: "cv"}, **options)
    curve, chosen = result.validation, getattr(result, name)
    best = curve.costs.argmin()
    assert curve.name == name and chosen == curve.penalties[best] and 0 < best < len(curve.costs) - 1 < best + 16
    for index in (0, best, -1):
        costs = held_out_costs(X, y, folds, weight, **{name: curve.penalties[index]}, **options)
        assert curve.costs[index] == pytest.approx(costs.mean(), rel=1e-5)
        assert curve.std_errors[index] == pytest.approx(costs.std(ddof=1) / 3**0.5, rel=1e-2)
    assert result.cost == fit(X, y, sample_weight=weight, **{name: chosen}, **options).cost


def test_folds_are_stratified_and_the_same_on_every_run():
    X, y = base_data(1000, -3)
    data = dataset(X, y, np.arange(1000) % 4)
    masks, again = (np.array(held_out_rows(data, [data.response], 7)) for _ in range(2))
    assert np.array_equal(masks, again) and (masks.sum(0) == 1).all()
    for rows in (y, ~y):
        assert np.ptp((masks & rows & (np.arange(1000) % 4 > 0)).sum(1)) <= 1


def test_the_range_widens_upwards_for_noise():
    X, _ = correlated(300, 30)
    result = fit(X, np.random.default_rng(2).random(300) < 0.5, l2="cv")
    assert result.l2 > 10 * X.var(0).sum() / 4


@pytest.mark.parametrize("name", ["l1", "l2"])
def test_a_column_on_a_small_scale_is_waited_for(name):
    random = np.random.default_rng(0)
    X = random.standard_normal((400, 31))
    y = labels(3 * X[:, 0], random)
    assert fit(X * np.append(1e-4, np.ones(30)), y, **{name: "cv"}).validation.costs.min() < 0.55
    assert fit(X[:, :3] * [1, 1, 1e16], y, **{name: "cv"}).validation.costs.min() < 0.55


@pytest.mark.parametrize("name", ["l1", "l2"])
def test_separated_data_and_plentiful_data_end(name):
    X, y = base_data(3000)
    assert fit(X, X[:, 0] > 0, **{name: "cv"}).unit.predict(X).bool().tolist() == (X[:, 0] > 0).tolist()
    assert len(fit(X, y, **{name: "cv"}).validation.costs) < 60


@pytest.mark.parametrize(
    ("folds", "words"),
    [
        (1, "from 2"),
        (2.5, "40 rows.*2.5"),
        ([0, 1], r"40 rows.*\(2,\)"),
        ([0] * 40, "makes 1"),
        (41, "fewer folds"),
        ([np.nan] * 40, "missing"),
    ],
)
def test_bad_folds(folds, words):
    with pytest.raises(ValueError, match=words):
        fit(*base_data(40), l2="cv", folds=folds)


def test_one_positive_is_too_few():
    with pytest.raises(ValueError, match="only one class"):
        fit(base_data(40)[0], np.arange(40) == 3, l2="cv")


@pytest.mark.parametrize("max_iter", [2, 3])
def test_a_search_that_max_iter_cuts_short_chooses_nothing(max_iter):
    random = np.random.default_rng(0)
    X = random.standard_normal((200, 400))
    with pytest.raises(ValueError, match=r"no minimum at l1 = .*raise max_iter"):
        fit(X, random.logistic(size=200) < X[:, :3] @ [3, -3, 3], l1="cv", max_iter=max_iter)


def hidden_effect(kind):
    """No column alone says anything of y."""
    random = np.random.default_rng(3)
    a, b = random.standard_normal((2, 600))
    if kind == "before and after":
        return np.column_stack([a, a + 0.02 * b, random.standard_normal((600, 30))]), labels(2 * b, random)
    if kind == "times":
        return 1.7e9 + np.column_stack([1e7 * a, 1e7 * a + 300 * b]), labels(2 * b, random)
    return (2005 + 8 * a[:, None]) ** [1, 2], labels(2 * a**2 - 2, random)


@pytest.mark.parametrize("name", ["l1", "l2"])
@pytest.mark.parametrize("kind", ["before and after", "times", "years"])
def test_an_effect_in_the_difference_of_correlated_columns_is_found(name, kind):
    (X, y), folds = hidden_effect(kind), np.arange(600) % 3
    curve = fit(X, y, standardize=True, folds=folds, **{name: "cv"}).validation
    unpenalised = held_out_costs(X, y, folds, np.ones(600)).mean()
    assert curve.costs.min() <= 1.0001 * unpenalised < 0.6
    near = np.abs(np.log10(curve.penalties / curve.best)) < (0.15 if name == "l1" else 0.3)
    assert near.sum() == 3 or curve.best == curve.penalties[-1]


@pytest.fixture
def tried(monkeypatch):
    """The penalties at which any fold is fitted."""
    found, costs = [], _Fold.held_out_costs
    monkeypatch.setattr(_Fold, "held_out_costs", lambda *given: found.append(given[1] + given[2]) or costs(*given))
    return found


def test_a_small_column_does_not_prolong_a_search_that_has_overfitted(tried):
    random = np.random.default_rng(0)
    X = random.standard_normal((100, 300)) * np.append(np.ones(299), 1e-9)
    assert fit(X, labels(X[:, :20].sum(1), random), l2="cv").l2 < 1e3 * min(tried)


def test_large_data_gives_up_on_a_rising_curve_but_not_on_a_column(tried, monkeypatch):
    monkeypatch.setattr(cross_validation, "LARGE", 10)
    random = np.random.default_rng(0)
    X, y = random.standard_normal((400, 41)), random.random(400) < 0.5
    fit(X, y, l2="cv")
    assert 1e-5 < min(tried) < 1 / 400
    assert fit(X * np.append(1e-5, np.ones(40)), labels(3 * X[:, 0], random), l2="cv").validation.costs.min() < 0.55
