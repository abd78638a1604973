"""Real processes on loopback."""

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ranks
from reference import ROOT, base_data, correlated, run_python

from torch_logcost import fit, fit_path

LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.slow
def test_three_ranks_with_an_empty_and_a_one_class_shard(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        runs = pool.map(
            lambda rank: run_python(ROOT / "tests/training/ranks.py", rank, tmp_path / "store", env=LOOPBACK), range(3)
        )
        first, second, third = (json.loads(run.stdout.splitlines()[-1]) for run in runs)
    assert first.pop("death").startswith("RuntimeError") and third.pop("death").startswith("RuntimeError")
    assert first == second == third

    for name, (X, y, options) in ranks.problems().items():
        findings, numbers = ranks.summary(X, y, **options)
        assert first[name][0] == findings, name
        assert first[name][1] == pytest.approx(numbers, rel=1e-6), name
    X, y = base_data(300)
    assert first["path"] == pytest.approx([fit(X, y, l2=l2).cost for l2 in (1, 0.01)], rel=1e-12)
    alone = fit_path(*correlated(300, 2000), l1s=ranks.WIDE_PATH)
    assert first["wide path"] == pytest.approx([result.cost for result in alone], rel=1e-12)
    assert first["ddp"] == pytest.approx(ranks.ddp_gradient(X, y, lambda unit: unit), rel=1e-12)
    assert first["frame"] == repr(fit(*ranks.sorted_frame()).inference())
    causes = ["X[0, 0] is nan", "(5,)", "is 2", "number of columns is 1", "l2 is [(0.0, 1.0)]", "TypeError"]
    for error, cause in zip(first["errors"], causes, strict=True):
        assert "rank 1" in error and cause in error


@pytest.mark.slow
def test_the_example_under_torchrun(tmp_path):
    X, y = base_data()
    for shard in range(3):
        np.savez(tmp_path / f"{shard}.npz", X=X[shard::3], y=y[shard::3])
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    shown = run_python(*launch, ROOT / "scripts/fit_shards.py", *tmp_path.glob("*.npz"), env=LOOPBACK).stdout
    assert "converged" in shown and "J = 0.527104" in shown
