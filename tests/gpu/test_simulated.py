"""The costs and every kind of fit, on tensors that act as a card's."""

import functools
import gc
import warnings
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.distributed as dist
from cases import COSTS, cost_inputs, fit_problems, fitted, step
from conftest import INTERPRETED, needs_triton
from reference import assert_near, base_data
from simulated import CARD

from torch_logcost import bce_cost, fit, kernels, logistic_cost
from torch_logcost.training.curvature import sample
from torch_logcost.training.data import blocks, collectives, devices

pytestmark = pytest.mark.filterwarnings("ignore::torch_logcost.ConvergenceWarning")
PROBLEMS = fit_problems(300 if INTERPRETED else 6000)
NEED_NO_OTHER_READS = [
    "plain",
    "float64",
    "ridge",
    "weights",
    "fractions",
    "descent",
    "lasso",
    "sparse",
    "sparse ridge",
]


@pytest.fixture
def reads(card, monkeypatch):
    """Counts the calls of each kernel, by the dtype that `linear` works in."""
    backend, counts = kernels.backend_for(torch.ones(1, device=CARD)), Counter()

    def counted(name, *arguments):
        counts[arguments[2].dtype if name == "linear" else name] += 1
        return getattr(backend, name)(*arguments)

    operations = {name: functools.partial(counted, name) for name in kernels._OPERATIONS}
    monkeypatch.setitem(kernels._chosen, CARD, SimpleNamespace(**operations))
    return counts


def test_the_simulation_refuses_what_a_card_would(card):
    here, there = torch.ones(3), torch.ones(3, device="cuda")
    for wrong in (there.numpy, lambda: np.asarray(there + 1), lambda: here + there, lambda: here[there.long()]):
        with pytest.raises((TypeError, RuntimeError), match="cuda:0"):
            wrong()
    assert (there * here[0]).device == CARD and not card.waits
    there.sum().item(), there[there > 0], here.to("cuda"), there.nonzero(), there.cpu()
    assert len(card.waits) == 5


@pytest.mark.parametrize("name", COSTS)
def test_a_cost_neither_waits_nor_copies_from_the_host(card, name):
    """Either would break graph capture."""
    inputs = cost_inputs(CARD)
    step(COSTS[name], inputs)  # a kernel's first use is checked
    card.waits, card.events = [], []
    found = step(COSTS[name], inputs)
    assert card.waits == card.events == [] and found[0].device == CARD
    for ours, theirs in zip(found, step(COSTS[name], cost_inputs("cpu")), strict=True):
        assert_near(ours, theirs, 2e-5)


def test_a_sparse_cost_sorts_once_at_most(card, small_tiles):
    X, Y, w, _ = cost_inputs(CARD)
    sparse = X.detach()[:8].relu().to_sparse_csr()
    for labels, sorts in ((0, 0), (slice(None), 1)):
        card.events.clear()
        costs = [logistic_cost(each, Y[:8, labels], w[labels]) for each in (sparse, X[:8].relu())]
        assert_near(*(torch.autograd.grad(cost, w)[0] for cost in costs))
        assert card.events.count("sort") == sorts


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_fit_waits_once_a_pass_and_ten_times_more(card, reads, name):
    if INTERPRETED and name not in ("plain", "weights", "column-major", "lasso", "separated", "sparse"):
        pytest.skip("too slow for the interpreter")
    expected = fitted(*PROBLEMS[name])
    if INTERPRETED:  # a kernel's first use is checked
        fitted(*PROBLEMS[name], device="cuda"), card.waits.clear(), reads.clear()
    result = fitted(*PROBLEMS[name], device="cuda")
    assert (result.status, result.separating_columns) == (expected.status, expected.separating_columns)
    assert result.cost == pytest.approx(expected.cost, rel=1e-9, abs=1e-6 * ("completely" in name))
    passes = reads[torch.float32] + reads[torch.float64] if name in NEED_NO_OTHER_READS else reads.total()
    assert len(card.waits) <= passes + 10, Counter(card.waits)
    assert "sort" not in card.events


@pytest.mark.parametrize("name", ["plain", "weights", "sparse"])
@pytest.mark.parametrize("options", [{}, {"robust": True}, {"clusters": np.arange(len(PROBLEMS["plain"][1])) % 50}])
def test_waits_do_not_grow_with_the_blocks(card, reads, monkeypatch, name, options):
    if INTERPRETED:
        pytest.skip("too slow for the interpreter")
    X, y, given = PROBLEMS[name]
    if name != "sparse":  # whose Gram matrix is made on the host, a block at a time
        monkeypatch.setattr(blocks, "VIEW_ROWS", 320), monkeypatch.setattr(blocks, "SCRATCH_ROWS", 10)
        monkeypatch.setattr(sample, "LEAST_CHUNK_ROWS", 6000)
        X, y = torch.from_numpy(X).to("cuda", non_blocking=True), torch.from_numpy(y).to("cuda", non_blocking=True)
    result = fit(X, y, device="cuda", **given)
    assert len(card.waits) <= result.iterations + 12, Counter(card.waits)
    assert result.unit.weight.is_cuda == (name != "sparse")
    card.waits.clear()
    errors = result.inference(**options).std_errors
    assert len(card.waits) <= 6
    assert_near(errors, fitted(*PROBLEMS[name]).inference(**options).std_errors, 1e-5)


def test_float64_is_for_the_first_pass_and_the_last(card, reads):
    assert fitted(*PROBLEMS["plain"], device="cuda").status == "converged"
    assert reads[torch.float32] >= 3 and reads[torch.float64] <= 3
    reads.clear(), fitted(*PROBLEMS["float64"], device="cuda")
    assert not reads[torch.float32]


def test_what_float32_cannot_do_is_left_to_float64(card):
    X, y = base_data(300)
    X = np.column_stack([X[:, 0] * 1e30, X[:, 1] * 1e-30, X[:, 0] * 1e6 + X[:, 1]]).astype("f4")
    for columns in ([0, 1], [0, 2]):
        result = fit(X[:, columns], y, device="cuda")
        assert result.status == "converged" and result.cost == pytest.approx(fit(X[:, columns], y).cost, rel=1e-9)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, scipy.sparse.csr_array, lambda X: X.astype(">f4")])
def test_data_that_does_not_fit_is_streamed_beside_the_work(card, monkeypatch, form):
    if INTERPRETED:
        pytest.skip("too slow for the interpreter")
    X, y = np.random.default_rng(0).standard_normal((20_000, 50), "f4"), np.arange(20_000) % 3 == 0
    monkeypatch.setitem(blocks.COPY_BYTES, "cuda", 400_000), monkeypatch.setattr(blocks, "CARD_SCALE", 1)
    monkeypatch.setattr(blocks, "SCRATCH_ROWS", 2000)
    card.capacity = 5 * 10**6 if form is not scipy.sparse.csr_array else 12 * 10**6
    result = fit(form(X), y, device="cuda")
    assert result.cost == pytest.approx(fit(X, y).cost, rel=1e-9)
    steps = Counter(card.events)
    assert steps["upload aside"] == steps["kept"] >= steps["join"] > steps["throttle"] > 30
    assert not any(wait.startswith("upload") for wait in card.waits)


def test_a_sparse_fit_leaves_room_for_its_copies(card):
    """X alone would take under half of this card."""
    X, y, options = fit_problems(20_000)["sparse ridge"]
    card.capacity = 24 * X.nnz + 2 * 10**6
    assert fit(X, y, device="cuda", **options).cost == pytest.approx(fit(X, y, **options).cost, rel=1e-9)


def test_auto_takes_the_card_for_large_data_while_it_works(card, monkeypatch, command):
    X, y, _ = PROBLEMS["plain"]
    expected = fit(X, y, device="auto").cost
    assert not card.peak
    monkeypatch.setattr(devices, "WORTH_A_CARD", 1000)
    assert fit(X, y, device="auto").cost == pytest.approx(expected) and card.peak
    unsupported = RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for")
    for card.capacity, card.fault, cause in ((3000, None, "GPU is full"), (2**30, unsupported, "no kernel image")):
        assert fit(X, y, device="auto").cost == expected
        assert command("train", "--l2", 1, "--json")["status"] == "converged"
        assert cause in command("train", "--device", "cuda", code=1).err


def test_data_that_fills_its_card_is_fitted_on_the_cpu(card):
    X, y, options = PROBLEMS["lasso"]
    on_card = torch.from_numpy(X).to(CARD)
    card.capacity = card.used + 1000
    result = fit(on_card, y, device="auto", **options)
    assert result.cost == fit(X, y, **options).cost and result.unit.weight.is_cuda
    card.capacity = 2**30
    assert_near(
        result.unit.cost(X, y, sample_weight=y + 1.0), fit(X, y, **options).unit.cost(X, y, sample_weight=y + 1.0)
    )


def test_a_result_keeps_no_copy_of_x_on_the_card(card):
    X, y, _ = PROBLEMS["plain"]
    result = fit(X, y, device="cuda")
    gc.collect()
    assert card.used < X.nbytes / 10
    assert_near(result.inference().std_errors, fit(X, y).inference().std_errors, 1e-5)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_any_two_labels_on_the_card(card, dtype):
    X, y = base_data(300)
    assert fit(X, torch.from_numpy(y + 1).to(CARD, dtype), device="cuda").cost == pytest.approx(fit(X, y).cost)


def test_an_old_card_is_not_asked_to_widen_bfloat16(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    left, out = torch.ones(3, 3, dtype=torch.bfloat16, device=CARD), torch.empty(3, 3, device=CARD)
    kernels.torch_ops.matmul(left, left, out, None)
    assert (out == 3).all()


def test_a_group_is_given_tensors_that_it_serves(card, monkeypatch):
    class Group:  # as `init_process_group()` makes it on a machine with a card
        _device_types = (torch.device("cuda"),)

    def collective(tensor, **options):
        assert tensor.is_cuda

    answers = {"get_rank": lambda group: 0, "get_world_size": lambda group: 1, "get_backend": lambda group: "undefined"}
    answers["all_gather_object"] = lambda everyone, mine, group: everyone.__setitem__(0, mine)
    for name, answer in (answers | {"all_reduce": collective, "broadcast": collective}).items():
        monkeypatch.setattr(dist, name, answer)
    (X, y), group = base_data(300), Group()
    for device in ("cpu", "cuda"):
        assert fit(X, y, device=device, group=group).cost == pytest.approx(fit(X, y).cost)
    group._device_types += (torch.device("cpu"),)
    assert collectives.Collectives(group, CARD)._device.type == "cpu"


@pytest.fixture
def launches(card, monkeypatch):
    """Triton's back end with fresh checks, and a function to put in the place of its launches."""
    from triton.runtime.jit import KernelInterface

    from torch_logcost.kernels.gpu import first_use

    monkeypatch.setattr(kernels, "_chosen", {}), monkeypatch.setattr(first_use, "_passed", set())
    return lambda launch: monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: launch)


def cannot_build(*arguments, **options):
    raise RuntimeError("fatal error: Python.h: No such file or directory\ncompilation terminated")


@needs_triton
@pytest.mark.parametrize("name", ["bce", "focal", "one label", "column-major", "labels"])
@pytest.mark.parametrize(("launch", "cause"), [(cannot_build, "Python.h"), (lambda *_, **__: None, "disagrees")])
def test_a_kernel_that_fails_gives_way_to_torch_ops(launches, name, launch, cause):
    launches(launch)
    with warnings.catch_warnings(record=True, action="always") as seen:
        found, _ = [step(COSTS[name], cost_inputs(CARD)) for _ in range(2)]
    assert len(seen) == 1 and "cuda:0" in str(seen[0].message) and cause in str(seen[0].message)
    for ours, theirs in zip(found, step(COSTS[name], cost_inputs("cpu")), strict=True):
        assert_near(ours, theirs, 2e-5)


@needs_triton
def test_an_unchecked_kernel_is_not_captured(card, launches, monkeypatch):
    launches(cannot_build), monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    cost = bce_cost(torch.zeros(3, device=CARD), 1)
    assert not card.waits and cost.item() == pytest.approx(np.log(2))


@needs_triton
def test_each_card_has_its_own_back_end(launches, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(6, 1), (9, 0)][device.index])
    cards = [SimpleNamespace(is_cpu=False, device=torch.device("cuda", index)) for index in range(2)]
    assert [kernels.backend_for(each)._is_tuned for each in cards] == [False, True]


@pytest.mark.skipif(not INTERPRETED, reason="for Triton's kernels")
def test_a_masked_mean_copies_no_mask(card, monkeypatch):
    z = torch.zeros(300, 200, device=CARD)
    mask = (z == 0).T.contiguous().T
    bce_cost(z, z, mask=mask)
    monkeypatch.setattr(kernels.torch_ops, "add_up", None)
    card.peak = card.used
    assert bce_cost(z, z, mask=mask).item() == pytest.approx(np.log(2))
    assert card.peak - card.used < mask.numel() / 10
