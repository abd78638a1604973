"""Compiles a kernel's helpers as far as LLVM's IR, so that only the finished kernel is optimised and assembled.

Left to itself, numba does both for each helper, and again for each caller that inlines it.
"""

from typing import Any

from numba.core import codegen, compiler
from numba.extending import register_jitable


class _Unbuilt(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _AsFarAsIR(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx  # a copy for this function alone
        self.state.library = _Unbuilt(context.codegen(), function.__qualname__)
        # numba files the IR under a built-in method, which must be a new one. Python never calls a helper.
        context.get_executable = lambda *_: object().__sizeof__
        return super().compile_extra(function)


CALLED = {"pipeline_class": _AsFarAsIR, "error_model": "numpy", "no_cfunc_wrapper": True}
INLINED = CALLED | {"forceinline": True}
inline = register_jitable(**INLINED)
