"""The GPU kernels: interpreted and compiled anywhere, and their promises on a real card where there is one."""

import importlib.util
import os

import pytest
import torch
from conftest import INTERPRETED
from reference import ROOT, assert_near, run_python, torch_cost

from torch_logcost import LogisticUnit, bce_cost

needs_triton = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None and "TORCH_LOGCOST_REQUIRE_TRITON" not in os.environ,
    reason="Triton is not installed",
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available() or INTERPRETED, reason="there is no CUDA device")


@needs_triton
def test_the_back_end_suite_under_interpretation():
    done = run_python(
        "-m", "pytest", "-q", "-x", "-k", "interpreter", cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    assert " passed" in done.stdout


@needs_triton
@pytest.mark.parametrize("architecture", [80, 90])
def test_every_variant_compiles(architecture):
    assert int(run_python(ROOT / "tests/kernels/compile_triton.py", architecture).stdout) > 50


@needs_gpu
def test_a_step_is_captured_in_a_graph_and_repeats_exactly():
    X, Y = torch.randn(5000, 30, device="cuda"), torch.rand(5000, 7, device="cuda")
    one, many = LogisticUnit(30, device="cuda"), LogisticUnit(30, 7, device="cuda")

    def step():
        cost = one.cost(X, Y[:, 0], sample_weight=Y[:, 1]) + many.cost(X, Y)
        cost = cost + 2 * bce_cost(many(X), Y, pos_weight=2.0, mask=Y > 0.1)
        return torch.autograd.grad(cost, [one.weight, many.weight])

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        expected = step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    graph.replay()
    assert torch.equal(captured[0], expected[0])
    assert_near(captured[1], expected[1])


@needs_gpu
def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB on the card")
    z = torch.full((2**31 + 5000,), -200.0, dtype=torch.bfloat16, device="cuda")
    y = torch.zeros_like(z, dtype=torch.bool)
    z[-3:] = 2
    assert_near(bce_cost(z, y, reduction="sum"), torch_cost(z[-3:], y[-3:], reduction="sum"))
