"""`fit` reaches the true optimum, or says why there is none."""

import contextlib
import pickle

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_near, base_data, coefficients, ends_as, labels, newton
from scipy.optimize import linprog
from scipy.special import expit
from scipy.stats import norm

from torch_logcost import ConvergenceWarning, fit, fit_path, logistic_cost
from torch_logcost.training.curvature import schedule

X, y = base_data()
OPTIMUM, COST = [0.931158, -1.025137, -0.524339], 0.527104
both_solvers = pytest.mark.parametrize("solver", ["auto", "gd"])


def assert_optimal(result, X, y, tolerance=1e-7, **options):
    w, b, cost = newton(X, y, **options)
    assert result.status == "converged"
    assert result.cost == pytest.approx(cost, rel=1e-9)
    assert_near(result.unit(X), np.asarray(X, float) @ w + b, tolerance)


@both_solvers
def test_every_back_end_with_nothing_on_the_default_device(device, solver):
    features, weight = np.column_stack([X, X[:, 0]]), np.ones(len(y))
    with torch.device("meta"):
        result = fit(features, y, sample_weight=weight, solver=solver, device=device)
        sparse = fit(scipy.sparse.csr_array(X + 5), y, solver=solver, device=device)
        errors = result.inference().std_errors
    assert coefficients(result) == pytest.approx([0.465579, -1.025137, 0.465579, -0.524339], abs=1e-6)
    assert result.cost == pytest.approx(COST, abs=1e-6) == sparse.cost
    assert result.dependent_columns == [0, 2] and "columns 0, 2" in str(result)
    assert errors.isnan().tolist() == [False, True, False, True]
    assert len(result.history) == result.iterations + 1 and result.history[-1] == result.cost


@both_solvers
def test_units_offsets_and_row_order_change_nothing(solver):
    small = fit(X * [1e-5, 1], y, solver=solver)
    stamps = fit((X * [86400, 1] + [1.7e9, 0])[::-1], y[::-1], solver=solver)
    assert coefficients(small)[0] == pytest.approx(93115.75, abs=0.01)
    assert coefficients(stamps)[::2] == pytest.approx([1.077729e-5, -18321.91], rel=4e-7)
    assert small.cost == pytest.approx(stamps.cost, rel=1e-12)


def test_float32_timestamps_give_a_unit_that_keeps_the_optimum():
    stamps = (X * [86400, 1] + [1.7e9, 0]).astype(np.float32)
    assert fit(stamps, y).unit.cost(stamps, y).item() == pytest.approx(newton(stamps, y)[2], abs=1e-9)
    assert fit(X.astype(np.float32), y).unit.weight.dtype == torch.float32


def test_rare_events():
    features, events = base_data(100_000, -9.5)
    assert coefficients(fit(features, events)) == pytest.approx([0.810402, -1.104020, -9.327064], abs=1e-6)


@both_solvers
def test_columns_that_a_sample_misses(device, solver):
    features, events = base_data(12_000)
    extra = np.column_stack([np.zeros(12_000), np.full(12_000, 7.0), features[:, 0]])
    for column, rows in enumerate(([5, 77, 901], [1000, 1001, 1002], [9, 10, 11])):
        extra[rows, column] += 0.01
        events[rows] = [1, 0, 1]
    for wide in (np.hstack([features, extra]), np.hstack([features, extra[:, 2:]])):
        with torch.device("meta"):
            result = fit(wide, events, solver=solver, device=device)
        assert_optimal(result, wide, events, 1e-5)
        assert result.dependent_columns == result.constant_columns == []


def test_constant_columns_get_no_weight():
    features = np.column_stack([X, np.ones(len(X)), np.zeros(len(X))])
    for matrix in (features, scipy.sparse.csr_array(features)):
        result = fit(matrix, y)
        assert coefficients(result) == pytest.approx([*OPTIMUM[:2], 0, 0, OPTIMUM[2]], abs=1e-6)
        assert result.constant_columns == [2, 3]
    assert coefficients(fit(features, y, bias=False)) == pytest.approx([*OPTIMUM, 0], abs=1e-6)
    assert fit(X[:, :0], y).unit.bias.item() == pytest.approx(np.log(y.mean() / (1 - y.mean())))


def test_nearly_dependent_columns_are_still_fitted():
    noise = np.random.default_rng(1).standard_normal(len(X))
    result = fit(np.column_stack([X, X[:, 0] + 1e-8 * noise]), y)
    assert result.cost == pytest.approx(newton(np.column_stack([X, noise]), y)[2], abs=1e-9)
    assert result.dependent_columns == []


@both_solvers
@pytest.mark.parametrize("outlier", [1e3, 1e9, 1e15])
def test_huge_logits_at_a_finite_optimum_are_no_alarm(solver, outlier):
    result = fit(np.vstack([X, [outlier, 0]]), np.append(y, 1), solver=solver)
    assert coefficients(result) == pytest.approx(OPTIMUM, abs=1e-6)


def test_a_column_held_from_both_sides_by_saturated_rows_is_no_alarm():
    features = np.block([[X, np.zeros((len(X), 1))], [np.array([[60, 0, 1], [-25, 0, 1]])]])
    assert coefficients(fit(features, np.append(y, [1, 0])))[:2] == pytest.approx(OPTIMUM[:2], abs=1e-6)


@both_solvers
def test_complete_separation(solver):
    ends_as("separated", [[-2.0], [-1], [1], [2]], [0, 0, 1, 1], solver=solver, match="l2")
    leaked = np.column_stack([X, y + 0.1 * X[:, 0].clip(-1, 1)])
    result = ends_as("separated", leaked, y, solver=solver, match="by column 2,")
    assert (result.unit.predict(leaked).numpy() == y).all()
    assert_optimal(fit(leaked, y, l2=0.01, solver=solver), leaked, y, l2=0.01)


@both_solvers
@pytest.mark.parametrize("rows", [2000, 30_000])
@pytest.mark.parametrize("flipped", [False, True])
def test_quasi_complete_separation_keeps_the_finite_coefficients(solver, rows, flipped):
    features, events = base_data(rows)
    marked = np.isin(np.arange(rows), np.flatnonzero(events)[:3])
    result = ends_as("separated", np.column_stack([features, marked != flipped]), events, solver=solver)
    assert result.separating_columns == [2]
    assert_near(result.unit.weight[:2], newton(features[~marked], events[~marked])[0], 1e-6)
    assert result.inference().std_errors.isnan().tolist() == [flipped, False, False, True]


@given(st.integers(0, 2**32), st.sampled_from([15, 60, 400]), st.sampled_from(["auto", "gd"]))
def test_the_status_agrees_with_a_linear_program(seed, rows, solver):
    random = np.random.default_rng(seed)
    features = np.column_stack(
        [random.standard_cauchy(rows), random.poisson(0.2, rows), random.random((rows, 3)) < [0.5, 0.1, 0.02]]
    )
    events = np.append(labels(features[2:] @ random.standard_normal(5), random), [0, 1])
    signed = np.column_stack([features, np.ones(rows)]) * (2 * events - 1)[:, None]
    is_separated = linprog(-signed.sum(0), -signed, np.zeros(rows), bounds=(-1, 1)).fun < -1e-6
    with pytest.warns(ConvergenceWarning) if is_separated else contextlib.nullcontext():
        result = fit((features + 64) * 2.0 ** random.integers(-20, 20, 5), events, solver=solver)
    assert result.status == ("separated" if is_separated else "converged")


def test_wide_data_builds_no_matrix(monkeypatch):
    monkeypatch.setattr(schedule, "Gram", None)
    random = np.random.default_rng(0)
    features, events = (random.standard_normal((60, 6000)) + random.standard_normal((60, 1)), random.random(60) < 0.5)
    row_space = np.linalg.svd(features, full_matrices=False)[2]
    assert fit(features, events, l2=0.01).cost == pytest.approx(
        newton(features @ row_space.T, events, 0.01)[2], rel=1e-9
    )
    ends_as("separated", features, events)


def test_separation_is_found_without_a_matrix(monkeypatch):
    monkeypatch.setattr(schedule, "MAX_MATRIX_COLUMNS", 0)
    marked = np.isin(np.arange(len(y)), np.flatnonzero(y)[:9])
    assert_optimal(fit(X, y), X, y)
    for column in (marked, ~marked):
        assert 2 in ends_as("separated", np.column_stack([X, column]), y).separating_columns


def test_a_fixed_rate_is_the_textbook_update():
    features, theta = X + 3, np.zeros(3)
    for _ in range(20):
        errors = expit(features @ theta[:2] + theta[2]) - y
        theta -= 0.1 * np.append(features.T @ errors / len(y) + 0.01 * theta[:2], errors.mean())
    result = ends_as("max_iter", features, y, lr=0.1, l2=0.01, max_iter=20, match="Raise max_iter")
    assert coefficients(result) == pytest.approx(theta, rel=1e-12)
    assert_optimal(fit(X, y, lr=2.0), X, y)


@pytest.mark.parametrize(("lr", "l2"), [(100, 0), (1e300, 0), (100, 1)])
def test_too_large_a_rate_diverges(lr, l2):
    assert ends_as("diverged", X, y, lr=lr, l2=l2, match="learning rate").cost <= np.log(2) + 1e-12


def test_a_search_that_finds_nothing_lower_stalls(monkeypatch):
    monkeypatch.setattr("torch_logcost.training.steps.line_search.MAX_TRIALS", 0)
    ends_as("stalled", X, y, match="No step lowers J")


def test_whole_weights_repeat_rows_and_fractions_split_them():
    counts = np.random.default_rng(1).integers(0, 4, len(y))
    weighted, repeated = fit(X, y, sample_weight=counts), fit(X.repeat(counts, 0), y.repeat(counts))
    assert coefficients(weighted) == pytest.approx(coefficients(repeated), rel=1e-8)
    assert_near(weighted.inference().std_errors, repeated.inference().std_errors, 1e-7)
    shares = 0.1 + 0.7 * y
    assert_optimal(fit(X, shares), X, shares)


def test_forms_of_labels_and_features():
    whole = np.round(10 * X)
    frozen = np.asfortranarray(whole)
    frozen.flags.writeable = False
    forms = [
        (frozen, 2 * y - 1),
        (whole.astype(np.int16), y[:, None].astype(np.uint8)),
        (whole.astype(">f4"), y.tolist()),
        (whole.repeat(2, 1)[:, ::2], y),
        (torch.tensor(whole).bfloat16(), torch.tensor(y)),
        (torch.tensor(whole, requires_grad=True), torch.tensor(y).half()),
        (torch.tensor(whole).to_sparse(), y),
        (scipy.sparse.csc_matrix(whole.astype(np.int64)), y),
    ]
    w, b, cost = newton(whole, y)
    for features, events in forms:
        result = fit(features, events)
        assert result.cost == pytest.approx(cost, abs=1e-9)
        assert_near(result.unit(features), whole @ w + b, 1e-5)


def test_repeats_exactly_and_leaves_the_process_alone():
    features, events = base_data(20_000)
    copies, torch_state, numpy_state = (
        (features.copy(), events.copy()),
        torch.get_rng_state(),
        np.random.get_state()[1],
    )
    first = fit(features, events)
    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode():
            again = fit(features, events)
        assert coefficients(again) == coefficients(first)
        again.unit.cost(features, events).backward()
    assert (features == copies[0]).all() and (events == copies[1]).all()
    assert torch.equal(torch.get_rng_state(), torch_state) and (np.random.get_state()[1] == numpy_state).all()


def changed(array, place, value):
    array = array.astype(float)
    array[place] = value
    return array


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"y": np.ones(2000)}, "one class, 1"),
        ({"sample_weight": ~y}, "one class, 0"),
        ({"y": changed(y, 7, 2)}, r"y\[7\] is 2"),
        ({"y": changed(y, 7, np.nan)}, r"y\[7\] is nan"),
        ({"y": changed(y, 7, -1)}, "only −1 and"),
        ({"X": changed(X, (1500, 1), np.nan)}, r"X\[1500, 1\] is nan"),
        ({"X": scipy.sparse.csr_array(changed(X, (3, 0), -np.inf))}, r"X\[3, 0\] is -inf"),
        ({"X": X * [1, 1e200]}, "column 1 of X is too large"),
        ({"X": pa.table({"town": np.where(y, "a", "b"), "mass": X[:, 0] * 1e200})}, "column 'mass' of X is too large"),
        ({"sample_weight": changed(y, 4, -1)}, r"sample_weight\[4\] is -1"),
        ({"sample_weight": 0 * y}, "add up to 0"),
        ({"X": X[:0], "y": y[:0]}, "no rows"),
        ({"y": y[:5]}, r"\(5,\), but X has 2000 rows"),
        ({"X": X[:, 0]}, r"\(2000,\)"),
        ({"l2": -1}, "l2"),
        ({"lr": 0}, "lr"),
        ({"max_iter": 1.5}, "max_iter"),
        ({"solver": "sag"}, "'sag'"),
        ({"device": "cuda:99"}, "no such GPU"),
    ],
)
def test_errors_name_the_cause_and_place(changes, words):
    with pytest.raises(ValueError, match=words):
        fit(**{"X": X, "y": y} | changes)


def test_inference_against_the_textbook():
    features = X + np.array([100, 0])
    result = fit(features, y)
    found, design = result.inference(0.9), np.column_stack([np.ones(len(y)), features])
    p = expit(design @ found.estimates.numpy())
    errors = np.sqrt(np.linalg.inv(design.T @ (design * (p * (1 - p))[:, None])).diagonal())
    z = found.estimates.numpy() / errors
    assert found.std_errors.numpy() == pytest.approx(errors, rel=1e-7)
    assert found.p_values.numpy() == pytest.approx(2 * norm.sf(abs(z)), rel=1e-4, abs=0)
    assert found.upper.numpy() == pytest.approx((z + norm.ppf(0.95)) * errors, rel=1e-7)
    assert found.lower.numpy() == pytest.approx((z - norm.ppf(0.95)) * errors, rel=1e-7)
    assert found.z_values.numpy() == pytest.approx(z, rel=1e-7)
    for invalid, words in ((fit(X, y, l2=1), "penalty"), (pickle.loads(pickle.dumps(result)), "pickled")):
        with pytest.raises(ValueError, match=words):
            invalid.inference()
    features[0] += 1
    with pytest.raises(ValueError, match="changed after the fit"):
        result.inference()


@both_solvers
def test_a_path_comes_in_the_order_given(solver):
    l2s, features = [1e-3, 10, 0, 1e-6, 10, 0.1], X * [30, 0.1]
    for l2, result in zip(l2s, fit_path(features, y, l2s, solver=solver), strict=True):
        assert_optimal(result, features, y, l2=l2)
        penalty = l2 / 2 * result.unit.weight.square().sum()
        assert_near(logistic_cost(features, y, *result.unit.parameters()) + penalty, result.cost)


def test_progress_goes_to_stderr(capsys):
    fit(X, y, progress=True)
    shown = capsys.readouterr()
    assert "J = 0.5271" in shown.err and not shown.out
