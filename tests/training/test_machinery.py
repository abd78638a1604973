"""The parts that make `fit` fast. Budgets count reads of X, not time."""

import numpy as np
import pytest
import scipy.sparse
import torch
from reference import assert_near, base_data, correlated, dataset, labels, newton, words
from scipy.special import expit

from torch_logcost import fit, fit_path, kernels
from torch_logcost.training.curvature.conjugate_gradient import conjugate_gradient
from torch_logcost.training.curvature.gram import Gram
from torch_logcost.training.curvature.hessian import Hessian
from torch_logcost.training.curvature.kernel_matrix import KernelMatrix
from torch_logcost.training.curvature.sample import Sample
from torch_logcost.training.curvature.submatrices import Submatrices
from torch_logcost.training.objective import Point
from torch_logcost.training.penalties import Penalty
from torch_logcost.training.steps.lbfgs import Memory
from torch_logcost.training.steps.line_search import ARMIJO, NEWTON_WOLFE, WOLFE, line_search

both_forms = pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])


class Counting:
    """A back end that counts the rows of X that go through products, and those that go into Gram matrices."""

    def __init__(self, backend, shape):
        self.backend, self.shape, self.reads, self.gram_reads = backend, shape, 0, 0

    def __getattr__(self, name):
        def counted(X, *rest):
            if name == "gram":
                X = list(X)
                self.gram_reads += sum(len(rows) for rows, _ in X) / max(self.shape)
            elif "gram" in name:
                self.gram_reads += X.shape[0] / max(self.shape)
            elif X.shape[1] == self.shape[1]:
                self.reads += X.shape[0] / self.shape[0]
            elif X.layout != torch.strided:  # transposed
                self.reads += 1
            return getattr(self.backend, name)(X, *rest)

        return counted if name.endswith(("linear", "product", "gram")) else getattr(self.backend, name)


def one_hot(levels, first=1, one_class=-1):
    random, code = np.random.default_rng(0), np.arange(60 * levels) % levels
    x = random.standard_normal((len(code), 1))
    X = scipy.sparse.hstack([scipy.sparse.eye_array(levels, format="csr")[code][:, first:], x], "csr")
    return X, labels(x[:, 0], random) | (code == one_class)


def with_outlier():
    X, y = base_data(40_000)
    X[0, 0], y[0] = 1e12, 1
    return X, y


# The problem, the options, and the most reads of X and of its rows for Gram matrices.
BUDGETS = {
    "small": (lambda: correlated(2000, 15), {}, 12, 2),
    "tall, float32": (lambda: correlated(100_000, 30, "f4"), {}, 10, 0.2),
    "very tall": (lambda: correlated(400_000, 24, "f4"), {}, 7.6, 0.1),
    "a lasso path": (lambda: correlated(5000, 60), {"l2s": 0, "l1s": np.logspace(-1, -4, 20)}, 190, 14),
    "tall, float64": (lambda: correlated(100_000, 30), {}, 12, 0.2),
    "many columns": (lambda: correlated(12_000, 200), {}, 20, 0.8),
    "rare events": (lambda: base_data(100_000, -9.5), {}, 18, 0.3),
    "descent": (lambda: correlated(20_000, 30), {"solver": "gd"}, 23, 0.2),
    "a path": (lambda: correlated(5000, 60), {"l2s": np.logspace(0, -5, 20)}, 110, 11),
    "an outlier": (with_outlier, {}, 115, 2),
    "wide": (lambda: correlated(300, 9000), {"l2": 0.01}, 9, 1.1),
    "wide text": (lambda: words(2000, 20_000), {"l2": 1 / 60_000}, 110, 0),
    "tall text": (lambda: words(20_000, 9000), {"l2": 1 / 20_000}, 19, 0),
    "one-hot": (lambda: one_hot(300), {}, 20, 3.5),
    "all levels": (lambda: one_hot(300, first=0), {}, 20, 3.5),
    "a level of one class": (lambda: one_hot(300, one_class=5), {}, 40, 5),
    "a baseline of one class": (lambda: one_hot(300, one_class=0), {}, 56, 6),
}


@pytest.mark.filterwarnings("ignore:The fit ended as 'separated'")
@pytest.mark.parametrize("kind", BUDGETS)
def test_budgets(monkeypatch, kind):
    make, options, reads, gram_reads = BUDGETS[kind]
    X, y = make()
    counting = Counting(kernels.backend_for(torch.ones(1)), X.shape)
    monkeypatch.setitem(kernels._chosen, "cpu", counting)
    (fit_path if "l2s" in options else fit)(X, y, **options)
    assert 2 < counting.reads <= reads and counting.gram_reads <= gram_reads


@pytest.mark.parametrize("problem", [lambda: correlated(20_000, 40), lambda: words(9000, 8500)])
def test_tol_bounds_the_height_and_a_loose_one_saves_steps(problem):
    X, y = problem()
    results = {tol: fit(X, y, l2=1e-4, tol=tol) for tol in (1e-3, 1e-8, 1e-16)}
    assert results[1e-3].iterations < results[1e-8].iterations < results[1e-16].iterations
    assert all(result.cost <= results[1e-16].cost * (1 + tol) for tol, result in results.items())
    assert fit(X, y, l2=1e-4, tol=0).cost == pytest.approx(results[1e-16].cost, rel=1e-15)


def test_a_path_starts_each_penalty_where_the_last_ended():
    X, y = base_data()
    strong, weak = fit_path(X, y, [0.02, 0.01])
    assert weak.history[0] == pytest.approx(strong.cost - 0.005 * strong.unit.weight.square().sum().item(), rel=1e-12)


@pytest.mark.parametrize("bias", [True, False])
@both_forms
def test_wide_fits_with_weights_along_a_path(device, form, bias):
    X, y = correlated(80, 9000)
    X, weight = X * (np.abs(X) > 1) + (np.arange(9000) < 3), np.arange(80) % 4
    basis = np.linalg.svd(X, full_matrices=False)[2]
    for result in fit_path(form(X), y, [1, 0.01], sample_weight=weight, bias=bias, device=device):
        w, b, cost = newton(X @ basis.T, y, result.l2, weight, bias)
        assert result.cost == pytest.approx(cost, rel=1e-11) and len(result.history) > 5
        assert_near(result.unit(X), X @ basis.T @ w + b, 1e-7)


@both_forms
def test_products_with_the_kernel_matrix(form):
    random = np.random.default_rng(0)
    X = random.standard_normal((40, 700)) * (random.random((40, 700)) < 0.05) + 3 * (np.arange(700) < 2)
    data, alpha = dataset(form(X), np.arange(40) % 2), random.standard_normal(40)
    kernel, shifted = KernelMatrix(data), X - data.design.shift
    assert_near(kernel.times(alpha, exact=True), shifted @ shifted.T @ alpha, 1e-13)
    for _ in range(2):
        assert_near(kernel.times(alpha), shifted @ shifted.T @ alpha, 1e-6 if kernel.is_rough else 1e-13)
        kernel.expect_many_products()


def exact_hessian(data, X, theta):
    A = np.column_stack([X - data.design.shift, np.ones(len(X))])
    shares = data.response.shares(slice(0, len(X))).cpu().numpy()
    return A.T @ (A * (shares * expit(A @ theta) * expit(-A @ theta))[:, None])


@pytest.mark.parametrize("by_importance", [False, True])
def test_a_sample_is_small_and_stands_for_all_rows(by_importance):
    X, y = base_data(200_000)
    X[::2, 1] *= 3  # a period that every second row would miss
    data, theta = dataset(X, y, 1 + np.arange(len(y)) % 3), np.array([1, -0.5, 0.2])
    sample = Sample(data, 4000, theta if by_importance else None)
    assert 3900 < sum(len(chunk.weights) for chunk in sample) < 4100
    assert sum(float(chunk.weights.sum()) for chunk in sample) == pytest.approx(1, rel=0.05)
    found, expected = Hessian.at(sample, theta).moment(squared=True), exact_hessian(data, X, theta).diagonal()
    assert found == pytest.approx(expected, rel=0.08)
    assert Sample(data, 100_000).is_whole


def test_sampling_by_importance_finds_a_column_of_one_row():
    X, y = base_data(200_000)
    X[:, 1] = 1e-9 * (np.arange(len(y)) == 123_456)
    data = dataset(X, y)
    found = Hessian.at(Sample(data, 2000, np.zeros(3)), np.zeros(3)).moment(squared=True)
    assert found[1] == pytest.approx(0.25 * 1e-18 / len(y), rel=0.01, abs=0)


@pytest.mark.parametrize(("single", "tolerance"), [(False, 1e-10), (True, 1e-3)])
@both_forms
def test_the_gram_matrix_and_the_products_agree_with_numpy(device, form, single, tolerance):
    X, y = correlated(700, 37)
    X = X * (np.abs(X) > 0.3) * np.logspace(-3, 3, 37) + 5 * (np.arange(37) == 20)
    data, free = dataset(form(X), y, np.arange(700) % 3, device), np.delete(np.arange(38), 4)
    theta, vector = np.random.default_rng(0).standard_normal((2, 38)) / np.sqrt(37 * data.mean_square)
    hessian, expected = Hessian.at(Sample(data), theta), exact_hessian(data, X, theta)
    assert hessian.times(vector) == pytest.approx(expected @ vector, rel=1e-9)
    gram, penalised = Gram(hessian, free, single), (expected + np.diag([0.01] * 37 + [0]))[free][:, free]
    assert gram.diagonal() == pytest.approx(expected.diagonal()[free], rel=tolerance)
    solved = gram.factor(Penalty(0.01)).solve(np.insert(penalised @ vector[free], 4, 7.0))
    assert_near(
        solved * np.sqrt(data.mean_square), vector * np.sqrt(data.mean_square) * (np.arange(38) != 4), tolerance
    )


@pytest.mark.parametrize("closeness", [1e-3, 1e-6, 1e-9])
@both_forms
def test_the_factor_resolves_what_the_gram_matrix_alone_cannot(form, closeness):
    X, y = correlated(500, 12)
    X[:, 1:11] = X[:, :1] + closeness * X[:, 1:11]
    data, theta = dataset(form(X), y), np.zeros(13)
    factor = Gram(Hessian.at(Sample(data), theta), np.arange(13), single=True).factor(Penalty())
    whitened = factor.whiten(torch.tensor(np.column_stack([X - data.design.shift, np.ones(500)]))).double()
    assert_near(whitened.T @ whitened / 2000, np.eye(13), 1e-4)


@pytest.mark.parametrize(("single", "tolerance"), [(False, 1e-10), (True, 2e-3)])
def test_one_factor_solves_on_the_supports_near_its_own(monkeypatch, single, tolerance):
    X, y = correlated(900, 260)
    data, random, factors, cholesky = dataset(X, y), np.random.default_rng(0), [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda matrix: factors.append(len(matrix)) or cholesky(matrix))
    system = Submatrices(Gram(Hessian.at(Sample(data), np.zeros(261)), np.arange(261), single), Penalty())
    matrix = exact_hessian(data, X, np.zeros(261)) / np.outer(system.scale, system.scale)
    for flipped in ([], [3], [250], [3, 250, 7, 251], [], range(190, 215), range(150, 261)):
        support = (np.arange(261) < 200) ^ np.isin(np.arange(261), flipped)
        expected = 1e-60 * random.standard_normal(261) * support
        found = system.solve(support, matrix @ expected * support)
        assert_near(found, expected, tolerance)
        assert not found[~support].any()
    assert factors == [200, 211]
    assert system.serves(Penalty(l1=0.3)) and not system.serves(Penalty(0.1))


def test_conjugate_gradients_end_at_the_solution():
    X, y = correlated(300, 8)
    data, theta, gradient = dataset(X, y), np.zeros(9), np.arange(9.0)
    iterates = conjugate_gradient(Hessian.at(Sample(data), theta), Penalty(0.1), np.copy, gradient)
    last = [next(iterates) for _ in range(12)][-1]
    assert_near(last.step, np.linalg.solve(exact_hessian(data, X, theta) + np.diag([0.1] * 8 + [0]), -gradient), 1e-9)


@pytest.mark.parametrize("n", [6, 3000])
def test_the_memory_gives_the_bfgs_direction_of_its_latest_pairs(n):
    random, memory = np.random.default_rng(0), Memory(3)
    curvatures, inverse, thetas = random.uniform(1, 9, n), random.uniform(1, 2, n), random.standard_normal((7, n))
    for count, theta in enumerate(thetas):
        direction = memory.direction(Point(theta, 0, curvatures * theta), -inverse * curvatures * theta)
        steps = np.diff(thetas[: count + 1], axis=0)[-3:]
        rate = steps[-1] ** 2 @ curvatures / ((curvatures * steps[-1]) ** 2 @ inverse) if count else 1

        def apply(vector, steps, rate=rate):
            if not len(steps):
                return rate * inverse * vector
            s, y = steps[-1], curvatures * steps[-1]
            inner = apply(vector - y * (s @ vector) / (s @ y), steps[:-1])
            return inner + s * (s @ vector - y @ inner) / (s @ y)

        assert_near(direction, -apply(curvatures * theta, steps), 1e-10)


def searched(cost, slope, start, direction, **options):
    trials = []

    def evaluate(theta):
        trials.append(theta[0])
        return Point(theta, cost(theta[0]), np.array([slope(theta[0])]))

    found = line_search(evaluate, evaluate(np.array([start])), np.array([direction]), **options)
    return found and found.theta[0], len(trials) - 1


@pytest.mark.parametrize("direction", [1e-6, 0.1, 3, 50, 1e9])
def test_the_line_search_lengthens_and_shortens(direction):
    def cost(x):
        return np.logaddexp(x - 3, 3 - x)

    x, trials = searched(cost, lambda x: np.tanh(x - 3), 0.0, direction)
    assert cost(x) <= cost(0) + ARMIJO * x * np.tanh(-3) and np.tanh(x - 3) >= WOLFE * np.tanh(-3)
    assert trials == 1 if direction == 3 else trials <= 13


def test_the_line_search_where_the_cost_says_nothing():
    assert searched(lambda x: 1 + 1e-13 * (x > 0), lambda x: 1e-20 * (x - 1), 0.0, 1.0) == (1, 1)
    assert searched(lambda x: 1 + x, lambda x: 1, 0.0, 1.0) == (None, 0)
    assert searched(lambda x: np.nan if x > 2 else (x - 1) ** 2, lambda x: 2 * x - 2, 0.0, 4.0)[0] == pytest.approx(0.4)
    assert searched(lambda x: 1 + np.exp(-x), lambda x: -np.exp(-x), 9.0, 1.0, wolfe=NEWTON_WOLFE)[0] == 13
