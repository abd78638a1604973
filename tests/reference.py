"""Independent references, and comparison by relative error."""

import os
import subprocess
import sys
from pathlib import Path

import mpmath
import numpy as np
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from scipy.special import expit

from torch_logcost import ConvergenceWarning, fit
from torch_logcost.training.data.blocks import RowBlocks
from torch_logcost.training.data.centring import centred
from torch_logcost.training.data.collectives import Collectives
from torch_logcost.training.data.response import Response

ROOT = Path(__file__).parents[1]
FLOATS = [torch.float32, torch.float64]


def exact(z, y):
    """Loss, slope and curvature from the textbook formula, with enough digits to outlast its cancellation."""
    with mpmath.workdps(60 + int(abs(z))):
        p, y = 1 / (1 + mpmath.exp(-mpmath.mpf(z))), mpmath.mpf(y)
        return -(y * mpmath.log(p) + (1 - y) * mpmath.log(1 - p)), p - y, p * (1 - p)


def ulps(value, truth, dtype):
    """The error in units of the last place; 0 where the truth is not a normal number."""
    info = torch.finfo(dtype)
    if abs(truth) < info.tiny:
        return 0.0 if abs(value) <= info.tiny else float("inf")
    with mpmath.workdps(40):
        return float(abs(mpmath.mpf(value) - truth) / mpmath.ldexp(info.eps, mpmath.frexp(truth)[1] - 1))


def assert_near(actual, expected, tolerance=None):
    """Within `tolerance` of the largest expected magnitude; by default, a few ulp of `actual`'s dtype."""
    if tolerance is None:
        tolerance = {torch.float64: 1e-13, torch.float32: 4e-6}.get(actual.dtype) or torch.finfo(actual.dtype).eps
    actual, expected = (torch.as_tensor(x, dtype=torch.float64).detach().cpu() for x in (actual, expected))
    assert actual.shape == expected.shape
    if expected.numel():
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def torch_cost(z, y, weight=None, *, reduction="mean", pos_weight=None, mask=None, label_smoothing=0.0):
    """`bce_cost` in float64, from torch's log-sigmoid."""
    z, y = z.double(), y.double() * (1 - label_smoothing) + label_smoothing / 2
    losses = -(y * (1 if pos_weight is None else pos_weight.double()) * F.logsigmoid(z) + (1 - y) * F.logsigmoid(-z))
    kept = torch.ones_like(z) if mask is None else mask.expand(z.shape).double()
    losses = losses * (1 if weight is None else weight) * kept
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / kept.sum().clamp(min=1)}[reduction]


def torch_logistic(X, y, w, b=None, *, sample_weight=None):
    z = X.double() @ w.double().t() + (0 if b is None else b)
    if sample_weight is not None:
        sample_weight = (sample_weight.double() / sample_weight.double().mean()).reshape(-1, *[1] * (w.dim() - 1))
    return torch_cost(z, y, sample_weight)


def assert_same_step(ours, theirs, *arguments, upstream=1.0, tolerance=None, **options):
    """The two functions agree in value, and in the gradient of every argument that requires one."""
    leaves = [x for x in (*arguments, *options.values()) if isinstance(x, torch.Tensor) and x.requires_grad]
    value, expected = ours(*arguments, **options), theirs(*arguments, **options)
    assert_near(value, expected, tolerance)
    if leaves:
        upstream = torch.as_tensor(upstream, device=value.device).expand(value.shape)
        pairs = (torch.autograd.grad(out, leaves, upstream.to(out.dtype)) for out in (value, expected))
        for gradient, wanted in zip(*pairs, strict=True):
            assert_near(gradient, wanted, tolerance if gradient.element_size() >= 4 else None)


def newton(X, y, l2=0.0, weight=None, bias=True, offset=0.0):
    """(w, b, cost) by damped Newton steps on standardised columns, in NumPy."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    weight = np.full(len(y), 1 / len(y)) if weight is None else weight / weight.sum()
    mean = X.mean(0) * bias
    scale = np.sqrt(((X - mean) ** 2).mean(0))
    A = np.column_stack([(X - mean) / scale, *[np.ones(len(y))] * bias])
    penalty = np.append(l2 / scale**2, [0.0] * bias)

    def cost(theta):
        z = A @ theta + offset
        return weight @ (y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)) + penalty @ theta**2 / 2

    theta = np.zeros(A.shape[1])
    for _ in range(100):
        p = np.exp(-np.logaddexp(0, -A @ theta - offset))
        hessian = A.T @ (A * (weight * p * (1 - p))[:, None]) + np.diag(penalty)
        step = np.linalg.solve(hessian, A.T @ (weight * (p - y)) + penalty * theta)
        while cost(theta - step) > cost(theta) + 1e-14:
            step /= 2
        theta -= step
        if np.abs(step).max() < 1e-11:
            break
    w = theta[: X.shape[1]] / scale
    return w, theta[-1] - w @ mean if bias else 0.0, cost(theta)


def run_python(*arguments, check=True, **options):
    options["env"] = options.get("env", os.environ) | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=1800, **options
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def labels(logits, random):
    return random.random(len(logits)) < expit(logits)


def base_data(rows=2000, intercept=-0.5):
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, 2))
    return X, labels(X @ [1, -1] + intercept, random)


def coefficients(result):
    return [value for parameter in result.unit.parameters() for value in parameter.flatten().tolist()]


def ends_as(status, *arguments, match=None, **options):
    with pytest.warns(ConvergenceWarning, match=match or status):
        result = fit(*arguments, **options)
    assert result.status == status
    assert np.isfinite([*coefficients(result), *result.history]).all()
    return result


def dataset(X, y, weight=None, device="cpu"):
    """As `fit` prepares it."""
    blocks = RowBlocks(X, torch.device(device))
    return centred(blocks, Response(y, weight, blocks), Collectives(None, blocks.device), has_bias=True)


def correlated(m, n, dtype="f8", spread=2):
    random = np.random.default_rng(0)
    X = random.standard_normal((m, n))
    for j in range(1, n):
        X[:, j] = 0.9 * X[:, j - 1] + 0.436 * X[:, j]
    logits = X @ random.standard_normal(n)
    return X.astype(dtype), labels(spread * logits / logits.std(), random)


def words(m, n):
    random, frequency = np.random.default_rng(0), 1 / (np.arange(n) + 10)
    chosen = random.choice(n, 40 * m, p=frequency / frequency.sum())
    X = scipy.sparse.csr_array((np.full(40 * m, 40**-0.5), chosen, 40 * np.arange(m + 1)), (m, n))
    return X, labels(2 * X @ random.standard_normal(n), random)
