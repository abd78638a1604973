"""The package as a whole: its layers, and what earlier releases saved."""

import ast
import importlib.metadata
import importlib.util
import pickle

import pytest
import torch
from reference import ROOT, assert_near, base_data, torch_cost

import torch_logcost
from torch_logcost import Inference, Status, fit

LAYERS = ["formula", "kernels", "costs", "tabular", "modules", "training", "model_file", "sklearn", "cli"]


def imports(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{home}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    forbidden = [f"torch_logcost.{later}." for later in LAYERS[LAYERS.index(layer) + 1 :]]
    forbidden += ["torch.", "argparse."] * (layer == "tabular") + ["torch._"]
    paths = [*(ROOT / "torch_logcost").glob(f"{layer}.py"), *(ROOT / "torch_logcost" / layer).rglob("*.py")]
    assert [(path.name, name) for path in paths for name in imports(path) if f"{name}.".startswith((*forbidden,))] == []


def test_the_version():
    assert torch_logcost.__version__ == importlib.metadata.version("torch-logcost")


def test_pickles_of_the_first_release_open_whole():
    saved = pickle.loads((ROOT / "tests/fixtures/pickles_0.1.0.pkl").read_bytes())
    X, y = base_data()
    result, expected = saved["result"], fit(X, y)
    assert result.status is Status.CONVERGED and result.column_names == ["a", "b"]
    assert str(result).splitlines()[1:] == str(expected).splitlines()[1:]
    assert_near(result.unit(X), expected.unit(X), 1e-7)
    with pytest.raises(ValueError, match="pickled"):
        result.inference()
    assert "by column 3," in saved["separated"].message and "columns 0, 2." in saved["separated"].message
    assert isinstance(saved["inference"], Inference)
    assert_near(saved["inference"].upper, expected.inference().upper, 1e-7)

    z, target = saved["unit"](torch.randn(5, 2)), torch.rand(5, 3)
    assert_near(saved["loss"](z, target), torch_cost(z, target, pos_weight=torch.tensor(2), label_smoothing=0.1))
    assert_near(saved["number"](z, target), torch_cost(z, target, pos_weight=torch.tensor(3), reduction="sum"))
    assert saved["loaded"].feature_names[-1] == "city=Oslo" and saved["loaded"].predict_proba(torch.zeros(4)) > 0
