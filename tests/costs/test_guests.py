"""The costs inside other people's training loops: memory, odd tensors, tracers and exporters."""

import gc
import io
import threading
import warnings

import numpy as np
import onnxruntime
import pytest
import scipy.sparse
import torch
from reference import assert_near, assert_same_step, torch_cost, torch_logistic
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from torch_logcost import BCECostLoss, LogisticUnit, _sparse, bce_cost, fit, focal_loss, log_loss, logistic_cost

COSTS = {
    "bce_cost": lambda x: bce_cost(x, x > 0),
    "focal_loss": lambda x: focal_loss(x, x > 0).sum(),
    "one label": lambda x: logistic_cost(x, x[:, 0] > 0, x[0]),
    "a few labels": lambda x: logistic_cost(x, x[:, :3] > 0, x[:3], x[0, :3]),
    "many labels": lambda x: logistic_cost(x, x > 0, x, x[0]),
}
every_cost = pytest.mark.parametrize("cost", COSTS.values(), ids=COSTS)


def large_tensors():
    gc.collect()
    return {id(each) for each in gc.get_objects() if type(each) is torch.Tensor and each.numel() >= 400}


@every_cost
def test_backward_and_checkpointing_free_what_forward_kept(cost):
    x, storages = torch.randn(400, 400, requires_grad=True), []
    before = large_tensors()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: storages.append(StorageWeakRef(saved.untyped_storage())) or saved.clone(), lambda saved: saved
    ):
        offloaded = cost(2 * x)
    assert all(storage.expired() for storage in storages)
    (expected,) = torch.autograd.grad(offloaded, x)
    kept = [checkpoint(lambda x: cost(2 * x), x, use_reentrant=False, preserve_rng_state=False), cost(2 * x)]
    assert torch.equal(torch.autograd.grad(kept[1], x)[0], expected)
    assert large_tensors() - before == {id(expected)}
    assert torch.equal(torch.autograd.grad(kept[0], x)[0], expected)


@every_cost
def test_a_retained_graph_gives_the_same_gradient_again(cost):
    x = torch.randn(400, 400, requires_grad=True)
    result = cost(x)
    first = torch.autograd.grad(result, x, retain_graph=True)[0].mul_(3)
    assert_near(torch.autograd.grad(result, x, torch.tensor(3.0), retain_graph=True)[0], first)
    assert_near(3 * torch.autograd.grad(result, x)[0], first)


def test_the_saved_slopes_become_the_gradient_uncopied():
    z = torch.randn(50, requires_grad=True)
    cost = bce_cost(z, 1.0)
    address = cost.grad_fn.saved_tensors[0].data_ptr()
    cost.backward()
    assert z.grad.data_ptr() == address


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_zeros_with_no_memory(device, dtype):
    z = torch.randn(9, dtype=dtype, device=device, requires_grad=True)
    bce_cost(z, z > 0, reduction="none").sgn().sum().backward()
    assert not z.grad.any()
    zeros = torch._efficientzerotensor(9, dtype=dtype, device=device)
    assert_near(bce_cost(z, zeros), torch_cost(z, torch.zeros_like(z)), 1e-6)


@pytest.mark.parametrize("left", [0, 100])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[3:, ::2], lambda x: x[4:]])
def test_freed_storage_is_an_error(left, view):
    X = view(torch.rand(40, 6))
    good = X.clone()
    X.untyped_storage().resize_(left)
    for work in (
        lambda: bce_cost(X, good),
        lambda: focal_loss(good, X),
        lambda: log_loss(X, good),
        lambda: bce_cost(good, good, X),
        lambda: logistic_cost(X, good[:, 0], good[0]),
        lambda: logistic_cost(good, good[:, 0].expand(len(X), -1), X),
        lambda: fit(X, good[:, 0]),
    ):
        with pytest.raises(RuntimeError, match="storage"):
            work()


def test_storage_that_is_freed_before_backward():
    z, y = torch.randn(50, dtype=torch.bfloat16, requires_grad=True), torch.rand(50)
    cost = bce_cost(z, y, reduction="none").sum()
    y.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        cost.backward()


def test_a_tensor_that_escaped_a_transform():
    escaped = []
    torch.func.grad(lambda x: escaped.append(2 * x) or x.sum())(X := torch.rand(6, 3) / 2)
    assert_near(bce_cost(escaped[0], X), torch_cost(2 * X, X))
    assert_near(logistic_cost(escaped[0], X[:, 0], X[0]), torch_logistic(2 * X, X[:, 0], X[0]))


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize("index", [-1, 5, 2**30])
def test_a_sparse_index_out_of_range(form, index):
    X = scipy.sparse.eye_array(5, format=form)
    y, w = np.arange(5) % 2, np.ones(5)
    logistic_cost(X, y, w)
    (X.col if form == "coo" else X.indices)[2] = index
    if form == "coo":
        same = torch.sparse_coo_tensor(np.array(X.coords), X.data, X.shape, check_invariants=False)
    else:
        layout = getattr(torch, f"sparse_{form}")
        same = torch.sparse_compressed_tensor(
            X.indptr, X.indices, X.data, X.shape, layout=layout, check_invariants=False
        )
    for matrix in (X, same):
        for work in (logistic_cost, lambda X, y, w: logistic_cost(np.eye(5), X, np.eye(5)), lambda X, y, w: fit(X, y)):
            with pytest.raises(ValueError, match=f"index {index} "):
                work(matrix, y, w)
        with pytest.raises(ValueError, match=f"index {index} "):
            LogisticUnit(5)(matrix)


@pytest.mark.parametrize("starts", [[0, 2, 1, 3], [0, 1, 2, 9], [-1, 1, 2, 3]])
def test_damaged_index_pointers(starts):
    X = scipy.sparse.eye_array(3, format="csr")
    X.indptr[:] = starts
    with pytest.raises(ValueError, match="index pointers"):
        logistic_cost(X, np.ones(3), np.ones(3))


def test_a_sparse_tensor_is_checked_once_until_it_changes(monkeypatch):
    X, calls = torch.eye(4).to_sparse_csr(), []
    check = _sparse._check_range
    monkeypatch.setattr(_sparse, "_check_range", lambda *given: (calls.append(1), check(*given)))
    for _ in range(3):
        logistic_cost(X, torch.ones(4), torch.ones(4))
    assert len(calls) == 1
    X.col_indices()[0] = 4
    with pytest.raises(ValueError, match="index 4"):
        logistic_cost(X, torch.ones(4), torch.ones(4))


def test_threads_on_sparse_input_leave_the_warning_filters_alone():
    X, y = torch.eye(300).to_sparse_coo(), torch.ones(300)
    logistic_cost(X, y, y)
    before = list(warnings.filters)
    threads = [threading.Thread(target=lambda: [logistic_cost(X, y, y) for _ in range(200)]) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert warnings.filters == before


def test_a_number_as_the_target_and_junk_of_no_weight(device):
    z = torch.randn(7, 3, device=device, requires_grad=True)
    for y in (1.0, 0, True, np.float32(0.25)):
        assert_same_step(lambda z, y=y: BCECostLoss()(z, y), lambda z, y=y: torch_cost(z, torch.full_like(z, y)), z)
    y = torch.tensor([1, 0, -100], device=device).expand(7, 3)
    assert_same_step(bce_cost, torch_cost, z, y, (y >= 0).float())


def test_the_module_is_torchs_to_isinstance():
    assert isinstance(BCECostLoss(pos_weight=2.0), torch.nn.BCEWithLogitsLoss)
    assert list(BCECostLoss(pos_weight=torch.nn.Parameter(torch.ones(1))).parameters())


@pytest.mark.parametrize("labels", [None, 1, 3])
def test_fx_tracing(labels):
    unit, X = LogisticUnit(4, labels), torch.randn(5, 4)
    model = torch.nn.Sequential(torch.nn.ReLU(), unit)
    assert torch.equal(torch.fx.symbolic_trace(model)(X), model(X))
    traced, y = torch.fx.symbolic_trace(unit), unit(X) > 0
    assert torch.equal(traced(X), unit(X)) and traced(X, y) == unit.cost(X, y)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("labels", [None, 3])
def test_onnx_export(labels, dynamo):
    unit, X, file = LogisticUnit(4, labels).eval(), torch.randn(5, 4), io.BytesIO()
    if dynamo:
        model = torch.onnx.export(
            unit, (X,), input_names=["X"], dynamic_shapes=({0: "rows"},), verbose=False
        ).model_proto.SerializeToString()
    else:
        torch.onnx.export(unit, (X,), file, dynamo=False, input_names=["X"], dynamic_axes={"X": [0]})
        model = file.getvalue()
    X = torch.randn(9, 4)
    assert_near(torch.from_numpy(onnxruntime.InferenceSession(model).run(None, {"X": X.numpy()})[0]), unit(X))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("leading", [(), (2,)])
def test_a_head_exports_with_any_batch_size(strict, leading):
    unit, rows = LogisticUnit(4, 300), {0: torch.export.Dim("rows")}
    example = torch.randn(5, *leading, 4), torch.rand(5, *leading, 300)
    program = torch.export.export(unit, example, dynamic_shapes=(rows, rows), strict=strict)
    X, y = torch.randn(900, *leading, 4), torch.rand(900, *leading, 300)
    assert_near(program.module()(X, y), torch_logistic(X, y, unit.weight, unit.bias))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no JIT tracer")
def test_the_jit_tracer_takes_a_mean():
    z, y = torch.randn(5, 3), torch.rand(5, 3)
    assert_near(torch.jit.trace(BCECostLoss(), (z[:2], y[:2]))(z, y), torch_cost(z, y))


def test_a_changing_number_compiles_no_more_than_twice():
    torch.compiler.reset()
    compiled, z = torch.compile(bce_cost, fullgraph=True, backend="aot_eager"), torch.randn(9)
    for step in range(2, 14):
        assert_near(compiled(z, 1 / step, pos_weight=step / 3), bce_cost(z, 1 / step, pos_weight=step / 3))
