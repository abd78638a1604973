"""J(w, b) and the unit, on every back end."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import FLOATS, assert_near, assert_same_step, exact, torch_logistic

from torch_logcost import LogisticUnit, logistic_cost

SHAPES = st.tuples(st.integers(1, 40), st.integers(1, 20), st.integers(0, 2**16))


def problem(device, m, n, *labels, dtype=torch.float64):
    X, y = torch.randn(m, n), (torch.rand(m, *labels) < 0.3).float()
    w, b = torch.randn(*labels, n) / n**0.5, torch.randn(labels)
    return X.to(device, dtype), y.to(device, dtype), *(x.to(device, dtype).requires_grad_() for x in (w, b))


@given(SHAPES)
def test_equals_a_loop_over_examples_and_the_likelihood(device, shape):
    torch.manual_seed(shape[2])
    X, y, w, b = problem(device, *shape[:2])
    unit = LogisticUnit.from_parameters(w, b)
    logits = [sum(x * v for x, v in zip(row, w.tolist(), strict=True)) + b.item() for row in X.tolist()]
    loop = sum(exact(z, label)[0] for z, label in zip(logits, y.tolist(), strict=True)) / len(X)
    assert_near(unit(X), logits)
    assert_near(unit.cost(X, y), float(loop))
    assert_near(unit.cost(X, y), -torch.distributions.Bernoulli(unit.predict_proba(X)).log_prob(y).mean(), 1e-11)


@given(SHAPES, st.floats(0, 1))
def test_is_convex(device, shape, t):
    torch.manual_seed(shape[2])
    X, y, w, b = problem(device, *shape[:2])
    v, c = 5 * torch.randn_like(w), 5 * torch.randn_like(b)
    chord = t * logistic_cost(X, y, w, b) + (1 - t) * logistic_cost(X, y, v, c)
    assert logistic_cost(X, y, t * w + (1 - t) * v, t * b + (1 - t) * c) <= chord * (1 + 1e-14)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("order", ["rows", "columns"])
def test_sizes_around_every_tile_block_and_task(device, dtype, order):
    sizes = itertools.product([1, 7, 8, 9, 33, 255, 257], [1, 7, 8, 9, 15, 16, 17, 33])
    for m, n in [*sizes, (4095, 3), (4097, 3), (9001, 31), (130, 257), (200, 2001), (3, 16385)]:
        X, *rest = problem(device, m, n, dtype=dtype)
        X = X if order == "rows" else X.T.contiguous().T
        assert_same_step(logistic_cost, torch_logistic, X, *rest, tolerance=300 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("labels", [(), (1,), (19,)])
def test_every_subset_of_gradients(device, labels, small_tiles):
    for needs in itertools.product([False, True], repeat=5):
        tensors = [*problem(device, 37, 5, *labels), torch.rand(37, dtype=torch.float64, device=device)]
        *arguments, weight = (x.detach().requires_grad_(n) for x, n in zip(tensors, needs, strict=True))
        assert_same_step(logistic_cost, torch_logistic, *arguments, sample_weight=weight, upstream=-1.5)


@pytest.mark.parametrize("labels", [(), (3,)])
def test_backward_twice(device, labels, small_tiles):
    X, y, w, b = problem(device, 20, 4, *labels)
    cost = 2 * logistic_cost(X, y, w, b)
    cost.backward(retain_graph=True)
    cost.backward()
    assert_near(w.grad, 4 * torch.autograd.grad(torch_logistic(X, y, w, b), w)[0])


@pytest.mark.parametrize("bias", [-60.0, 60.0, 1e6])
def test_a_large_bias(device, bias):
    X, y, w, b = problem(device, 45, 3)
    for labels in (y, torch.full_like(y, bias > 0)):
        assert_same_step(logistic_cost, torch_logistic, X, labels, w, b.detach().add(bias).requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, torch.float32])
def test_narrow_features_and_views(device, dtype):
    X, y, w, b = problem(device, 60, 20, dtype=torch.float32)
    X = (3 * X).to(dtype)
    for view in (X, X.repeat(1, 2)[:, :20], X.repeat_interleave(2, 1)[:, ::2]):
        assert_same_step(logistic_cost, torch_logistic, view, y > 0, w, b)


@pytest.mark.parametrize("labels", [(), (3,)])
def test_whole_weights_repeat_rows_and_leading_dimensions_flatten(device, labels):
    X, y, w, b = problem(device, 30, 4, *labels)
    counts = torch.randint(0, 4, (30,), device=device)
    expected = torch_logistic(X.repeat_interleave(counts, 0), y.repeat_interleave(counts, 0), w, b)
    assert_near(logistic_cost(X.view(5, 6, 4), y.view(5, 6, *labels), w, b, sample_weight=counts.view(5, 6)), expected)
    assert logistic_cost(X[:0], y[:0], w, b) == logistic_cost(X, y, w, b, sample_weight=0 * counts) == 0


@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse_coo, torch.Tensor.to_sparse_csr])
def test_sparse_labels(device, sparse, small_tiles):
    X, Y, w, b = problem(device, 37, 5, 29)
    assert_same_step(
        lambda X, Y, *rest: logistic_cost(X, sparse(Y), *rest), torch_logistic, X.requires_grad_(), Y, w, b
    )


@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse_coo, torch.Tensor.to_sparse_csr])
@pytest.mark.parametrize("labels", [(), (11,)])
def test_sparse_features(device, sparse, labels, small_tiles):
    X, y, w, b = problem(device, 150, 9, *labels)
    X[torch.rand_like(X) < 0.8] = 0
    assert_same_step(lambda X, *rest: logistic_cost(sparse(X), *rest), torch_logistic, X, y, w, b)
    assert_near(LogisticUnit.from_parameters(w, b)(sparse(X)), X @ w.t() + b)


def test_numpy_and_scipy_inputs():
    X, y, w, _ = (x.detach().numpy() for x in problem("cpu", 20, 4))
    X.flags.writeable = False
    expected = torch_logistic(*map(torch.tensor, (X, y, w)), 0.3)
    for features in (X, X.astype(">f8"), scipy.sparse.coo_array(X), scipy.sparse.csc_matrix(X)):
        assert_near(logistic_cost(features, y, w, 0.3), expected)
    assert_near(logistic_cost(X[::-1], y[::-1], w, 0.3), expected)


@pytest.mark.parametrize("labels", [(), (5,)])
def test_autocast_and_the_default_device(device, labels, small_tiles):
    X, y, w, b = problem(device, 50, 8, *labels, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16), torch.device("meta"):
        assert logistic_cost(X, y, w, 0.5, sample_weight=X[:, 0].abs()).dtype == torch.float32
        cost = logistic_cost(X, y, w, b)
        (gradient,) = torch.autograd.grad(cost, w)
    tolerance, expected = 2e-2 if labels else None, torch_logistic(X, y, w, b)
    assert_near(cost, expected, tolerance)
    assert_near(gradient, torch.autograd.grad(expected, w)[0], tolerance)


def test_the_course_values(data):
    table = np.loadtxt(data / "ex2data1.txt", delimiter=",")
    for start, expected in [
        ((0, 0, 0), (0.693, -0.1, -12.0092, -11.2628)),
        ((-24, 0.2, 0.2), (0.218, 0.043, 2.566, 2.647)),
    ]:
        theta = torch.tensor(start, dtype=torch.float64, requires_grad=True)
        cost = logistic_cost(table[:, :2], table[:, 2], theta[1:], theta[0])
        assert [cost.item(), *torch.autograd.grad(cost, theta)[0].tolist()] == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"y": torch.zeros(4, 1)}, r"y has shape \(4, 1\).*\(4,\)"),
        ({"w": torch.zeros(2)}, r"\(4, 3\).*2 features"),
        ({"b": torch.zeros(4)}, r"b has shape \(4,\)"),
        ({"y": -torch.ones(4)}, r"\[0, 1\]"),
        ({"y": torch.full((4, 2), 2.0), "w": torch.zeros(2, 3)}, r"\[0, 1\]"),
        ({"sample_weight": torch.ones(3)}, r"sample_weight has shape \(3,\)"),
        ({"sample_weight": torch.tensor([1, 1, -1, 1])}, r"sample_weight\[2\] is -1"),
        ({"w": torch.zeros(3, device="meta")}, "w is on meta"),
    ],
)
def test_errors_name_what_was_passed(changes, words):
    with pytest.raises(ValueError, match=words):
        logistic_cost(**{"X": torch.zeros(4, 3), "y": torch.zeros(4), "w": torch.zeros(3)} | changes)


def test_the_unit_is_a_linear_layer():
    linear, unit, X = torch.nn.Linear(4, 3), LogisticUnit(4, 3), torch.randn(2, 5, 4)
    unit.load_state_dict(linear.state_dict())
    for module in (unit, copy.deepcopy(unit), pickle.loads(pickle.dumps(unit))):
        assert torch.equal(module(X), linear(X))
    assert torch.equal(unit.predict(X), (linear(X) > 0).float())
    single = LogisticUnit(4, bias=False)
    assert single(X).shape == (2, 5) and single(X[0, 0]).shape == () and single.bias is None
    assert single.predict(X * torch.nan).isnan().all()
