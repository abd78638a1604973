"""Inputs that hide the minimum or fake a verdict, and the duality gap that sees through them."""

import numpy as np
import planted
import pytest
import scipy.sparse
import torch
from reference import assert_near, base_data, coefficients, dataset, ends_as, labels, newton
from scipy.special import expit

from torch_logcost import fit
from torch_logcost.training.curvature import schedule
from torch_logcost.training.curvature.schedule import Curvature
from torch_logcost.training.diagnostics import separation
from torch_logcost.training.diagnostics.certificate import certify
from torch_logcost.training.objective import Objective
from torch_logcost.training.penalties import Penalty


@pytest.fixture(params=["factor", "no matrix"])
def either_way(request, monkeypatch):
    if request.param == "no matrix":
        monkeypatch.setattr(schedule, "MAX_MATRIX_COLUMNS", 0)


def test_one_huge_cell(either_way):
    random = np.random.default_rng(0)
    X = random.standard_normal((2000, 2))
    y = labels(2 * X[:, 0], random)
    X[0, 0], y[0] = 1e10, 1
    assert fit(X.astype("f4"), y, l2=1e-4).cost == pytest.approx(0.45732, abs=5e-6)


def test_one_row_of_fill_values(either_way):
    random = np.random.default_rng(0)
    X = random.standard_normal((500, 2))
    y = labels(X @ [2, -1], random)
    X[0], y[0] = 99999999, 1
    result = fit(X.astype("f4"), y)
    assert result.cost == pytest.approx(0.45676, abs=5e-6) and result.dependent_columns == []


@pytest.mark.slow
def test_start_and_end_times_beside_a_wide_category(either_way):
    random, m = np.random.default_rng(0), 20_000
    start, length = random.uniform(0, 3e7, m), random.exponential(60, m)
    y = labels(length / 30 - 2, random)
    levels = scipy.sparse.eye_array(1000, format="csr")[random.integers(0, 1000, m)]
    X = scipy.sparse.hstack([levels, np.c_[start, start + length]], format="csr")
    assert fit(X.astype("f4"), y, l2=1 / m).cost == pytest.approx(0.47802, abs=5e-6)


def many_levels(levels=9000):
    random = np.random.default_rng(0)
    x, level = random.standard_normal(6 * levels), np.arange(6 * levels) % levels
    y = labels(2 * x, random)
    y[:levels], y[levels : 2 * levels] = 1, 0
    return x, y, level, scipy.sparse.eye_array(levels, format="csr")[level][:, 1:]


def test_a_baseline_of_one_class_among_9000_levels():
    x, y, level, dummies = many_levels()
    y[level == 0] = 1
    X = scipy.sparse.hstack([dummies, x[:, None]], format="csr")
    result = ends_as("separated", X, y)
    assert result.separating_columns == list(range(8999)) and "not final" not in result.message
    assert_near(result.unit(X)[level > 0], fit(X[level > 0][:, 1:], y[level > 0]).unit(X[level > 0][:, 1:]), 1e-6)


def test_one_large_cell_among_9000_levels():
    x, y, _, dummies = many_levels()
    x[3] = 1e7
    X, others = scipy.sparse.hstack([dummies, x[:, None]], format="csr"), np.arange(len(y)) != 3
    y[3 + 2 * 9000] = 1
    assert fit(X, y).cost == pytest.approx(fit(X[others], y[others]).cost * others.mean(), rel=1e-12)


def test_one_class_with_no_bias(either_way):
    assert coefficients(fit([[1.0], [2.0], [-1.0]], [1, 1, 1], bias=False)) == pytest.approx([0.756308], abs=1e-6)
    ends_as("separated", [[1.0], [2.0]], [1, 1], bias=False)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_bool_features_under_partial_separation(either_way, form):
    X, y = base_data()
    marks = np.column_stack([X > 0, y & (np.arange(len(y)) < 9)])
    found, expected = (ends_as("separated", form(each), y) for each in (marks, 1.0 * marks))
    assert found.separating_columns == [2] and coefficients(found) == pytest.approx(coefficients(expected), rel=1e-7)


def test_tensors_whose_negative_bit_is_set():
    X, y = base_data()
    features, events, weight = (
        torch.complex(0 * each, -each).conj().imag for each in map(torch.tensor, (X, 1.0 * y, 1 + X[:, 0] ** 2))
    )
    assert features.is_neg() and events.is_neg() and weight.is_neg()
    expected = coefficients(fit(X, y, sample_weight=1 + X[:, 0] ** 2))
    assert coefficients(fit(features, events, sample_weight=weight)) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("cell", [1e6, -1e6, -1e9])
def test_standard_errors_beside_a_huge_cell(dtype, cell):
    X, y = base_data()
    X[0, 0], y[0] = cell, 1
    A = np.column_stack([np.ones(len(y)), X.astype(dtype)])
    result = fit(X.astype(dtype), y)
    theta = result.inference().estimates.numpy()
    for _ in range(20):
        z = A @ theta
        hessian = A.T @ (A * (expit(z) * expit(-z))[:, None])
        theta = theta - np.linalg.solve(hessian, A.T @ np.where(y, -expit(-z), expit(z)))
    assert result.inference().std_errors.numpy() == pytest.approx(np.linalg.inv(hessian).diagonal() ** 0.5, rel=1e-3)


@pytest.mark.parametrize("fill", [1e15, 9.97e36])
def test_a_fill_value_in_most_rows(fill):
    X, y = base_data()
    is_real = np.arange(len(y)) % 10 == 0
    X[~is_real, 0], y[~is_real] = fill, 1
    assert coefficients(fit(X, y))[:2] == pytest.approx(newton(X[is_real], y[is_real])[0], rel=1e-6)


def test_what_float64_cannot_resolve_is_not_called_converged(either_way):
    X, y = base_data()
    X[:20] = 9.97e36
    ends_as("stalled", X, y, match="fill values")


def test_a_bias_that_rounding_would_spoil_is_not_called_converged():
    X, y = base_data()
    ends_as("stalled", np.round(3 * X) + np.array([2.0**50, 0]), y, match="offsets")


@pytest.mark.parametrize("table", [[[23, 1], [28, 3724]], [[1, 61], [65077, 2]], [[1, 20], [17, 1], [2509, 5]]])
def test_a_level_that_a_step_throws_far_to_the_wrong_side(either_way, table):
    counts, X = np.array(table), np.eye(len(table))[:, 1:]
    result = fit(X.repeat(2, 0), [0, 1] * len(table), sample_weight=counts.ravel())
    assert_near(result.unit(X), np.log(counts[:, 1] / counts[:, 0]), 1e-7)


def test_fractions_that_are_fitted_exactly(either_way):
    X = scipy.sparse.random_array((150, 600), density=0.02, format="csr", random_state=0)
    X = scipy.sparse.hstack([X, scipy.sparse.eye_array(150)], "csr")
    y = 0.05 + 0.9 * (np.arange(150) % 3 == 0)
    assert_near(fit(X, y).unit.predict_proba(X), y, 1e-7)


@pytest.mark.parametrize("l2", [1e-12, 1e-14])
def test_a_faint_penalty_on_dependent_and_separating_columns(l2):
    random = np.random.default_rng(0)
    levels = np.hstack([np.eye(5)[random.geometric(0.6, 900).clip(max=5) - 1] for _ in range(3)])
    X = np.column_stack([levels, random.exponential(50, 900)])
    X, y = (X[:, :, None] * X[:, None]).reshape(900, -1), labels(levels @ random.standard_normal(15), random)
    assert fit(X, y, l2=l2).cost == pytest.approx(ends_as("separated", X, y).cost, abs=1e-6)


@pytest.mark.filterwarnings("ignore::torch_logcost.ConvergenceWarning")
def test_the_ends_of_the_range_of_float64():
    X, y = base_data()
    with pytest.raises(ValueError, match="column 1 of X is too small"):
        fit(X * [1, 1e-200], y)
    tiny = fit(np.column_stack([X * [1, 1e-200], np.full(len(y), 0.3)]), y, l2=0.1)
    assert tiny.cost == pytest.approx(fit(X[:, :1], y, l2=0.1).cost) and tiny.constant_columns == [2]
    assert fit([[-1.0], [1]], [0, 1], l2=1e-320).cost < 1e-300


def test_a_column_that_one_row_sets_apart_is_not_dependent():
    X, y = base_data(40_000)
    copy = X[:, 0].copy()
    copy[[777, 778]] += 1e-6
    y[[777, 778]] = 0, 1
    assert fit(np.column_stack([X, copy]), y).dependent_columns == []


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_dependence_is_found_beside_fill_rows(dtype):
    X, y = base_data()
    X = np.column_stack([X, X[::-1, 0]])
    X[0], y[0] = 2.0**40, 0
    assert fit(X[:, [0, 1, 2, 2]].astype(dtype), y).dependent_columns == [2, 3]


def test_a_failed_linear_program_proves_nothing(monkeypatch):
    X, y = base_data()
    features = np.block([[X, np.zeros((len(X), 2))], [np.array([[60, 0, 1, -1], [60, 0, -1, 2], [-60, 0, 0, -1]])]])
    data, suspects = dataset(features, np.append(y, [1, 1, 0])), torch.arange(len(features)) >= len(X)
    hints = [np.zeros(5)]
    assert separation.among_rows(data, suspects, hints, use_matrix=True).rows.sum() >= 1
    assert separation.among_rows(data, suspects, hints, use_matrix=False).rows.sum() >= 1
    for x, success in ((None, False), (np.array([1.0, -1.0]), True)):
        answer = scipy.optimize.OptimizeResult(x=x, success=success)
        monkeypatch.setattr(scipy.optimize, "linprog", lambda *_, answer=answer, **__: answer)
        assert separation.among_rows(data, suspects, hints, use_matrix=True) is None


def test_a_direction_is_refused_for_one_row_that_it_harms():
    X, y = base_data(30_000)
    column = 1.0 * y
    direction = np.array([0, 0, 1.0, 0])
    data = dataset(np.column_stack([X, column]), y)
    assert separation.checked(data, data.design.from_user(direction)).rows.sum() == y.sum()
    column[np.flatnonzero(~y)[-1]], column[y.argmax()] = 1e-6, 1e12
    data = dataset(np.column_stack([X, column]), y)
    assert separation.checked(data, data.design.from_user(direction)) is None


@pytest.mark.parametrize("rows", [500, 40_000])
@pytest.mark.parametrize("l2", [0, 1e-3])
def test_the_gap_bounds_the_true_height_and_is_near_it(either_way, rows, l2):
    X, y = base_data(rows)
    data, (w, b, lowest) = dataset(X, y), newton(X, y, l2)
    objective, random = Objective(data, Penalty(l2)), np.random.default_rng(0)
    for distance in (1e-3, 1e-4, 1e-5):
        point = objective.evaluate(data.design.from_user(np.append(w, b) + distance * random.standard_normal(3)))
        curvature, height = Curvature(data), point.cost - lowest
        curvature.begin(0.9 * point.theta, objective.penalty)  # stale on purpose
        gap = certify(objective, curvature, point, height / 100).gap
        assert height * (1 - 1e-4) <= gap <= 3 * height * curvature.preconditioner.looseness
        assert certify(objective, curvature, point, 1e3 * height).gap >= height * (1 - 1e-4)


def test_there_is_no_gap_where_one_row_hides_the_minimum(either_way):
    X, y = base_data()
    X[0, 0], y[0] = 1e20, 1
    data = dataset(X, y)
    w, b, _ = newton(X[1:, 1:], y[1:])
    objective, curvature = Objective(data, Penalty()), Curvature(data)
    point = objective.evaluate(data.design.from_user(np.array([33e-20, *w, b])))
    curvature.rebuild(point.theta, Penalty(), exact=True)
    assert point.gradient @ curvature.preconditioner.solve(point.gradient) < 1e-16
    assert certify(objective, curvature, point, 1e-10).gap == np.inf


@pytest.mark.parametrize("first", [50, *(pytest.param(first, marks=pytest.mark.slow) for first in (0, 100, 150))])
def test_planted_faults_against_an_independent_newton_fit(first):
    verdicts = [planted.check(seed) for seed in range(first, first + 50)]
    assert verdicts.count("stalled") <= 1
