"""The numerical promises, on every back end."""

import math

import mpmath
import pytest
import torch
import torch.nn.functional as F
from conftest import INTERPRETED
from hypothesis import given
from hypothesis import strategies as st
from reference import FLOATS, assert_near, exact, ulps

from torch_logcost import BCECost, bce_cost, log_loss

INF, NAN = math.inf, math.nan
LOGITS = st.lists(st.floats(-700, 700, width=32) | st.floats(-20, 20, width=32), min_size=1, max_size=20)


def derivatives(z, y):
    """Loss and slope from the kernel, and curvature from double backward."""
    z = z.clone().requires_grad_()
    losses = bce_cost(z, y, reduction="none")
    (slopes,) = torch.autograd.grad(bce_cost(z, y, reduction="sum"), z)
    (traced,) = torch.autograd.grad(losses.sum(), z, create_graph=True)
    return losses, slopes, torch.autograd.grad(traced.sum(), z)[0]


def assert_within_promise(z, label):
    found = derivatives(z, torch.full_like(z, label))
    for logit, *values in zip(z.tolist(), *(column.tolist() for column in found), strict=True):
        for value, truth, allowed in zip(values, exact(logit, label), (4, 4, 8), strict=True):
            assert ulps(value, truth, z.dtype) <= allowed, (logit, value)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("label", [0, 1])
def test_ulps_along_the_whole_line(device, dtype, label):
    edge = -math.log(torch.finfo(dtype).tiny)
    uniform = torch.rand(300, dtype=dtype)
    z = torch.cat([uniform * 3, uniform * 40, uniform * edge, edge + uniform[:30] - 0.5, 10 ** (-30 * uniform[:50])])
    assert_within_promise(torch.cat([z, -z, z[:1] * 0]).to(device), label)


@given(LOGITS, st.sampled_from([0, 1]), st.sampled_from(FLOATS))
def test_ulps_on_generated_logits(device, logits, label, dtype):
    assert_within_promise(torch.tensor(logits, dtype=dtype, device=device), label)


@given(LOGITS, st.floats(0, 1, width=32), st.sampled_from(FLOATS))
def test_soft_labels(device, logits, label, dtype):
    z = torch.tensor(logits, dtype=dtype, device=device)
    losses, slopes, _ = derivatives(z, torch.full_like(z, label))
    info = torch.finfo(dtype)
    for logit, loss, slope in zip(logits, losses.tolist(), slopes.tolist(), strict=True):
        true_loss, true_slope, _ = exact(logit, label)
        assert abs(loss - true_loss) <= 4 * info.eps * true_loss + info.tiny
        # Near σ(z) = y the slope is a difference, known only as well as its terms are.
        assert abs(slope - true_slope) <= 4 * info.eps * (abs(true_slope) + min(label, 1 - label)) + info.tiny


@pytest.mark.parametrize(
    ("z", "y", "dtype", "loss", "slope", "curvature"),
    [
        (-15, 0, torch.float32, 3.0590227e-7, 3.0590223e-7, 3.0590213e-7),
        (-40, 0, torch.float64, 4.2483543e-18, 4.2483543e-18, 4.2483543e-18),
        (17, 1, torch.float32, 4.1399376e-8, -4.1399375e-8, 4.1399374e-8),
        (17, 0, torch.float32, 17, 0.99999996, 4.1399374e-8),
        (0, 1, torch.float32, 0.69314718, -0.5, 0.25),
        (INF, 1, torch.float32, 0, 0, 0),
        (-INF, 0, torch.float64, 0, 0, 0),
        (INF, 0, torch.float64, INF, 1, 0),
        (-INF, 0.9, torch.float32, INF, -0.9, 0),
        (3e38, 0, torch.float32, 3e38, 1, 0),
        (NAN, 1, torch.float32, NAN, NAN, NAN),
        (NAN, 0, torch.float64, NAN, NAN, NAN),
        (1, NAN, torch.float32, NAN, NAN, NAN),
    ],
)
def test_known_values(device, z, y, dtype, loss, slope, curvature):
    found = derivatives(*(torch.tensor([x], dtype=dtype, device=device) for x in (z, y)))
    assert [x.item() for x in found] == pytest.approx([loss, slope, curvature], rel=3e-7, abs=0, nan_ok=True)


@given(LOGITS, st.integers(0, 64))
def test_loss_is_not_negative_and_is_symmetric(device, logits, sixty_fourths):
    z = torch.tensor(logits, device=device)
    y = torch.full_like(z, sixty_fourths / 64)
    losses = bce_cost(z, y, reduction="none")
    assert (losses >= 0).all()
    assert torch.equal(losses, bce_cost(-z, 1 - y, reduction="none"))


@given(st.lists(st.tuples(st.floats(-8, 8), st.floats(0, 1)), min_size=1, max_size=20))
def test_agrees_with_the_loss_on_probabilities(device, pairs):
    z, y = torch.tensor(pairs, dtype=torch.float64, device=device).T
    expected = F.binary_cross_entropy(z.sigmoid(), y, reduction="none")
    assert_near(bce_cost(z, y, reduction="none"), expected, 1e-11)
    assert_near(BCECost.apply(z, y), expected.mean(), 1e-11)
    assert_near(log_loss(z.sigmoid(), y), expected, 1e-11)


@pytest.mark.slow
@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
def test_a_long_mean_is_as_accurate_as_a_short_one(device):
    z = torch.linspace(-3, 4, 10, device=device)
    truth = sum(exact(logit, 1)[0] for logit in z.tolist()) / 10
    for repeats in (1, 10**7):
        logits = z.repeat(repeats)
        assert ulps(bce_cost(logits, z.new_ones(()).expand(len(logits))).item(), truth, torch.float32) <= 4


@pytest.mark.parametrize("dtype", FLOATS)
def test_log_loss_is_within_four_ulp(device, dtype):
    uniform = torch.rand(100, dtype=dtype)
    p = torch.cat(
        [uniform, 1 - 1e-6 * uniform - 1e-7, torch.finfo(dtype).tiny ** (1.04 * uniform), 0.5 + uniform[:1] * 0]
    )
    p = p.to(device).requires_grad_()
    for y in (0, 1):
        losses = log_loss(p, y)
        slopes = torch.autograd.grad(losses.sum(), p)[0]
        for x, loss, slope in zip(p.tolist(), losses.tolist(), slopes.tolist(), strict=True):
            with mpmath.workdps(40):
                truths = (-mpmath.log(x), -1 / mpmath.mpf(x)) if y else (-mpmath.log1p(-x), 1 / (1 - mpmath.mpf(x)))
            assert ulps(loss, truths[0], dtype) <= 4
            assert abs(truths[1]) > torch.finfo(dtype).max or ulps(slope, truths[1], dtype) <= 4


def test_log_loss_differentiates_twice():
    p, y = torch.tensor([[0.1, 0.5, 0.8], [0.3, 0.6, 0.9]], dtype=torch.float64).requires_grad_()
    for inputs in ((p, y), (p, y.detach())):
        assert torch.autograd.gradcheck(log_loss, inputs) and torch.autograd.gradgradcheck(log_loss, inputs)


def test_log_loss_has_no_clamp_and_takes_limits(device):
    p = torch.tensor([0, 1, 0, 1, 1e-300, 1e-300], dtype=torch.float64, device=device, requires_grad=True)
    y = torch.tensor([0, 1, 1, 0, 1, 0], device=device)
    losses = log_loss(p, y)
    assert losses.tolist() == pytest.approx([0, 0, INF, INF, 300 * math.log(10), 1e-300], rel=1e-15, abs=0)
    assert torch.autograd.grad(losses.sum(), p)[0].tolist() == pytest.approx([1, -1, -INF, INF, -1e300, 1])
    assert torch.func.grad(lambda p: log_loss(p, y).sum())(p).tolist() == pytest.approx([1, -1, -INF, INF, -1e300, 1])
    assert log_loss(0.5, y).device == y.device
    assert log_loss(0.5, 1).item() == math.log(2)


@pytest.mark.parametrize(("p", "y", "name"), [(1.5, 1, "probability"), (-0.1, 0, "probability"), (0.5, -1, "target")])
def test_log_loss_refuses_values_out_of_range(p, y, name):
    with pytest.raises(ValueError, match=rf"{name} must lie in \[0, 1\]"):
        log_loss(torch.tensor([p]), y)
