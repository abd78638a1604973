"""Options, dtypes, layouts and errors of the elementwise cost, on every back end."""

import copy
import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from reference import FLOATS, assert_near, assert_same_step, torch_cost

from torch_logcost import BCECost, BCECostLoss, bce_cost

REDUCTIONS = ["mean", "sum", "none"]


def pair(device, *shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=device).requires_grad_(), torch.rand(
        shape, dtype=dtype, device=device
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_sizes_around_every_vector_block_and_task(device, dtype):
    for size in [edge + step for edge in (1, 8, 16, 32, 1024, 2048, 8192, 16384) for step in (-1, 0, 1)]:
        z, y = pair(device, size, dtype=dtype)
        assert_same_step(bce_cost, torch_cost, z, y)
        assert_same_step(bce_cost, torch_cost, z, y, reduction="none", upstream=torch.randn(size))


@given(st.data())
def test_is_a_drop_in_for_torchs_loss(device, drawn):
    shape = drawn.draw(st.lists(st.integers(1, 6), max_size=5))

    def tensor(sizes, make):
        order = drawn.draw(st.permutations(range(len(sizes))))
        stored = make([sizes[dim] for dim in order], dtype=torch.float64, device=device)
        return stored.permute([order.index(dim) for dim in range(len(sizes))])

    def broadcast(make):
        sizes = [drawn.draw(st.sampled_from([1, size])) for size in shape[drawn.draw(st.integers(0, len(shape))) :]]
        return tensor(sizes, make) if drawn.draw(st.booleans()) else None

    assert_same_step(
        bce_cost,
        F.binary_cross_entropy_with_logits,
        tensor(shape, torch.randn).requires_grad_(),
        tensor(shape, torch.rand).requires_grad_(),
        broadcast(torch.randn),
        pos_weight=broadcast(torch.rand),
        reduction=drawn.draw(st.sampled_from(REDUCTIONS)),
        upstream=drawn.draw(st.sampled_from([1.0, -2.5])),
        tolerance=1e-11,
    )


@pytest.mark.parametrize("shape", [(), (41,), (37, 1), (5, 1, 1), (3, 1, 37, 41), (3, 1, 37, 1), (3, 5, 1, 1)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_broadcasting_across_blocks(device, shape, layout):
    z, y = pair(device, 3, 5, 37, 41)
    z = z.detach().contiguous(memory_format=layout).requires_grad_()
    assert_same_step(bce_cost, torch_cost, z, y, torch.rand(shape, device=device))
    assert torch.autograd.grad(bce_cost(z, y), z)[0].stride() == z.stride()


def test_views_with_gaps(device):
    z, y = pair(device, 70, 90)
    for view in (lambda x: x[::2, 3:80], lambda x: x[:, ::3].T, lambda x: x[:1].expand(9, 90)):
        assert_same_step(lambda z, y, v=view: bce_cost(v(z), v(y)), lambda z, y, v=view: torch_cost(v(z), v(y)), z, y)
        assert_near(bce_cost(view(z.detach()), view(y)), torch_cost(view(z), view(y)))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_every_option_and_subset_of_gradients(device, reduction):
    for needs in itertools.product([False, True], repeat=4):
        tensors = [*pair(device, 9, 7, dtype=torch.float64), torch.randn(9, 1).double(), torch.rand(7).double() * 3]
        z, y, weight, pos_weight = (
            x.detach().to(device).requires_grad_(n) for x, n in zip(tensors, needs, strict=True)
        )
        options = {"pos_weight": pos_weight, "mask": torch.rand(9, 7, device=device) < 0.7, "label_smoothing": 0.1}
        assert_same_step(bce_cost, torch_cost, z, y, weight, reduction=reduction, upstream=3.0, **options)


@pytest.mark.parametrize(
    ("logits", "target"),
    [
        *[(torch.float32, kind) for kind in (torch.bool, torch.uint8, torch.int64, torch.float64)],
        (torch.float64, torch.float16),
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float32),
    ],
)
def test_the_dtype_rule(device, logits, target):
    z, y = pair(device, 75, dtype=logits)
    y = y.round().to(target).requires_grad_(target.is_floating_point)
    assert bce_cost(z, y).dtype == bce_cost(z, y, reduction="none").dtype == torch.promote_types(logits, torch.float32)
    assert_same_step(bce_cost, torch_cost, z, y, tolerance=4e-6)


def test_a_loss_scale_rescues_float16_slopes(device):
    z = torch.full((4096,), -12.0, dtype=torch.float16, device=device, requires_grad=True)
    assert_same_step(bce_cost, torch_cost, z, torch.zeros(4096, device=device), upstream=2.0**20)


def test_autocast(device):
    layer, (x, y) = torch.nn.Linear(4, 4, device=device), pair(device, 8, 4)
    with torch.autocast(device.type, torch.bfloat16):
        z = layer(x)
        cost = bce_cost(z, y)
    cost.backward()
    assert (z.dtype, cost.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_near(cost, torch_cost(z, y))


def test_known_values_of_the_options(device):
    def cost(z, y, **options):
        return bce_cost(torch.tensor(z, device=device), torch.tensor(y, device=device), **options).item()

    assert cost([0.5, -1], [1, 0]) == pytest.approx(0.39366934)
    assert cost([0.0, 0], [1, 0], mask=torch.tensor([1, 0], device=device)) == pytest.approx(math.log(2))
    assert cost(2.0, 1, label_smoothing=0.1) == pytest.approx(0.22692801)
    assert cost(1.0, 1, pos_weight=2) == pytest.approx(2 * 0.31326169)
    assert bce_cost(*torch.tensor([-5, 0], device=device).bfloat16()).item() == pytest.approx(0.0067153485)


@pytest.mark.parametrize("through", [lambda f: f, lambda f: lambda *x: torch.func.vjp(f, *x)[0]])
@pytest.mark.parametrize("junk", [math.nan, math.inf, -100.0])
def test_a_masked_element_counts_nowhere(device, junk, through):
    inputs = [torch.tensor([0.25, junk], device=device, requires_grad=True) for _ in range(4)]
    mask = torch.tensor([True, False], device=device)
    cost = through(lambda z, y, w, p: bce_cost(z, y, w, pos_weight=p, mask=mask))(*inputs)
    expected = torch_cost(*(x[:1] for x in inputs[:3]), pos_weight=inputs[3][:1])
    assert_near(cost, expected)
    for ours, theirs in zip(torch.autograd.grad(cost, inputs), torch.autograd.grad(expected, inputs), strict=True):
        assert_near(ours, theirs)


def test_a_mean_over_nothing_is_zero(device):
    z, y = pair(device, 3, 2)
    cost = bce_cost(z, y, mask=torch.zeros(2, dtype=torch.bool, device=device))
    assert cost == 0 and not torch.autograd.grad(cost, z)[0].any()
    assert bce_cost(z[:0], y[:0]) == 0


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("bad", [-1, 1.0001, math.inf])
def test_a_target_out_of_range_gives_no_number(device, bad, reduction):
    z, y = pair(device, 3, 4000)
    y[2, 17] = bad
    assert torch.func.grad(bce_cost)(z, y)[2, 17].isnan()
    if device.type == "cpu":
        with pytest.raises(ValueError, match=r"\[0, 1\], but target\[2, 17\] is"):
            bce_cost(z, y, reduction=reduction)
    else:
        assert bce_cost(z, y, reduction=reduction).sum().isnan()


def test_a_target_just_outside_counts_as_the_edge(device):
    z = torch.tensor([30.0, -30.0], device=device)
    assert bce_cost(z, z.new_tensor([1 + 2e-7, -2e-7])) == bce_cost(z, z.new_tensor([1, 0]))


@pytest.mark.parametrize("upstream", [1.0, 3.0])
def test_backward_twice(device, upstream):
    z, y = pair(device, 50)
    cost = BCECost.apply(z, y)
    for _ in range(3):
        cost.backward(z.new_tensor(upstream), retain_graph=True)
    assert_near(z.grad, 3 * upstream * (z.double().sigmoid() - y) / 50)


def test_makes_nothing_on_the_default_device(device):
    z, y = pair(device, 6, 5)
    with torch.device("meta"):
        for reduction in REDUCTIONS:
            cost = bce_cost(z, y, pos_weight=2.0, mask=y > 0.3, reduction=reduction)
            assert cost.device == torch.autograd.grad(2 * cost.sum(), z)[0].device == z.device


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"input": torch.zeros(2, 1)}, ValueError, r"\(2,\).*\(2, 1\)"),
        ({"input": torch.zeros(2, dtype=torch.int64)}, TypeError, "torch.int64"),
        ({"target": [0, 1]}, TypeError, "target.*list"),
        ({"target": torch.zeros(2, device="meta")}, ValueError, "meta.*cpu"),
        ({"target": torch.zeros(2, dtype=torch.complex64)}, TypeError, "complex64"),
        (dict.fromkeys(["input", "target"], torch.zeros(2, dtype=torch.float8_e5m2)), TypeError, "input is .*float8"),
        ({"weight": torch.ones(3)}, ValueError, r"weight.*\(3,\).*\(2,\)"),
        ({"pos_weight": torch.ones(2, 2)}, ValueError, r"pos_weight.*\(2, 2\)"),
        ({"mask": torch.ones(2)}, TypeError, "mask.*float32"),
        ({"reduction": "avg"}, ValueError, "'avg'"),
        ({"label_smoothing": 1.5}, ValueError, "1.5"),
    ],
)
def test_errors_name_what_was_passed(changes, error, words):
    with pytest.raises(error, match=words):
        bce_cost(**{"input": torch.zeros(2), "target": torch.zeros(2)} | changes)


def test_the_module_has_torchs_state_and_can_be_copied():
    theirs = torch.nn.BCEWithLogitsLoss(torch.rand(3), pos_weight=torch.rand(3), reduction="sum")
    ours = BCECostLoss(torch.ones(3), pos_weight=torch.ones(3), reduction="sum")
    ours.load_state_dict(theirs.state_dict())
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), torch.fx.symbolic_trace(ours)):
        assert_same_step(module, theirs, *pair("cpu", 4, 3))
    assert ours.double().pos_weight.dtype == torch.float64
    assert list(BCECostLoss(pos_weight=2).state_dict()) == []
