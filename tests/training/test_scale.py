"""Sparse matrices, data larger than memory, and the memory that large work takes."""

import sys

import numpy as np
import pytest
import scipy.sparse
import torch
from reference import base_data, coefficients, labels, run_python
from sklearn.linear_model import LogisticRegression

from torch_logcost import LogisticUnit, fit, fit_path
from torch_logcost.training.data import blocks

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="memory is capped through Linux's RLIMIT_DATA")
# The limit counts what a process allocates, and not the pages of a file that it maps to read.
CAPPED = """
import re, resource, sys, numpy as np, torch
from torch_logcost import *
def cap(megabytes):
    held = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (held + megabytes * 10**6,) * 2)
"""


def test_text_like_data_matches_scikit_learn():
    random = np.random.default_rng(0)
    X = scipy.sparse.random_array((20_000, 300_000), density=1e-4, format="csr", random_state=random)  # 48 GB if dense
    y = labels(X @ random.standard_normal(X.shape[1]), random)
    for l2, result in zip((1e-3, 5e-5), fit_path(X, y, [1e-3, 5e-5]), strict=True):
        peer = LogisticRegression(C=1 / (l2 * len(y)), solver="newton-cg", tol=1e-11).fit(X, y)
        assert np.abs(result.unit(X).detach().numpy() - peer.decision_function(X)).max() < 1e-6


def test_repeated_sparse_entries_add_up_and_stay_untouched():
    X, y = base_data()
    halves = scipy.sparse.csr_array(
        (X.repeat(2, 1).ravel() / 2, np.tile([0, 0, 1, 1], len(X)), 4 * np.arange(len(X) + 1))
    )
    assert coefficients(fit(halves, y)) == pytest.approx(coefficients(fit(X, y)), rel=1e-9)
    assert halves.nnz == 4 * len(X)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_counts_in_an_unsigned_type(form):
    X, y = base_data(6000)
    counts, weight = np.abs(3 * X).astype("u2"), np.arange(6000) % 3
    expected = fit(counts.astype(float), y, sample_weight=weight)
    assert fit(form(counts), y, sample_weight=weight).cost == pytest.approx(expected.cost, rel=1e-12)
    unit = LogisticUnit.from_parameters(expected.unit.weight.expand(2, -1), expected.unit.bias.expand(2))
    assert unit.cost(form(counts), np.c_[y, y], sample_weight=weight).item() == pytest.approx(expected.cost)


def test_unsorted_columns_are_read_in_place(device):
    X, y = base_data()
    swapped = scipy.sparse.csr_array((X[:, ::-1].ravel(), np.tile([1, 0], len(X)), 2 * np.arange(len(X) + 1)))
    found, expected = fit(swapped, y, device=device), fit(X, y)
    assert coefficients(found) == pytest.approx(coefficients(expected), rel=1e-7)
    assert torch.allclose(found.inference().std_errors, expected.inference().std_errors)
    assert swapped.indices[:2].tolist() == [1, 0]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, lambda X: X.astype(">f8")])
def test_streaming_in_small_blocks_gives_the_same_fit(device, monkeypatch, form):
    X, y = base_data(9000)
    weight = np.arange(9000) // 3000  # whole blocks without weight
    expected = fit(X, y, sample_weight=weight)
    monkeypatch.setattr(blocks, "VIEW_ROWS", 1000)
    monkeypatch.setattr(blocks, "CARD_SHARE", 0)
    monkeypatch.setattr(blocks, "COPY_BYTES", {"cpu": 40_000, "cuda": 40_000})
    result = fit(form(X), 2 * y - 1, sample_weight=weight, device=device)
    assert coefficients(result) == pytest.approx(coefficients(expected), rel=1e-7)
    assert torch.allclose(result.inference().std_errors, expected.inference().std_errors)


@pytest.mark.slow
@linux_only
def test_a_memory_map_is_fitted_under_a_cap_of_a_tenth_of_it(tmp_path):
    random = np.random.default_rng(0)
    X = random.standard_normal((50_000, 40), dtype=np.float32)
    y = labels(X[:, 0] - X[:, 1], random)
    np.save(tmp_path / "X.npy", np.tile(X, (60, 1)))  # 480 MB
    np.save(tmp_path / "y.npy", np.tile(y, 60))
    program = """
X, y = np.load("X.npy", mmap_mode="r"), np.load("y.npy", mmap_mode="r")
fit(X[:500_000], y[:500_000]).inference()
cap(48)
try:
    sys.exit(f"the cap let {np.array(X).shape} through")
except MemoryError:
    result = fit(X, y)
print(result.cost, result.inference().std_errors[1].item())
"""
    cost, error = map(float, run_python("-c", CAPPED + program, cwd=tmp_path).stdout.split())
    (tmp_path / "X.npy").unlink()
    expected = fit(X, y)
    assert cost == pytest.approx(expected.cost, abs=1e-9)
    assert error == pytest.approx(expected.inference().std_errors[1].item() / 60**0.5, rel=1e-4)


@linux_only
def test_many_labels_never_hold_the_logits():
    program = """
unit, X = LogisticUnit(16, 40_000), torch.randn(4096, 16, requires_grad=True)  # 655 MB of logits
Y = torch.sparse_coo_tensor(torch.arange(4096).expand(2, -1), torch.ones(4096), (4096, 40_000))
unit.cost(X[:64], Y.index_select(0, torch.arange(64))).backward()
cap(64)
cost = unit.cost(X, Y)
cost.backward()
print(cost.item())
"""
    assert 0.69 < float(run_python("-c", CAPPED + program).stdout) < 0.8
