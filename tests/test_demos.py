"""Each demo's finding holds, and its picture is saved."""

import re

import pytest
from reference import ROOT, run_python


@pytest.fixture
def findings(tmp_path):
    def run(name):
        shown = run_python(ROOT / f"scripts/demos/{name}.py", cwd=tmp_path).stdout
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        lines = (line.split(": ") for line in shown.splitlines() if ": " in line)
        return {subject: [float(x) for x in re.findall(r"-?\d\.[\de+-]+|inf", text)] for subject, text in lines}

    return run


def test_only_our_loss_keeps_its_digits(findings):
    found = findings("loss")
    assert found["bce_cost"][0] < 5e-7 and found["torch's loss"][0] > 0.1 and found["naive formula"][0] > 0.1


@pytest.mark.slow
def test_squared_error_is_not_convex_and_stalls(findings):
    found = findings("squared_error")
    assert found["squared error"][0] < -1e-3 and found["squared error"][1] > 0.1
    assert found["cross entropy"][0] >= 0 and found["cross entropy"][1] < 1e-6


@pytest.mark.slow
def test_the_unit_is_a_network_that_needs_a_hidden_layer_for_xor(findings):
    found = findings("bridge")
    assert found["same path"][0] < 1e-6 and found["one unit"][0] < 0.8 and found["one hidden layer"][0] > 0.95


@pytest.mark.slow
def test_learnt_features_beat_pixels(findings):
    found = findings("network")
    assert found["network"][0] > 0.95
    assert 1 - found["probe on frozen features"][0] < 0.8 * (1 - found["probe on pixels"][0])
