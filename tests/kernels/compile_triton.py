"""Compiles, for the architecture given, each kernel variant that the public functions ask for.

No GPU is needed: Triton's own dispatch specialises each launch, and stops short of loading it.
"""

import itertools
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from torch_logcost import bce_cost, focal_loss, kernels, log_loss, logistic_cost
from torch_logcost.kernels import gpu
from torch_logcost.kernels.contract import Labels
from torch_logcost.kernels.gpu.elementwise import _elementwise
from torch_logcost.kernels.gpu.linear import _linear

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
)
kernels._chosen["cpu"] = gpu
compiled = {}


def compile_only(run):
    def replacement(*arguments, warmup, **options):
        binary = run(*arguments, warmup=True, **options)
        compiled[binary.hash] = binary

    return replacement


for kernel in (_elementwise, _linear):
    kernel.run = compile_only(kernel.run)

for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
    z, y = torch.zeros(64, 48, dtype=dtype, requires_grad=True), torch.zeros(64, 48, dtype=dtype)
    everything = {"weight": y[:, :1], "pos_weight": y[0], "mask": y == 0, "label_smoothing": 0.1}
    alone = [{name: value} for name, value in everything.items()] if dtype == torch.float32 else []
    for options, reduction in itertools.product([{}, everything, *alone], ["mean", "none"]):
        bce_cost(z, y > 0 if options else y, reduction=reduction, **options).sum().backward()
    (focal_loss(z, y, gamma=1.5, mask=y == 0) + log_loss(z, y)).sum().backward()
    bce_cost(z.detach()[:, ::2], y.long()[:, ::2])
    for m, n in [(100, 1), (10**7, 30), (10**6, 768), (100, 16384)]:
        X, w = torch.empty(m, n, dtype=dtype), torch.zeros(n, dtype=dtype, requires_grad=True)
        logistic_cost(X, torch.zeros(m), w, 0.5)
    X, w = torch.zeros(48, 64, dtype=dtype).T, torch.zeros(48, dtype=torch.float64)
    logistic_cost(X, y[:, 0], w)
    gpu.linear(X, Labels(y[:, 0] > 0, y[:, 0].double(), y[:, 0], y[:, 0]), w, 0.5, w, w.new_empty(64), True)
huge = torch.zeros(1).expand(2**16, 2**16)
bce_cost(huge, huge)
assert "%size: i64" in list(compiled.values())[-1].asm["ttir"]

for binary in compiled.values():
    assert binary.asm["cubin"]
    forbidden = re.findall(r"\batom\.|\bred\.|\bmma\b|ex2\.approx|lg2\.approx|div\.full|div\.approx", binary.asm["ptx"])
    assert not forbidden, forbidden
    if re.search(r"tt.bitcast.*xf64>", binary.asm["ttir"]):
        # A float64 constant that passed through float32 would show in the range reduction.
        assert "2.1219444005469057E-4" in binary.asm["ttir"]
print(len(compiled))
