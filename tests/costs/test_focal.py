"""The focal loss, on every back end."""

import itertools
import math

import mpmath
import pytest
import torch
from reference import FLOATS, assert_near, assert_same_step, exact, torch_cost
from torch import func
from torch.autograd import gradcheck, gradgradcheck

from torch_logcost import bce_cost, focal_loss


def textbook(z, y, alpha=0.25, gamma=2.0, reduction="none", mask=None):
    z, y = z.double(), y.double()
    missed = y * torch.sigmoid(-z) + (1 - y) * torch.sigmoid(z)
    balance = alpha * y + (1 - alpha) * (1 - y) if alpha >= 0 else 1
    return torch_cost(z, y, balance * missed**gamma, reduction=reduction, mask=mask)


def exact_focal(z, y, gamma):
    loss, slope, curvature = exact(z, y)
    with mpmath.workdps(60):
        balance, missed = 0.25 if y else 0.75, abs(slope)
        return balance * missed**gamma * loss, balance * missed**gamma * (
            slope + gamma * loss * (1 - 2 * y) * curvature / missed
        )


@pytest.mark.parametrize("gamma", [0, 0.1, 0.5, 1, 1.3, 2, 4.7, 20])
@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_relative_error_from_tail_to_tail(device, gamma, dtype, allowed):
    edge = 88 / (1 + gamma)
    z = torch.cat([torch.rand(40) * edge, torch.rand(10) * 3, torch.tensor([0, 15, 18, 60, 200])]).to(device, dtype)
    z = torch.cat([z, -z]).requires_grad_()
    for y in (0, 1):
        losses = focal_loss(z, y, gamma=gamma)
        (slopes,) = torch.autograd.grad(losses.sum(), z)
        traced = func.grad(lambda z, y=y: focal_loss(z, y, gamma=gamma, reduction="sum"))(z)
        for logit, *found in zip(z.tolist(), losses.tolist(), slopes.tolist(), traced.tolist(), strict=True):
            loss, slope = exact_focal(logit, y, gamma)
            for value, truth in zip(found, (loss, slope, slope), strict=True):
                assert abs(value - truth) <= allowed * abs(truth) + 4 * torch.finfo(dtype).tiny, (logit, y)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("gamma", [0.5, 2, 5])
def test_the_gradient_is_finite_for_every_finite_logit(device, dtype, gamma):
    sizes = [*range(0, 120), 700, 708.5, 740, 746, 1e30, torch.finfo(dtype).max]
    z = torch.tensor([*sizes, *(-size for size in sizes)], dtype=dtype, device=device, requires_grad=True)
    for y, alpha in itertools.product([0, 1, 0.3], [0, 0.25]):

        def cost(z, y=y, alpha=alpha):
            return focal_loss(z, y, alpha, gamma).sum()

        assert torch.autograd.grad(cost(z), z)[0].isfinite().all() and func.grad(cost)(z).isfinite().all()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2), (-1, 1.5), (0.9, 0), (-1, 0)])
def test_soft_targets_masks_and_layouts(device, reduction, alpha, gamma):
    z, y = 3 * torch.randn(70, 33, device=device), torch.rand(70, 33, device=device)
    options = {"alpha": alpha, "gamma": gamma, "reduction": reduction, "upstream": -2.0}
    assert_same_step(focal_loss, textbook, z.requires_grad_(), y, **options)
    assert_same_step(focal_loss, textbook, z, y.clone().requires_grad_(), **options)
    if gamma == 2:
        assert_same_step(focal_loss, textbook, z.T, y.T > 0.5, mask=y[:, 0] > 0.3, **options)
        assert_same_step(focal_loss, textbook, z.detach().bfloat16().requires_grad_(), y, **options)


def test_with_no_focus_and_no_balance_it_is_the_plain_loss(device):
    z, y = torch.randn(2, 50, device=device)
    assert torch.equal(focal_loss(z, y > 0, -1, 0), bce_cost(z, y > 0, reduction="none"))


def test_junk_under_the_mask_and_infinite_logits(device):
    z = torch.tensor([math.nan, math.inf, -math.inf, math.inf], device=device, requires_grad=True)
    y = torch.tensor([-100, 1, 0, 0], device=device)
    losses = focal_loss(z, y, gamma=0.5, mask=y >= 0)
    assert losses.tolist() == [0, 0, 0, math.inf]
    assert torch.autograd.grad(losses.sum(), z)[0].tolist() == [0, 0, 0, 0.75]


@pytest.mark.parametrize("gamma", [0.5, 2])
def test_every_way_to_differentiate(gamma):
    z = torch.tensor([0.0, 2.5, -1.0], dtype=torch.float64, requires_grad=True)
    y = torch.tensor([0.2, 0.9, 0.5], dtype=torch.float64, requires_grad=True)
    for cost, inputs in [
        (lambda z: focal_loss(z, y.detach() > 0.3, 0.25, gamma), z),
        (focal_loss, (z, y, 0.25, gamma)),
    ]:
        assert gradcheck(cost, inputs, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(cost, inputs, check_fwd_over_rev=True)
    for repeats in (1, 2**13):
        torch.compiler.reset()
        compiled = torch.compile(focal_loss, fullgraph=True, backend="aot_eager")
        assert_same_step(
            compiled, textbook, z.detach().repeat(repeats).requires_grad_(), y.detach().repeat(repeats), 0.25, gamma
        )
    assert_near(func.vmap(focal_loss)(z, y), textbook(z, y))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"alpha": 1.5}, "alpha.*1.5"),
        ({"alpha": math.nan}, "alpha.*nan"),
        ({"gamma": -1}, "gamma.*-1"),
        ({"reduction": "max"}, "'max'"),
        ({"target": torch.tensor([0.0, 2])}, r"target\[1\] is 2"),
        ({"target": torch.tensor([0.0, 2], requires_grad=True)}, r"target\[1\] is 2"),
    ],
)
def test_errors_name_what_was_passed(changes, words):
    with pytest.raises(ValueError, match=words):
        focal_loss(**{"input": torch.zeros(2), "target": torch.zeros(2)} | changes)


@pytest.mark.parametrize("gamma", [0.5, 2, 20])
def test_the_second_derivative_on_easy_examples(gamma):
    z = torch.tensor([-80.0, -60, -30, -6, 1])
    found = torch.autograd.functional.hessian(lambda z: focal_loss(z, 0, gamma=gamma).sum(), z)
    assert_near(found, func.hessian(lambda z: textbook(z, torch.zeros(5), gamma=gamma).sum())(z.double()), 1e-5)
