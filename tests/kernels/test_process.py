"""The kernels as guests in someone else's process: threads, forks, read-only installs, missing compilers."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import ROOT, assert_near, run_python, torch_cost

from torch_logcost import bce_cost, logistic_cost

ONE_COST = "import torch, torch_logcost as t; print(t.bce_cost(torch.tensor([-15.0]), torch.tensor([0])).item())"


def work(_=None):
    generator = torch.Generator().manual_seed(0)
    X, y = torch.randn(70_001, 33, generator=generator), torch.rand(70_001, generator=generator)
    z, w = X[:, 0].clone().requires_grad_(), X[0].clone().requires_grad_()
    costs = [bce_cost(z, y, mask=y > 0.1), logistic_cost(X, y, w, sample_weight=y), logistic_cost(X.double(), y, w)]
    costs.append(logistic_cost(X, X[:, :3] > 0, w.expand(3, -1)))
    return torch.cat([torch.stack(costs), *torch.autograd.grad(sum(costs), [z, w])]).detach()


def test_any_thread_count_gives_the_same_bits_and_stays_set(threads):
    results = []
    for count in (1, 2, 3, 7):
        threads(count)
        results.append(work())
        assert torch.get_num_threads() == count
    assert all(torch.equal(result, results[0]) for result in results)


def test_several_python_threads(threads):
    threads(2)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(result, work()) for result in pool.map(work, range(8)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
def test_a_forked_data_loader_worker(threads):
    threads(2)
    expected = work()
    loader = torch.utils.data.DataLoader(
        range(2), num_workers=2, collate_fn=work, multiprocessing_context="fork", timeout=120
    )
    assert [torch.equal(result, expected) for result in loader] == [True, True]


def test_an_install_with_nowhere_to_cache(tmp_path):
    shutil.copytree(ROOT / "torch_logcost", tmp_path / "torch_logcost", ignore=shutil.ignore_patterns("__pycache__"))
    blocked = tmp_path / "torch_logcost/kernels/cpu/jit/__pycache__"
    blocked.touch()  # a file in a folder's place stops even root
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    program = ONE_COST + f"; assert t.__file__.startswith({str(tmp_path)!r})"
    assert float(run_python("-c", program, cwd=tmp_path, env=os.environ | places).stdout) == pytest.approx(3.0590227e-7)
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.parametrize(
    ("damage", "warnings"),
    [
        ("sys.modules['numba'] = None", 1),
        ("import ctypes; ctypes.CDLL.torch_parallel_for = property(lambda _: 1 / 0)", 1),
        ("import numba.core.ccallback as c; c.CFunc.compile = None", 1),
        ("import mmap; del mmap.MADV_HUGEPAGE", 0),
    ],
)
def test_a_fault_in_the_environment_does_not_stop_the_loss(damage, warnings):
    program = f"""
import sys, torch, warnings
{damage}
warnings.simplefilter("always", UserWarning)
from torch_logcost import bce_cost, logistic_cost
z = torch.full((2**21,), -15.0, requires_grad=True)
print(bce_cost(z, 0).item(), logistic_cost(z[:, None], z > 0, z.new_ones(1)).item())
"""
    done = run_python("-c", program)
    assert list(map(float, done.stdout.split())) == pytest.approx([3.0590227e-7] * 2)
    assert done.stderr.count("UserWarning") == done.stderr.count("UserWarning: torch_logcost cannot") == warnings


@pytest.mark.slow
def test_a_damaged_or_unoptimised_cache_is_compiled_again(tmp_path):
    def cost(**settings):
        env = os.environ | {"NUMBA_CACHE_DIR": tmp_path} | settings
        return float(run_python("-W", "error", "-c", ONE_COST, env=env).stdout)

    expected = cost()
    (file,) = tmp_path.rglob("*.nbc")
    content, written = file.read_bytes(), file.stat().st_mtime_ns
    assert cost() == expected and file.stat().st_mtime_ns == written
    for damaged in (content[:500], content[:2000] + bytes(2000) + content[4000:]):
        file.write_bytes(damaged)
        assert cost() == expected and file.read_bytes() != damaged
    file.unlink()
    cost(NUMBA_OPT="0")
    unoptimised = file.read_bytes()
    assert cost() == expected and file.read_bytes() != unoptimised


def test_only_the_finished_kernel_is_assembled_and_numba_still_serves_the_user(tmp_path):
    program = f"""
import numba
from numba.core.codegen import JITCodeLibrary as Library
assemble = Library._finalize_specific
Library._finalize_specific = lambda self: (print(self.name), assemble(self))
{ONE_COST}
print(numba.njit(lambda x: divmod(x, 4))(7))
"""
    lines = run_python("-c", program, env=os.environ | {"NUMBA_CACHE_DIR": tmp_path}).stdout.splitlines()
    assert sum(line.startswith("_elementwise") for line in lines) == 1 and "sum_losses" not in lines
    assert lines[-1] == "(1, 3)"


def test_a_first_sparse_fit_warns_of_nothing():
    """torch gives its notices once in a process."""
    program = "import scipy.sparse as s, torch_logcost as t; print(t.fit(s.eye_array(4), [0, 1, 0, 1], l2=1).status)"
    assert run_python("-W", "error::UserWarning", "-c", program).stdout.strip() == "converged"


def test_importing_loads_no_compiler():
    program = (
        "from torch_logcost import *; import sys; print({'numba', 'triton', 'pyarrow', 'scipy'} & set(sys.modules))"
    )
    assert run_python("-c", program).stdout.strip() == "set()"


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512"
)
def test_the_kernels_for_narrower_registers():
    features = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    chosen = "(sizes_around or whole_line or dtype_rule or sample_misses or log_loss) and cpu or of_the_products"
    assert " passed" in run_python("-m", "pytest", "-qx", "-k", chosen, cwd=ROOT, env=os.environ | features).stdout


def test_the_default_dtype_does_not_matter():
    z, y = torch.randn(9), torch.rand(9)
    torch.set_default_dtype(torch.float64)
    try:
        cost = bce_cost(z, y, pos_weight=2)
    finally:
        torch.set_default_dtype(torch.float32)
    assert cost.dtype == torch.float32
    assert_near(cost, torch_cost(z, y, pos_weight=torch.tensor(2)))


def test_a_name_can_be_used_first_inside_a_compiled_function():
    program = """
import torch, torch_logcost
cost = torch.compile(lambda z: torch_logcost.bce_cost(z, torch.zeros_like(z)), fullgraph=True, backend="eager")
print(cost(torch.full((2**15,), -15.0)).item())
"""
    assert float(run_python("-c", program).stdout) == pytest.approx(3.0590227e-7)
