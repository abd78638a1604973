import importlib.util
import inspect
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from simulated import CARD, Card

from torch_logcost import kernels
from torch_logcost.cli.main import main
from torch_logcost.costs import logistic, many_labels
from torch_logcost.kernels import torch_ops

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BACKENDS = ["interpreter"] if INTERPRETED else ["cpu", "torch_ops", *["cuda"] * torch.cuda.is_available()]
needs_triton = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None and "TORCH_LOGCOST_REQUIRE_TRITON" not in os.environ,
    reason="Triton is not installed",
)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if INTERPRETED:  # the interpreter computes in NumPy, which warns of what a card does quietly
    np.seterr(all="ignore")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers share the cores, where spinning OpenMP threads would starve each other.
    torch.set_num_threads(1)
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_generate_tests(metafunc):
    """The simulated card serves the tests that use no autocast and no transform, which it cannot follow."""
    if "device" in metafunc.fixturenames:
        source = inspect.getsource(metafunc.function)
        is_simulated = not (INTERPRETED or re.search(r"autocast|torch\.func|gradcheck", source))
        simulated = [pytest.param("simulated", marks=pytest.mark.slow)] * is_simulated
        metafunc.parametrize("device", BACKENDS + simulated, indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    """Each back end in turn, as the device whose tensors reach it."""
    if request.param == "torch_ops":
        monkeypatch.setitem(kernels._chosen, "cpu", kernels.torch_ops)
    if request.param == "interpreter":
        from torch_logcost.kernels import gpu

        monkeypatch.setitem(kernels._chosen, "cpu", gpu)
    if request.param != "simulated":
        yield torch.device("cuda" if request.param == "cuda" else "cpu")
        return
    with simulated_card(monkeypatch):
        yield CARD


def simulated_card(monkeypatch):
    """It has Triton's kernels where they are interpreted, and else torch ops."""
    monkeypatch.setattr(kernels, "_chosen", kernels._chosen | ({} if INTERPRETED else {CARD: torch_ops}))
    return Card(monkeypatch)


@pytest.fixture(params=["interpreter" if INTERPRETED else "simulated"])
def card(monkeypatch):
    with simulated_card(monkeypatch) as simulated:
        yield simulated


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(torch_ops, "chunk_entries", lambda device: 64)
    monkeypatch.setattr(logistic, "SMALL_HEAD", -1)
    monkeypatch.setattr(many_labels, "TILE_WIDTH", 8)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def data():
    if "TORCH_LOGCOST_DATA" not in os.environ:
        pytest.skip("TORCH_LOGCOST_DATA does not name a folder of public data sets")
    return Path(os.environ["TORCH_LOGCOST_DATA"])


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `torch-logcost` in this process, in a scratch folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        assert main([str(argument) for argument in arguments]) == code, capsys.readouterr().err
        shown = capsys.readouterr()
        if code == 1:
            assert shown.err.startswith("error: ") and shown.err.count("\n") == 1 and not shown.out
        return json.loads(shown.out) if "--json" in arguments else shown

    return run
