"""What only a real card can show. It needs no pytest, so that scripts/on_gpu.py runs it on a bare machine."""

import tempfile
import warnings

import torch
import torch.distributed as dist
from cases import COSTS, cost_inputs, fit_problems, fitted, step

from torch_logcost import bce_cost, kernels, logistic_cost
from torch_logcost.training.data import blocks


def assert_agree(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def costs_agree_with_the_cpu():
    for dtype, tolerance in ((torch.float32, 2e-5), (torch.float64, 1e-12), (torch.bfloat16, 5e-2)):
        for cost in COSTS.values():
            assert_agree(step(cost, cost_inputs("cuda", dtype)), step(cost, cost_inputs("cpu", dtype)), tolerance)
    assert kernels.backend_for(torch.ones(1, device="cuda"))._is_tuned


def the_tails_are_within_4_ulp():
    z = torch.linspace(-80, 80, 10**7, device="cuda", requires_grad=True)
    losses = bce_cost(z, 0, reduction="none")
    truths = z.double().exp().log1p(), z.double().sigmoid()
    for found, truth in zip((losses, *torch.autograd.grad(losses.sum(), z)), truths, strict=True):
        assert ((found - truth).abs() <= 4 * torch.exp2(truth.frexp().exponent - 24.0)).all()


def every_tiling_agrees_with_torch():
    for n in (1, 3, 30, 31, 128, 300, 2000, 4096, 5001):
        X, y = torch.randn(20_011, n, device="cuda"), torch.rand(20_011, device="cuda")
        for features, dtype, tolerance in ((X, torch.float32, 2e-5), (X.T.contiguous().T, torch.float64, 1e-12)):
            w = (torch.randn(n, dtype=dtype, device="cuda") / n**0.5).requires_grad_()
            costs = logistic_cost(features, y, w), bce_cost(X.double() @ w.double(), y)
            assert_agree(*((cost, *torch.autograd.grad(cost, w)) for cost in costs), tolerance)


def each_cost_is_captured_in_a_graph():
    for cost in COSTS.values():
        inputs = cost_inputs("cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            expected = [each.detach() for each in step(cost, inputs)]
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step(cost, inputs)
        graph.replay()
        assert_agree(captured, expected, 1e-6)


def offsets_pass_32_bits():
    if torch.cuda.mem_get_info()[0] > 12 * 2**30:
        z = torch.full((2**31 + 5000,), -200.0, dtype=torch.bfloat16, device="cuda")
        y = torch.zeros_like(z, dtype=torch.bool)
        z[-3:] = 2
        assert_agree([bce_cost(z, y, reduction="sum")], [3 * torch.tensor(2.0).exp().log1p()], 1e-6)


def _assert_fits_agree(names, **options):
    problems = fit_problems()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The fit ended")
        for name in names or problems:
            found, expected = fitted(*problems[name], device="cuda", **options), fitted(*problems[name])
            assert found.status == expected.status, name
            assert abs(found.cost - expected.cost) <= 1e-9 * expected.cost or "completely" in name, name


def fits_agree_with_the_cpu():
    _assert_fits_agree(None)


def streamed_fits_agree_with_the_cpu():
    before = blocks.CARD_SHARE, blocks.COPY_BYTES
    blocks.CARD_SHARE, blocks.COPY_BYTES = 0, blocks.COPY_BYTES | {"cuda": 50_000}
    try:
        _assert_fits_agree(["plain", "column-major", "weights", "sparse", "separated"])
    finally:
        blocks.CARD_SHARE, blocks.COPY_BYTES = before


def a_group_of_one_rank_fits():
    for backend in ("nccl", None):
        with tempfile.TemporaryDirectory() as folder:
            dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
            try:
                _assert_fits_agree(["plain", "lasso", "separated"], group=dist.group.WORLD)
            finally:
                dist.destroy_process_group()


CHECKS = [
    costs_agree_with_the_cpu,
    the_tails_are_within_4_ulp,
    every_tiling_agrees_with_torch,
    each_cost_is_captured_in_a_graph,
    offsets_pass_32_bits,
    fits_agree_with_the_cpu,
    streamed_fits_agree_with_the_cpu,
    a_group_of_one_rank_fits,
]

if __name__ == "__main__":
    import traceback

    warnings.filterwarnings("error", "torch_logcost cannot use")
    failures = 0
    for check in CHECKS:
        try:
            check()
            print("passed:", check.__name__, flush=True)
        except Exception:
            failures += 1
            print("FAILED:", check.__name__, traceback.format_exc(), flush=True)
    raise SystemExit(failures)
