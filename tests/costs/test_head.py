"""The fused head: its options, label ids, half precision, and the compiler."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from conftest import INTERPRETED
from reference import ROOT, assert_near, assert_same_step, run_python, torch_cost, torch_logistic
from torch.profiler import ProfilerActivity, profile

from torch_logcost import LabelIds, LogisticUnit, kernels, logistic_cost
from torch_logcost.costs import logistic


def problem(device, m, n, *labels, dtype=torch.float64):
    X, w, b = torch.randn(m, n), torch.randn(*labels, n) / n**0.5, torch.randn(labels)
    X, w, b = (x.to(device, dtype).requires_grad_() for x in (X, w, b))
    return X, (torch.rand(m, *labels) < 0.3).to(device, dtype), w, b


def whole(X, y, w, b=None, *, sample_weight=None, pos_weight=None, mask=None, reduction="mean"):
    z = X.double() @ w.double().t() + (0 if b is None else b)
    weight = torch.ones_like(z) if sample_weight is None else sample_weight.reshape(*X.shape[:-1], *[1] * (w.dim() - 1))
    weight = (weight * (1 if mask is None else mask != 0)).expand(z.shape)
    total = torch_cost(z, y, weight, pos_weight=pos_weight, reduction="sum")
    return total / weight.sum() if reduction == "mean" else total


@pytest.fixture(params=["composed", "fused"])
def route(request, monkeypatch):
    if request.param == "fused":
        request.getfixturevalue("small_tiles")
    else:
        monkeypatch.setattr(logistic, "_can_fuse", lambda head: False)


@pytest.mark.parametrize("labels", [(), (1,), (3,), (19,)])
def test_every_option(device, labels, route):
    m = 21
    X, y, w, b = problem(device, m, 5, *labels)
    shapes = [(), (m, *labels), *([labels, (m, 1)] if labels else [])]
    for index, (shape, reduction) in enumerate(itertools.product(shapes, ["mean", "sum"])):
        mask = torch.rand(shape, device=device) < (0.7 if math.prod(shape) > 3 else 1)
        options = {
            "pos_weight": 3 * torch.rand(shape, device=device).double(),
            "mask": mask if index % 3 else 2 * mask.long(),
            "sample_weight": torch.rand(m, device=device).double() if index % 4 < 2 else None,
        }
        assert_same_step(logistic_cost, whole, X, y, w, b, reduction=reduction, upstream=index - 1.0 or 2, **options)
    assert_near(logistic_cost(X, y, w, b, pos_weight=2), whole(X, y, w, b, pos_weight=torch.tensor(2)))
    assert logistic_cost(X, y, w, b, mask=y < 0) == 0


@pytest.mark.parametrize("shape", [(6,), (5, 1), (4, 1, 1), (4, 5, 6)])
def test_options_beside_leading_dimensions(shape, small_tiles):
    X, y, w, b = problem("cpu", 20, 7, 6)
    unit = LogisticUnit.from_parameters(w, b)
    X, y, options = X.view(4, 5, 7), y.view(4, 5, 6), {"pos_weight": torch.rand(shape), "mask": torch.rand(shape) < 0.8}
    assert_near(unit.cost(X, y, **options), whole(X, y, w, b, **options))
    assert_near(unit(X, y, reduction="sum", **options), whole(X, y, w, b, reduction="sum", **options))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sizes_around_every_block_and_task_of_the_products(dtype, monkeypatch):
    monkeypatch.setattr(logistic, "SMALL_HEAD", -1)
    few = [(1, 2, 2), (127, 16, 16), (129, 129, 9), (1025, 257, 3), (4099, 33, 15)]
    for m, n, k in [*few, (257, 130, 33), (1031, 65, 517), (9001, 7, 17), (130, 1027, 40)]:
        tolerance = 300 * torch.finfo(dtype).eps
        assert_same_step(logistic_cost, whole, *problem("cpu", m, n, k, dtype=dtype), tolerance=tolerance)


@pytest.mark.parametrize("labels", [1, 4, 29])
def test_label_ids(device, labels, route):
    X, _, w, b = problem(device, 37, 5, labels)
    ids = torch.randint(-1, labels, (37, 3), device=device)
    for given in (ids, ids[:, 0], ids[:, :0], ids.int()):
        Y = (given.reshape(37, -1, 1) if given.numel() else given[..., None]) == torch.arange(labels, device=device)
        expected = Y.any(1)
        assert_same_step(
            lambda X, _, *rest, ids=given: logistic_cost(X, LabelIds(ids), *rest), whole, X, expected, w, b
        )
    assert_near(logistic_cost(X[None], LabelIds(ids[None]), w, b), logistic_cost(X, LabelIds(ids), w, b))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"y": LabelIds(torch.tensor([0, 3]))}, ValueError, r"\[0, 3\).*is 3"),
        ({"y": LabelIds(torch.tensor([0, -100]))}, ValueError, "−1 for padding.*-100"),
        ({"y": LabelIds(torch.zeros(2))}, TypeError, "integers.*float32"),
        ({"y": LabelIds(torch.zeros(3).long())}, ValueError, r"\(3,\).*\(2,\)"),
        ({"y": LabelIds(torch.zeros(2).long()), "w": torch.zeros(4)}, ValueError, r"\(k, n\)"),
        ({"reduction": "none"}, ValueError, "'none'.*bce_cost"),
        ({"mask": torch.ones(2, 3)}, TypeError, "mask.*float32"),
        ({"pos_weight": torch.ones(2)}, ValueError, r"pos_weight.*\(2,\).*\(2, 3\)"),
    ],
)
def test_errors_name_what_was_passed(changes, error, words):
    with pytest.raises(error, match=words):
        logistic_cost(**{"X": torch.zeros(2, 4), "y": torch.zeros(2, 3), "w": torch.zeros(3, 4)} | changes)


@pytest.mark.parametrize("labels", [(), (3,), (19,)])
@pytest.mark.parametrize("by", ["sample_weight", "mask"])
@pytest.mark.parametrize("junk", [math.nan, 1e308])
def test_a_row_that_does_not_count_may_hold_anything(device, labels, by, junk, route):
    X, y, w, b = problem(device, 12, 4, *labels)
    kept = torch.arange(12, device=device) % 3 > 0
    expected = torch_logistic(X[kept], y[kept], w, b)
    dirty = X.detach().where(kept[:, None], junk).requires_grad_()
    y[~kept] = -100
    options = {by: kept[:, None] if by == "mask" and labels else kept}
    cost = logistic_cost(dirty, y, w, b, **options)
    assert_near(cost, expected)
    wanted = torch.autograd.grad(expected, [X, w, b])
    for ours, theirs in zip(torch.autograd.grad(cost, [dirty, w, b]), wanted, strict=True):
        assert_near(ours, theirs)
    for sparse in (dirty.detach().to_sparse_csr(), dirty.to_sparse_coo()):
        assert_near(torch.autograd.grad(logistic_cost(sparse, y, w, b, **options), w)[0], wanted[1])
    if labels:
        ids = torch.where(kept, 1, -100)
        assert logistic_cost(dirty, LabelIds(ids), w, b, **options).isfinite()


@pytest.mark.parametrize("labels", [(), (3,)])
def test_sparse_features_under_autocast(labels, route):
    X, y, w, b = problem("cpu", 10, 4, *labels, dtype=torch.float32)
    with torch.autocast("cpu"):
        cost = logistic_cost(X.detach().to_sparse_csr(), y, w, b)
    assert_near(torch.autograd.grad(cost, w)[0], torch.autograd.grad(whole(X, y, w, b), w)[0])


def test_a_small_head_in_float16_keeps_small_gradients():
    X, w, b = torch.ones(100, 2), torch.zeros(500, 2), torch.full((500,), -10.0, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        cost = logistic_cost(X, torch.zeros(100, 500), w, b)
    assert_near(torch.autograd.grad(cost, b)[0], torch.sigmoid(b) / 500, 1e-3)


def test_one_output_takes_the_kernel_for_one_label(monkeypatch):
    unit, (X, y, *_), calls = LogisticUnit(5, 1), problem("cpu", 9, 5, 1, dtype=torch.float32), []
    backend = kernels.backend_for(X)
    monkeypatch.setattr(backend, "linear", lambda *given, run=backend.linear: (calls.append(1), run(*given))[1])
    assert_same_step(logistic_cost, whole, X, y, unit.weight, unit.bias)
    assert calls == [1]


def test_the_gradient_where_x_and_w_are_one_tensor(small_tiles):
    X, y, *_ = problem("cpu", 4, 3, 4)
    hessians = (torch.autograd.functional.hessian(lambda X, f=f: f(2 * X, y, X), X) for f in (logistic_cost, whole))
    assert_near(*hessians)


@pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
@pytest.mark.parametrize("loss_scale", [1.0, 2.0**16])
@pytest.mark.parametrize(
    ("x", "bias", "weight", "expected"),
    [(20, 0, None, 0.625), (1, -9, 1 / 8192, 7.71e-6), (1, 0, 1e6, 0.03125), (1, -25, None, 8.68e-13)],
)
def test_float16_neither_overflows_nor_underflows(device, loss_scale, x, bias, weight, expected):
    X, w = torch.full((8192, 8), float(x), device=device), torch.zeros(16, 8, device=device, requires_grad=True)
    weights = None if weight is None else X.new_full((8192,), weight)
    with torch.autocast(device.type, torch.float16):
        cost = logistic_cost(X, X.new_zeros(8192, 16), w, float(bias), sample_weight=weights)
    assert_near(torch.autograd.grad(loss_scale * cost, w)[0] / loss_scale, torch.full((16, 8), expected), 2e-3)


@pytest.mark.skipif(INTERPRETED, reason="too slow for the interpreter")
def test_training_in_float16_with_a_grad_scaler_is_as_accurate_as_torchs(device):
    X = 5 * torch.randn(2000, 12, device=device)
    Y = (X @ torch.randn(12, 80, device=device) > 25).float()

    def train(cost, is_half):
        torch.manual_seed(1)
        body, head = torch.nn.Linear(12, 16).to(device), LogisticUnit(16, 80).to(device)
        parameters = [*body.parameters(), *head.parameters()]
        optimiser, scaler = torch.optim.SGD(parameters, 0.5), torch.amp.GradScaler(device.type, enabled=is_half)
        for _ in range(12):
            optimiser.zero_grad()
            with torch.autocast(device.type, torch.float16, enabled=is_half):
                loss = cost(head, body(X))
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
        assert scaler.get_scale() == (2**16 if is_half else 1)  # no step was skipped
        return torch.cat([each.detach().flatten() for each in parameters])

    def theirs(head, features):
        return F.binary_cross_entropy_with_logits(head(features), Y)

    truth = train(theirs, False)
    ours, torchs = ((train(cost, True) - truth).norm() for cost in (lambda head, x: head.cost(x, Y), theirs))
    assert ours <= 1.5 * torchs


def largest_allocation(work):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    return max(event.self_cpu_memory_usage for event in trace.events())


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("labels", [(), (4,), (3000,)])
def test_no_option_and_no_compiler_brings_the_logits_back(labels, is_compiled):
    m = 3000
    X, y, w, b = problem("cpu", m, 8, *labels, dtype=torch.float32)
    ids = torch.randint(0, 4, (m,))
    y = F.one_hot(ids, *labels).bool() if labels else y
    options = {"pos_weight": torch.rand(labels), "mask": torch.rand(y.shape) < 0.9, "sample_weight": torch.rand(m)}

    def cost(X, _, w, b, **options):
        return logistic_cost(X, LabelIds(ids) if labels else y, w, b, **options)

    torch.compiler.reset()
    graphs = []
    if is_compiled:
        torch.compile(cost, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(X, y, w, b)
        assert "head_sums" in graphs[0].code
        cost = torch.compile(cost, fullgraph=True)
    assert_same_step(cost, whole, X, y, w, b, upstream=2.0, tolerance=2e-5, **options)
    assert largest_allocation(lambda: cost(X, y, w, b, **options).backward()) <= 2**22


def test_a_compiled_head_is_right_in_every_mode():
    X, y, w, b = problem("cpu", 300, 60, 40)
    torch.compiler.reset()
    compiled = torch.compile(logistic_cost, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (300, 290):
        assert_same_step(compiled, whole, X[:rows], y[:rows], w, b)
    assert compiled(X, 2 * y, w, b).isnan() and compiled(X, LabelIds(torch.full((300,), 40)), w, b).isnan()
    assert compiled(X, y, w, b, sample_weight=y[:, 0] - 0.1).isnan()
    traced = torch.compile(logistic_cost, fullgraph=True, backend="eager")
    assert_near(*(torch.autograd.functional.hessian(lambda b, f=f: f(X, y, w, b), b) for f in (traced, whole)))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_pairwise_sigmoid_loss(ranks):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    assert run_python(*launcher, ROOT / "tests/costs/pairs.py").stdout.count("agrees") == ranks
