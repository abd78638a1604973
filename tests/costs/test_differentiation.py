"""Every way to differentiate gives the true derivative, at z = 0 too."""

import pytest
import torch
from reference import assert_near
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from torch_logcost import BCECost, BCECostLoss, LogisticUnit, bce_cost, logistic_cost

# Each cost below is the mean loss of these logits, with y = 1.
Z = torch.tensor([0.0, 17.0, -2.0], dtype=torch.float64)
ONES, EYE = torch.ones_like(Z), torch.eye(3, dtype=torch.float64)
COST = torch.logaddexp(-Z, 0 * Z).mean()
GRADIENT = -torch.sigmoid(-Z) / 3
HESSIAN = torch.diag(Z.sigmoid() * (-Z).sigmoid() / 3)
LOSS, UNIT = BCECostLoss(), LogisticUnit(3, bias=False).double()
COSTS = {
    "bce_cost": lambda z: bce_cost(z, ONES),
    "options": lambda z: bce_cost(z, ONES, ONES / 2, pos_weight=2.0, mask=ONES > 0),
    "loss module": lambda z: LOSS(z, ONES),
    "logistic_cost": lambda z: logistic_cost(EYE, ONES, z, 0.0),
    "in X": lambda z: logistic_cost(z[:, None], ONES, ONES[:1], sample_weight=ONES),
    "many labels": lambda z: logistic_cost(EYE[:1, :1], ONES[None], z[:, None]),
    "unit": lambda z: func.functional_call(UNIT, {"weight": z}, (EYE, ONES)),
}
every_cost = pytest.mark.parametrize("cost", COSTS.values(), ids=COSTS)


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)


def reverse_gradient(cost):
    z = Z.clone().requires_grad_()
    return torch.autograd.grad(cost(z), z)[0]


@every_cost
def test_eager_modes(cost):
    assert_exact(reverse_gradient(cost), GRADIENT)
    for reentrant in (False, True):
        z = Z.clone().requires_grad_()
        checkpoint(cost, z, use_reentrant=reentrant).backward()
        assert_exact(z.grad, GRADIENT)
    for vectorize in (False, True):
        assert_exact(torch.autograd.functional.hessian(cost, Z, vectorize=vectorize), HESSIAN)
        assert_exact(torch.autograd.functional.jacobian(cost, Z, vectorize=vectorize), GRADIENT)
    with forward_ad.dual_level():
        assert_exact(forward_ad.unpack_dual(cost(forward_ad.make_dual(Z, EYE[0]))).tangent, GRADIENT[0])
    with torch.inference_mode():
        assert_exact(cost(Z.clone()), COST)


@every_cost
def test_function_transforms(cost):
    assert_exact(func.grad(cost)(Z), GRADIENT)
    assert_exact(func.jvp(cost, (Z,), (ONES,))[1], GRADIENT.sum())
    assert_exact(func.vmap(func.grad(cost))(Z.expand(2, 3)), GRADIENT.expand(2, 3))
    assert_exact(func.hessian(cost)(Z), HESSIAN)
    assert_exact(func.jacfwd(func.jacfwd(cost))(Z), HESSIAN)


@every_cost
def test_compiled_alone_and_around_transforms(cost):
    def compiled(function):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    assert_exact(reverse_gradient(compiled(cost)), GRADIENT)
    assert_exact(compiled(func.grad(cost))(Z), GRADIENT)
    assert_exact(compiled(func.hessian(cost))(Z), HESSIAN)


@pytest.mark.slow
def test_inductor_with_changing_sizes():
    compiled = torch.compile(bce_cost, fullgraph=True, dynamic=True)
    for k in (1, 5, 2**14):
        assert_exact(reverse_gradient(lambda z, k=k: compiled(z.repeat(k), ONES.repeat(k))), GRADIENT)
        assert compiled(Z.repeat(k), -ONES.repeat(k)).isnan()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_large_inputs_under_the_compiler(reduction):
    def cost(z):
        logits = z.repeat(2**13, 1).T
        losses = bce_cost(logits, torch.ones_like(logits), ONES[:, None], mask=ONES[:1] > 0, reduction=reduction)
        return losses if reduction == "mean" else losses.sum() / logits.numel()

    def compiled(function, backend="aot_eager"):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend=backend)

    assert_exact(reverse_gradient(compiled(cost)), GRADIENT)
    assert_exact(compiled(func.grad(cost))(Z), GRADIENT)
    assert_exact(compiled(lambda z: func.jvp(cost, (z,), (ONES,))[1])(Z), GRADIENT.sum())
    assert_exact(torch.autograd.functional.hessian(compiled(cost, "eager"), Z), HESSIAN)


@pytest.mark.parametrize("cost", [*COSTS.values(), lambda z: BCECost.apply(z, ONES)], ids=[*COSTS, "apply"])
def test_export(cost):
    class Model(torch.nn.Module):
        def forward(self, z):
            return cost(z)

    exported = torch.export.export(Model(), (Z + 1,)).module()
    assert_exact(reverse_gradient(exported), GRADIENT)


def test_meta_tensors():
    unit = LogisticUnit(3, 2, device="meta")
    X, y = torch.empty(5, 3, device="meta"), torch.empty(5, 2, device="meta")
    (unit.cost(X, y) + bce_cost(unit(X), y)).backward()
    assert unit.weight.grad.shape == (2, 3)


def test_a_direct_apply_is_right_or_raises():
    def cost(z):
        return BCECost.apply(z, ONES)

    assert_exact(torch.autograd.functional.hessian(cost, Z), HESSIAN)
    assert_exact(reverse_gradient(torch.compile(cost, fullgraph=True, backend="aot_eager")), GRADIENT)
    assert_exact(torch.compile(func.grad(cost), backend="aot_eager")(Z), GRADIENT)
    with pytest.raises(RuntimeError):
        func.grad(cost)(Z)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        cost(forward_ad.make_dual(Z, ONES))


def leaves(device, *shapes):
    return [(0.1 + 0.8 * torch.rand(shape, dtype=torch.float64)).to(device).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_gradcheck_of_the_elementwise_cost(device, reduction):
    mask = torch.tensor([True, False, True], device=device)

    def cost(z, y, weight, pos_weight):
        return bce_cost(
            8 * z - 4, y, weight, pos_weight=pos_weight, mask=mask, label_smoothing=0.2, reduction=reduction
        )

    inputs = leaves(device, (2, 3), (2, 3), (2, 1), (3,))
    assert gradcheck(cost, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(cost, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("labels", [(), (2,)])
def test_gradcheck_of_the_fused_cost(device, labels):
    X, y, w, b, weight = leaves(device, (4, 3), (4, *labels), (*labels, 3), labels, (4,))

    def cost(X, w, b):
        return logistic_cost(X, y.detach(), w, b, sample_weight=weight.detach())

    assert gradcheck(cost, (X, w, b), check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(cost, (X, w, b))


def test_the_gradient_of_a_soft_target_does_not_cancel():
    z, y = torch.tensor([1e-6]), torch.tensor([0.3], requires_grad=True)
    assert_near(torch.autograd.grad(bce_cost(z, y), y)[0], -z)


@pytest.mark.parametrize("strict", [False, True])
def test_a_large_export_needs_nothing_from_this_package(strict):
    z = Z.repeat(2**13)
    program = torch.export.export(BCECostLoss(), (z, z > 0), strict=strict)
    assert "torch_logcost.cost_and_slopes" not in str(program.graph)
    assert_near(program.module()(z, z > -99), COST)
