"""The GPU kernels' results: in Triton's interpreter anywhere, and on a real card where there is one."""

import os

import pytest
import torch
from conftest import INTERPRETED, needs_triton
from on_card import CHECKS
from reference import ROOT, assert_near, run_python

from torch_logcost import kernels
from torch_logcost.kernels.contract import Labels


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("folders", ["costs", "gpu training"])
def test_the_back_end_suite_under_interpretation(folders):
    arguments = ["-q", "-x", "-k", "interpreter", *(f"tests/{folder}" for folder in folders.split())]
    assert (
        " passed" in run_python("-m", "pytest", *arguments, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}).stdout
    )


@pytest.mark.skipif(not torch.cuda.is_available() or INTERPRETED, reason="there is no CUDA device")
@pytest.mark.parametrize("check", CHECKS)
def test_on_a_real_card(check):
    check()


@pytest.mark.parametrize(
    ("m", "n", "layout"),
    [(700, 2, "C"), (300, 30, "C"), (70, 301, "C"), (9, 2100, "C"), (200, 9, "F"), (70, 140, "F"), (90, 20, "steps")],
)
def test_each_product_in_each_tiling(device, m, n, layout):
    X = torch.randn(m, 2 * n, device=device)
    X = {"C": X[:, :n].contiguous(), "F": X[:, :n].T.contiguous().T, "steps": X[:, ::2]}[layout]
    (w, shift), (y, weight, offset, out) = (torch.rand(shape, device=device).double() for shape in ((2, n), (4, m)))
    backend, A, w = kernels.backend_for(X), torch.cat([X - shift, torch.ones_like(y)[:, None]], 1), w / n
    logits = A[:, :-1] @ w + 0.25
    assert_near(backend.product(X, shift, w, True, False), A[:, :-1].square() @ w)
    assert_near(backend.product(X, shift, y, False, True), y @ A[:, :-1])
    assert_near(backend.normal_product(X, weight, w, 0.25, shift, out), (weight * logits) @ A)
    assert_near(out, logits)
    weight[3], X[3] = 0, torch.nan
    total, gradient = backend.linear(X, Labels(y, weight, None, offset), w, 0.25, shift, out, True)
    logits += offset
    assert_near(torch.as_tensor(total, dtype=torch.float64), weight @ (logits.exp().log1p() - y * logits))
    assert_near(out, weight * (logits.sigmoid() - y))
    assert_near(gradient, out @ A)
