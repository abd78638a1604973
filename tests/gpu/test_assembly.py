"""Budgets for the compiled kernels.

At full bandwidth an H100 affords about 9 instructions for each byte that it moves: 36 for a float32 entry of X,
and 53 for a bfloat16 element, which is read with its target and written once.
"""

import itertools
import re

import pytest
import torch
from conftest import needs_triton

from torch_logcost import bce_cost, focal_loss, kernels, log_loss, logistic_cost
from torch_logcost.kernels.contract import Labels

pytestmark = [needs_triton, pytest.mark.slow]
SINGLE, DOUBLE, BRAIN = torch.float32, torch.float64, torch.bfloat16
FLOAT64_INSTRUCTION = r"\bD(ADD|MUL|FMA|SETP)|\.F64"


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch):
    """The kernels that the test launches. None may spill, or give up digits or repeatability."""
    import triton
    from assembly import compile_only

    from torch_logcost.kernels import gpu

    if not triton.__version__.startswith("3.6."):
        pytest.skip("the budgets are for the Triton that .ci/run installs")
    monkeypatch.setitem(kernels._chosen, "cpu", gpu)
    found = compile_only(monkeypatch, request.param)
    yield found
    assert found
    for kernel in found:
        assert kernel.spilled_bytes == 0 and kernel.registers <= 168, kernel
        assert not re.findall(r"\batom\.|\bred\.|\bmma\b|ex2\.approx|lg2\.approx|div\.full|div\.approx", kernel.ptx)
        if re.search(r"tt.bitcast.*xf64>", kernel.ttir):
            # A float64 constant that passed through float32 would show in the range reduction.
            assert "2.1219444005469057E-4" in kernel.ttir


@pytest.mark.parametrize("size", [2**20, 1_000_003])
@pytest.mark.parametrize(("dtype", "plain", "focal"), [(BRAIN, 53, 104), (SINGLE, 54, 104), (DOUBLE, 160, 240)])
def test_the_elementwise_kernel(compiled, size, dtype, plain, focal):
    z = torch.zeros(size, dtype=dtype, requires_grad=True)
    for cost, budget in ((bce_cost, plain), (focal_loss, focal)):
        cost(z, z.detach(), reduction="mean")
        assert compiled[-1].per_entry() <= budget + 4 * ("sm_80" in compiled[-1].ptx)  # it cannot compare bfloat16
        assert compiled[-1].per_entry("LDG") == compiled[-1].per_entry(r"LDG\.E\.128") > 0


@pytest.mark.parametrize("dtype", [SINGLE, BRAIN, DOUBLE, torch.float16])
def test_the_elementwise_options(compiled, dtype):
    z, y = torch.zeros(64, 48, dtype=dtype, requires_grad=True), torch.zeros(64, 48, dtype=dtype)
    everything = {"weight": y[:, :1], "pos_weight": y[0], "mask": y == 0, "label_smoothing": 0.1}
    for name, value in everything.items() if dtype == SINGLE else ():
        bce_cost(z, y > 0, **{name: value})
        assert compiled[-1].per_entry() <= 64
    for reduction in ("mean", "none"):
        (2 * bce_cost(z, y > 0, reduction=reduction, **everything)).sum().backward()
    (focal_loss(z, y, gamma=1.5, mask=y == 0) + log_loss(z, y)).sum().backward()
    bce_cost(z.detach()[:, ::2], y.long()[:, ::2])


def test_sizes_past_32_bits(compiled):
    huge = torch.zeros(1).expand(2**16, 2**16)
    bce_cost(huge, huge)
    assert "%size: i64" in compiled[-1].ttir


SHAPES = [
    *itertools.product([8, 30, 31, 32, 128, 300, 2000, 2001, 4096, 20_001], "C"),
    (30, "F"),
    (200, "F"),
    (2000, "F"),
]


def matrix(n, layout, dtype=SINGLE):
    return torch.empty(1001, n, dtype=dtype) if layout == "C" else torch.empty(n, 1001, dtype=dtype).T


def sweeps(compiled):
    found = [kernel for kernel in compiled if "tiles" in kernel.options]
    assert all(kernel.is_coalesced for kernel in found)
    return found


@pytest.mark.parametrize(("n", "layout"), SHAPES)
def test_the_cost_and_its_gradient_in_float32(compiled, n, layout):
    logistic_cost(matrix(n, layout), torch.zeros(1001), torch.zeros(n, requires_grad=True), 0.5)
    assert len(sweeps(compiled)) == (1 if n <= (4096 if layout == "C" else 256) else 2)
    assert sum(kernel.per_entry() for kernel in sweeps(compiled)) <= (24 if n < 30 else 18)
    assert not any(kernel.per_entry(FLOAT64_INSTRUCTION) for kernel in sweeps(compiled))


@pytest.mark.parametrize(("n", "layout"), SHAPES)
def test_a_fits_pass_in_float64(compiled, n, layout):
    """Where rows fill a whole program, their loss falls on few entries, which still costs less than a second read."""
    w, weight = torch.zeros(n, dtype=DOUBLE), torch.zeros(1001, dtype=DOUBLE)
    kernels.backend_for(w).linear(matrix(n, layout), Labels(weight > 0, weight), w, 0.5, w, None, True)
    assert sum(kernel.per_entry() for kernel in sweeps(compiled)) <= (60 if n < 30 or n in (2000, 2001) else 36)


@pytest.mark.parametrize(("dtype", "n"), [(SINGLE, 1), (SINGLE, 3), (DOUBLE, 31), (DOUBLE, 768), (BRAIN, 300)])
def test_the_other_products(compiled, dtype, n):
    X, w, rows = matrix(n, "C", dtype), torch.zeros(n, dtype=DOUBLE), torch.zeros(1001, dtype=DOUBLE)
    backend = kernels.backend_for(X)
    backend.product(X, w, w, True, False), backend.product(X, w, rows, True, True)
    backend.normal_product(X, rows, w, 0.5, w, rows)
    assert n < 30 or all(kernel.per_entry() <= 36 for kernel in sweeps(compiled))
    backend.linear(X, Labels(rows, rows, rows, rows), w, 0.5, w, rows, True)
    logistic_cost(X, rows.float(), w.float(), sample_weight=rows, pos_weight=2)
