"""The lasso, the elastic net and standardising, against the optimality conditions and glmnet."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_near, base_data, coefficients, correlated, dataset, ends_as, newton, words
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression as Theirs

from torch_logcost import fit, fit_path
from torch_logcost.sklearn import LogisticRegression
from torch_logcost.training import continuation, working_set
from torch_logcost.training.curvature import schedule, submatrices
from torch_logcost.training.curvature.gram import Gram
from torch_logcost.training.curvature.hessian import Hessian
from torch_logcost.training.curvature.sample import Sample
from torch_logcost.training.objective import Point
from torch_logcost.training.penalties import Penalty
from torch_logcost.training.solver import Solver

both_forms = pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])


def spreads(X, weight):
    return np.sqrt(np.average((X - np.average(X, 0, weight)) ** 2, 0, weight))


def assert_optimal(result, X, y, weight=None, scales=1.0, tolerance=1e-6):
    """Each weight's gradient is at its threshold, or under it where the weight is exactly 0."""
    w, shares = result._estimates[:-1], np.ones(len(y)) if weight is None else weight
    residuals = shares / shares.sum() * (expit(X @ w + result._estimates[-1]) - y)
    gradient, threshold = X.T @ residuals + result.l2 * scales**2 * w, result.l1 * scales
    assert result.status == "converged" and (result.unit.bias is None or abs(residuals.sum()) < tolerance)
    misses = np.where(w == 0, np.abs(gradient) - threshold, np.abs(gradient + threshold * np.sign(w)))
    assert (misses / scales).max() < tolerance


@pytest.mark.parametrize(
    ("species", "options", "expected"),
    [
        (1, {}, [7.359383, -0.2376998, -2.797629, 1.301114, -2.756773]),
        (1, {"standardize": True}, [7.364205, -0.2351269, -2.80198, 1.298453, -2.754066]),
        (0, {"l2": 0.01 / 150}, [8.701807, 0, 2.052238, -5.139166, -2.029218]),
    ],
)
@both_forms
def test_glmnets_values(device, form, species, options, expected):
    X, y = load_iris(return_X_y=True)
    *w, b = coefficients(fit(form(X), y == species, l1=0.01 / 150, device=device, **options))
    assert [b, *w] == pytest.approx(expected, rel=2e-4, abs=0)


@given(st.integers(0, 2**16))
def test_random_problems_meet_the_conditions(seed):
    random = np.random.default_rng(seed)
    m, n = random.choice([30, 200, 900]), random.choice([1, 6, 40, 400])
    X, y = correlated(m, n, spread=random.choice([1, 20]))
    X = X * (random.random((m, n)) < random.choice([0.2, 1])) * 10.0 ** random.uniform(-2, 2, n)
    X[:, -1] = random.choice([X[:, -1], X[:, 0], -2 * X[:, 0], 0 * X[:, 0]])
    weight, standardize = random.choice([np.ones(m), random.integers(0, 4, m)]), random.random() < 0.5
    scales = np.where(spreads(X, weight) > 0, spreads(X, weight), 1) if standardize else 1.0
    options = {"sample_weight": weight, "standardize": standardize, "bias": random.random() < 0.8}
    form, l2 = random.choice([np.asarray, scipy.sparse.csr_array]), random.choice([0, 0, 1e-3])
    for result in fit_path(form(X), y, l2, l1s=10 ** random.uniform(-4, 0, 2), **options):
        assert_optimal(result, X, y, weight, scales)


@pytest.mark.parametrize(
    "problem", [lambda: correlated(300, 3000), lambda: words(1500, 8000), lambda: correlated(20_000, 300)]
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_paths_and_cold_starts_on_wide_sparse_and_tall_data(problem, dtype):
    X, y = problem()
    X = X.astype(dtype)
    strongest = np.abs(X.T @ (y - y.mean())).max() / len(y)
    results = fit_path(X, y, l1s=strongest * np.geomspace(1.01, 0.02, 8))
    assert not results[0].unit.weight.any() and 20 < results[-1].unit.weight.count_nonzero() < min(X.shape)
    for result in (*results, fit(X, y, l1=results[-1].l1)):
        assert_optimal(result, X, y, tolerance=1e-5 if dtype == "f4" else 1e-7)


def test_a_wide_path_and_a_cold_start_take_few_steps_and_factors(monkeypatch):
    X, y = correlated(600, 5000, "f4")
    l1s, sizes = np.abs(X.T @ (y - y.mean())).max() / 600 * np.geomspace(1, 0.01, 40), []
    factor = submatrices._damped_cholesky
    monkeypatch.setattr(submatrices, "_damped_cholesky", lambda matrix: sizes.append(len(matrix)) or factor(matrix))
    results = fit_path(X, y, l1s=l1s)
    factors, cold = sum(size > 150 for size in sizes), fit(X, y, l1=l1s[-1])
    assert 0 < factors <= 20 and sum(result.iterations for result in results) <= 175 and cold.iterations <= 26
    for result in (*results, cold):
        assert (np.diff(result.history) <= 1e-9 * result.cost).all() and result.history[-1] == pytest.approx(
            result.cost
        )
    assert [ends_as("max_iter", X, y, l1=l1s[-1], max_iter=most).iterations for most in (1, 2, 7)] == [1, 2, 7]


def test_a_guessed_gradient_proves_nothing(monkeypatch):
    """The guess is the minimum on half of the columns, and hides that the others want to move."""
    X, y = correlated(300, 3000)
    hidden = fit(X * (np.arange(3000) < 1500), y, l1=0.03)

    def guess(predictor, l1):
        return Point(
            predictor._data.design.from_user(hidden._estimates), np.nan, np.append(np.linspace(l1 / 2, 0, 3000), 0)
        )

    monkeypatch.setattr(continuation.Predictor, "guess", guess)
    assert_optimal(result := fit(X, y, l1=0.03, tol=1e-12), X, y, tolerance=1e-5)
    assert result.history[1] == pytest.approx(hidden.cost) and result.cost < 0.99 * hidden.cost


def test_no_solver_starts_from_a_guessed_gradient(monkeypatch):
    """Here the guess wants more columns than a set may take at once."""
    guess, begin, errors = continuation.Predictor.guess, Solver.__init__, []

    def wild(predictor, l1):
        return (found := guess(predictor, l1)) and found._replace(gradient=found.gradient + 1)

    def checked(solver, objective, curvature, settings, point, report):
        errors.append(np.abs(objective.evaluate(point.theta).gradient - point.gradient).max())
        begin(solver, objective, curvature, settings, point, report)

    monkeypatch.setattr(continuation.Predictor, "guess", wild)
    monkeypatch.setattr(Solver, "__init__", checked)
    fit_path(*correlated(200, 3000), l1s=np.geomspace(0.1, 0.03, 8))
    assert len(errors) >= 8 and max(errors) < 1e-12


def test_tied_columns_do_not_take_turns():
    X, y = base_data(40)
    X = np.repeat(X, 400, 1)
    strongest = np.abs(X.T @ (y - y.mean())).max() / 40
    for result in fit_path(X, y, 1e-3, l1s=strongest * np.array([1 - 1e-15, 0.3])):
        assert_optimal(result, X, y)
        assert result.iterations < 40


def test_near_copies_in_a_sparse_matrix():
    random = np.random.default_rng(0)
    X = random.standard_normal((300, 500))
    X, y = np.hstack([X, X + 1e-7 * random.standard_normal(X.shape)]), random.logistic(size=300) < X[:, :20].sum(1)
    assert_optimal(fit(scipy.sparse.csr_array(X), y, l1=0.002, max_iter=300), X, y)


def test_many_nearly_dependent_columns_can_leave_the_support():
    random = np.random.default_rng(0)
    X = random.standard_normal((200, 400))
    X, y = X + 1000, X @ random.standard_normal(400) > 0
    result = fit(X, y, l1=1e-4, bias=False, max_iter=150)
    assert_optimal(result, X, y, tolerance=1e-5)
    assert fit(X, y, l1=1e-2, bias=False).iterations <= 26  # twice as many if the matrix stays in float32 too long


@pytest.mark.parametrize(("noise", "most"), [(1e-2, 60), (1e-4, 250)])
def test_spectra_take_few_factors(monkeypatch, noise, most):
    """Neighbouring wavelengths nearly repeat, so most of the columns that the sweeps bring in must leave again."""
    random, factors, factor = np.random.default_rng(1), [], submatrices._damped_cholesky
    peaks, amounts = (
        np.exp(-(((np.linspace(0, 1, 500) - random.random((20, 1))) / 0.05) ** 2)),
        random.random((150, 20)),
    )
    X = amounts @ peaks + noise * random.standard_normal((150, 500))
    y = random.logistic(size=150) < 8 * (amounts[:, 0] - amounts[:, 1])
    monkeypatch.setattr(submatrices, "_damped_cholesky", lambda matrix: factors.append(1) or factor(matrix))
    assert_optimal(fit(X, y, l1=noise / 100), X, y, tolerance=noise * 1e-6)
    assert len(factors) <= most


@pytest.mark.parametrize(("single", "allowed"), [(False, 1e-9), (True, 1e-2)])
def test_a_step_that_holds_columns_at_0_ends_at_the_minimum_over_the_rest(single, allowed):
    data, random = dataset(*correlated(200, 40)), np.random.default_rng(0)
    gram = Gram(Hessian.at(Sample(data), np.zeros(41)), np.arange(41), single)
    system, support = submatrices.Submatrices(gram, Penalty()), np.arange(41) >= 5
    x, gradient = random.standard_normal((2, 41)) * support
    x[-1] = 0
    with np.errstate(all="ignore"):  # as in a fit
        move = system.descend_to_face(support, x, gradient)
    is_left = support & (x + move != 0)
    assert 5 < is_left.sum() < 30 and is_left[-1] and (x * (x + move) >= 0).all() and not move[~support].any()
    assert np.abs(gradient + system.matrix.double().numpy() @ move)[is_left].max() < allowed


@pytest.mark.parametrize("l2", [0, 1e-3])
@pytest.mark.parametrize(("module", "limit"), [(schedule, "MAX_LASSO_COLUMNS"), (working_set, "MOST_COPIED")])
def test_without_a_matrix_or_without_a_copy(monkeypatch, module, limit, l2):
    X, y = correlated(400, 900)
    X[:, 1] = X[:, 0]
    expected = fit(X, y, l1=0.01, l2=l2)
    monkeypatch.setattr(module, limit, 10)
    assert_optimal(result := fit(X, y, l1=0.01, l2=l2), X, y)
    assert result.cost == pytest.approx(expected.cost, rel=1e-12)


@pytest.mark.parametrize("shape", [(5000, 40), (200, 1500)])
def test_tol_bounds_the_height(shape):
    X, y = correlated(*shape)
    results = {tol: fit(X, y, l1=0.003, tol=tol) for tol in (1e-2, 1e-4, 1e-8, 1e-16)}
    assert results[1e-2].iterations < results[1e-16].iterations
    assert all(result.cost <= results[1e-16].cost * (1 + tol) for tol, result in results.items())
    assert ends_as("max_iter", X, y, l1=0.003, max_iter=1).iterations == 1


@pytest.mark.parametrize("outlier", [1e6, 1e10, 1e15])
def test_one_huge_cell_hides_no_minimum(outlier):
    X, y = base_data()
    X[0, 0], y[0] = outlier, 1

    def cost(theta):  # the outlier's own loss is 0, and the signs are known
        z = X[1:] @ theta[:2] + theta[2]
        return np.logaddexp(0, np.where(y[1:], -z, z)).sum() / len(y) + 0.01 * (theta[0] - theta[1])

    assert fit(X, y, l1=0.01).cost == pytest.approx(minimize(cost, np.zeros(3), tol=1e-12).fun, rel=1e-9)


@both_forms
def test_a_standardised_ridge_is_the_ridge_on_standardised_columns(form):
    X, y = correlated(500, 6)
    X, weight = (X + 3) * np.logspace(-3, 4, 6), np.arange(500) % 3
    w, b, cost = newton(X / spreads(X, weight), y, 0.05, weight)
    result = fit(form(X), y, l2=0.05, standardize=True, sample_weight=weight)
    assert result.cost == pytest.approx(cost, rel=1e-12)
    assert_near(result.unit(X), X / spreads(X, weight) @ w + b, 1e-7)


def test_the_estimators_l1_ratio_is_scikit_learns():
    X, y = correlated(300, 10)
    for ratio in (0.5, 1):
        theirs = Theirs(C=0.1, l1_ratio=ratio, solver="saga", tol=1e-11, max_iter=10**5).fit(X, y)
        ours = LogisticRegression(C=0.1, l1_ratio=ratio).fit(X, y)
        assert_near(ours.coef_, theirs.coef_, 1e-6)
        assert np.array_equal(ours.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.parametrize(
    ("work", "options", "words"),
    [
        (fit, {"l1": 0.1, "lr": 1}, "l1.*lr"),
        (fit, {"l1": 0.1, "solver": "gd"}, "l1.*solver"),
        (fit, {"l1": "cv", "l2": "cv"}, "l1 and l2"),
        (fit, {"l2": "cv", "lr": 1}, "l2.*lr"),
        (fit, {"l1": "auto"}, "l1.*'auto'"),
        (fit, {"l1": -1}, "l1.*-1"),
        (fit_path, {}, "l2s or l1s"),
        (fit_path, {"l1s": "cv"}, "use fit"),
        (fit_path, {"l1s": [1, 2], "l2s": [1, 2, 3]}, "l1s has 2.*l2s has 3"),
    ],
)
def test_impossible_options(work, options, words):
    with pytest.raises(ValueError, match=words):
        work(*base_data(), **options)


@pytest.mark.parametrize("kind", ["far from 0", "powers", "large powers"])
def test_nearly_dependent_columns_take_few_steps(kind):
    X, y = np.random.default_rng(1).standard_normal((300, 8)), base_data(300)[1]
    x = np.random.default_rng(0).uniform(0, 10 if kind == "powers" else 300, 300)
    X = X + 1e5 if kind == "far from 0" else np.vander(x, 8)[:, :-1]
    result, unpenalised = (fit(X, y, l1=l1, bias=kind != "far from 0") for l1 in (1e-3, 0))
    bound = unpenalised.cost + 1e-3 * unpenalised.unit.weight.abs().sum().item()
    assert result.iterations < 60 and unpenalised.cost <= result.cost <= bound * (1 + 1e-9)


@pytest.mark.filterwarnings("ignore:The fit ended as 'stalled'")
@pytest.mark.parametrize("fill", [1e12, 1e20, 1e36])
def test_fill_values_in_several_columns_give_no_false_verdict(fill):
    X, y = base_data()
    X[:2], y[:2] = fill, [0, 1]
    result = fit(X, y, l1=0.01)
    assert result.status == "stalled" or result.cost < 0.56


def test_the_history_falls_where_a_wide_path_leaves_the_lasso():
    random = np.random.default_rng(0)
    X = random.standard_normal((100, 3000))
    history = fit_path(X, X[:, 0] + random.standard_normal(100) > 0, 0.05, l1s=[0.002, 0])[1].history
    assert np.diff(history).max() <= 1e-12 * history[0] and history[-1] < history[0]
