"""Compiles the kernels that some work would launch, and reads their machine code.

No GPU is needed: Triton's own dispatch specialises each launch, and stops short of loading it.
"""

import functools
import json
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from torch_logcost.kernels.gpu import first_use, sweep


def compile_only(monkeypatch, architecture):
    """From here on a launch runs nothing, and adds its kernel to the list that this gives."""
    target, kernels, run = GPUTarget("cuda", architecture, 32), [], JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: architecture, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    def replacement(kernel, *arguments, warmup, **options):
        kernels.append(Assembly(run(kernel, *arguments, warmup=True, **options), options))

    monkeypatch.setattr(first_use, "_passed", mock.MagicMock(**{"__contains__.return_value": True}))
    monkeypatch.setattr(JITFunction, "run", replacement)
    return kernels


class Assembly:
    def __init__(self, binary, options):
        self.ptx, self.ttir, self.ttgir = (binary.asm[stage] for stage in ("ptx", "ttir", "ttgir"))
        self._cubin, self.options, self.threads = binary.asm["cubin"], options, 32 * options["num_warps"]

    def __repr__(self):
        return f"{self.registers} registers, {self.spilled_bytes} bytes spilled"

    @property
    def is_coalesced(self):
        """Whether neighbouring threads read X along the axis on which it is contiguous, 32 bytes or a row at a time."""
        layout = re.search(r"tt.load .* : tensor<(?:\d+x){4}!tt.ptr<\w+>, (#\w+)>", self.ttgir)[1]
        own, lanes, _, order = map(json.loads, re.findall(r"\[.*?\]", re.search(f"{layout} = (.*)", self.ttgir)[1]))
        axis = abs(3 * sweep.DEALS_LAST_AXIS_FIRST.value - (not self.options["BY_ROWS"]))
        return self.options["SPAN"] == 1 or (
            order[0] == axis and own[axis] * lanes[axis] >= min(8, self.options["SPAN"])
        )

    @functools.cached_property
    def _listing(self):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "kernel.cubin").write_bytes(self._cubin)
            tool = triton.knobs.nvidia.cuobjdump.path
            return subprocess.run(
                [tool, "-sass", "-res-usage", path], capture_output=True, text=True, check=True
            ).stdout

    @property
    def registers(self):
        return int(re.search(r"REG:(\d+)", self._listing)[1])

    @property
    def spilled_bytes(self):
        return int(re.search(r"STACK:(\d+)", self._listing)[1])

    @functools.cached_property
    def hot_path(self):
        """The instructions of the outermost loop."""
        code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) *;", self._listing)}
        end = max(at for at, text in code.items() if "EXIT" in text)  # what follows is for rare cases
        jumps = [
            (int(text.split()[-1], 16), at) for at, text in code.items() if re.search(r"\bBRA ", text) and at < end
        ]
        start, stop = max(jumps, key=lambda jump: jump[1] - jump[0])
        assert start < stop
        return [text for at, text in code.items() if start <= at <= stop]

    @property
    def entries(self):
        """That one thread takes on the hot path."""
        shape = [self.options.get(name, 1) for name in ("BLOCK", "DEPTH", "CHUNKS", "ROWS", "SPAN")]
        return functools.reduce(int.__mul__, shape) / self.threads

    def per_entry(self, pattern=""):
        return sum(bool(re.search(pattern, text)) for text in self.hot_path) / self.entries
