"""Moves SIMD vectors from and to tensors of any dtype, converting on the way.

An absent operand is None: loading it gives None and storing to it does nothing, at compile time.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from .inlining import inline
from .simd import INDEX, Vector, lanes_below, pick, primitive, splat

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
WHOLE = 2**20  # a count that no vector reaches, so that the test for an edge compiles away
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32
# On an x86 without this, LLVM would call a float16 routine that numba does not link.
HAS_FLOAT16 = "+f16c" in _FEATURES or not _TRIPLE.startswith("x86")

# numba has no 16-bit floats on the CPU, so they travel as named integers.
_FLOAT16, _BFLOAT16 = types.Integer("half", 16, False), types.Integer("bhalf", 16, False)


def pointer_type(dtype: torch.dtype) -> Any:
    special = {torch.float16: _FLOAT16, torch.bfloat16: _BFLOAT16, torch.bool: types.uint8}
    return types.CPointer(special.get(dtype) or getattr(types, str(dtype).removeprefix("torch.")))


def _convert(builder: Any, value: Any, source: Any, target: Any) -> Any:
    lanes = value.type.count
    words, floats, halves = (ir.VectorType(kind, lanes) for kind in (INDEX, ir.FloatType(), ir.HalfType()))
    wanted = ir.VectorType(builder.numba.get_data_type(target), lanes)
    sixteen = words([16] * lanes)
    if source == target:
        return value
    if source == _FLOAT16:
        return builder.fpext(builder.bitcast(value, halves), wanted)
    if source == _BFLOAT16:
        single = builder.bitcast(builder.shl(builder.zext(value, words), sixteen), floats)
        return _convert(builder, single, types.float32, target)
    if isinstance(source, types.Integer):
        return (builder.sitofp if source.signed else builder.uitofp)(value, wanted)
    if target == _FLOAT16:
        return builder.bitcast(builder.fptrunc(value, halves), wanted)
    if target == _BFLOAT16:
        bits = builder.bitcast(value, words)
        odd = builder.and_(builder.lshr(bits, sixteen), words([1] * lanes))
        nearest_even = builder.add(bits, builder.add(odd, words([0x7FFF] * lanes)))
        is_nan = builder.fcmp_unordered("uno", value, value)
        rounded = builder.select(is_nan, words([0x7FC00000] * lanes), nearest_even)
        return builder.trunc(builder.lshr(rounded, sixteen), wanted)
    return (builder.fpext if target.bitwidth > source.bitwidth else builder.fptrunc)(value, wanted)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _masked(action: str, kind: Any) -> str:
    return f"llvm.masked.{action}.v{kind.count}{kind.element.intrinsic_name}.p0"


def _load_rows(builder: Any, addresses: list[Any], count: Any, lanes: int, element: Any) -> Any:
    """`lanes` items from each address, end to end. Items from `count` on are not touched, and give 0."""
    kind = ir.VectorType(builder.numba.get_data_type(element), lanes)
    addresses = [builder.bitcast(address, kind.as_pointer()) for address in addresses]

    def read_part() -> Any:
        rest = INDEX(1), lanes_below(builder, count, lanes), kind(None)
        return _join(builder, [_call(builder, _masked("load", kind), kind, at, *rest) for at in addresses])

    def read_whole() -> Any:
        return _join(builder, [builder.load(at, align=1, typ=kind) for at in addresses])

    return _either(builder, count, lanes, read_whole, read_part)


def _either(builder: Any, count: Any, needed: int, whole: Callable[[], Any], part: Callable[[], Any]) -> Any:
    """`whole()` where count ≥ needed, which is the fast and usual case, and `part()` at an edge."""
    outcomes = []
    with builder.if_else(builder.icmp_signed(">=", count, count.type(needed)), likely=True) as branches:
        for branch, emit in zip(branches, (whole, part), strict=True):
            with branch:
                outcomes.append((emit(), builder.block))
    merged = builder.phi(outcomes[0][0].type)
    for outcome in outcomes:
        merged.add_incoming(*outcome)
    return merged


def _join(builder: Any, rows: list[Any]) -> Any:
    while len(rows) > 1:
        rows = [pick(builder, a, range(2 * a.type.count), b) for a, b in zip(rows[::2], rows[1::2], strict=True)]
    return rows[0]


@primitive
def load(pointer: Any, index: Any, count: Any, like: Any) -> Any:
    """pointer[index : index + count], as a vector of `like`'s kind. A number stands for itself."""
    if not isinstance(pointer, types.CPointer):
        return pointer, lambda builder, value, *_: value

    def emit(builder: Any, base: Any, start: Any, n: Any, _: Any) -> Any:
        value = _load_rows(builder, [builder.gep(base, [start])], n, like.lanes, pointer.dtype)
        return _convert(builder, value, pointer.dtype, like.dtype)

    return like, emit


@primitive
def load_tile(pointer: Any, stride: Any, columns: Any, like: Any, height: Any) -> Any:
    """`height` rows of a matrix, each of `like`'s kind, where `columns` items are left in a row; 0 past them."""
    count = height.literal_value

    def emit(builder: Any, base: Any, step: Any, columns_left: Any, *_: Any) -> Any:
        addresses = [builder.gep(base, [builder.mul(step.type(r), step)]) for r in range(count)]
        tile = _load_rows(builder, addresses, columns_left, like.lanes, pointer.dtype)
        return _convert(builder, tile, pointer.dtype, like.dtype)

    return Vector(like.dtype, like.lanes * count), emit


@primitive
def load_column(pointer: Any, step: Any, rows: Any, like: Any, height: Any) -> Any:
    """A tile whose row r is pointer[r · step] throughout. From row `rows` on, it repeats the last."""
    count = height.literal_value

    def emit(builder: Any, base: Any, stride: Any, rows_left: Any, *_: Any) -> Any:
        def spread(r: Any) -> Any:
            row = builder.select(builder.icmp_signed("<", r, rows_left), r, builder.sub(rows_left, r.type(1)))
            return splat(builder, builder.load(builder.gep(base, [builder.mul(row, stride)])), like.lanes)

        return _convert(
            builder, _join(builder, [spread(stride.type(r)) for r in range(count)]), pointer.dtype, like.dtype
        )

    return Vector(like.dtype, like.lanes * count), emit


def _store(builder: Any, value: Any, address: Any, count: Any) -> None:
    kind = value.type
    address = builder.bitcast(address, kind.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, count.type(kind.count)), likely=True) as (whole, part):
        with whole:
            builder.store(value, address, align=1)
        with part:
            mask = lanes_below(builder, count, kind.count)
            _call(builder, _masked("store", kind), ir.VoidType(), value, address, INDEX(1), mask)


@primitive
def store(pointer: Any, index: Any, count: Any, vector: Any) -> Any:
    """pointer[index : index + count] = vector."""

    def emit(builder: Any, base: Any, start: Any, n: Any, value: Any) -> None:
        if pointer != types.none:
            _store(builder, _convert(builder, value, vector.dtype, pointer.dtype), builder.gep(base, [start]), n)

    return types.none, emit


@primitive
def store_sum(pointer: Any, addend: Any, count: Any, vector: Any) -> Any:
    """pointer[:count] = addend[:count] + vector, in the precision of the two pointers."""

    def emit(builder: Any, address: Any, source: Any, n: Any, value: Any) -> None:
        before = _load_rows(builder, [source], n, vector.lanes, pointer.dtype)
        _store(builder, builder.fadd(before, _convert(builder, value, vector.dtype, pointer.dtype)), address, n)

    return types.none, emit


@inline
def accumulate(pointer: Any, index: int, count: int, vector: Any) -> None:
    store_sum(advance(pointer, index), advance(pointer, index), count, vector)


@primitive
def scratch(like: Any, count: Any) -> Any:
    """Stack space for `count` items of the dtype of a pointer or vector."""

    def emit(builder: Any, *_: Any) -> Any:
        space = cgutils.alloca_once(builder, builder.numba.get_data_type(like.dtype), count.literal_value)
        space.align = 64
        return space

    return types.CPointer(like.dtype), emit


@primitive
def prefetch(pointer: Any, stride: Any, count: Any, locality: Any) -> Any:
    """Asks for `count` lines, `stride` items apart: to L1 at locality 3, to L2 at 2. Any address is safe."""

    def emit(builder: Any, base: Any, step: Any, *_: Any) -> None:
        read, data = INDEX(0), INDEX(1)
        for line in range(count.literal_value):
            address = builder.bitcast(builder.gep(base, [builder.mul(step.type(line), step)]), cgutils.voidptr_t)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, INDEX(locality.literal_value), data)

    return types.none, emit


@primitive
def fills_line(pointer: Any, like: Any) -> Any:
    """Whether a vector of this kind is loaded from a whole cache line's worth of the pointer's items."""
    return types.boolean, lambda *_: ir.IntType(1)(pointer.dtype.bitwidth * like.lanes >= 512)


@primitive
def advance(pointer: Any, items: Any) -> Any:
    """pointer + items. None and numbers stay as they are."""
    if not isinstance(pointer, types.CPointer):
        return pointer, lambda builder, value, _: value
    return pointer, lambda builder, base, n: builder.gep(base, [n])


@primitive
def register(pointer: Any) -> Any:
    """One register of zeros in the precision that the pointer's dtype computes in."""
    dtype = types.float64 if pointer.dtype == types.float64 else types.float32
    vector = Vector(dtype, 8 * REGISTER_BYTES // dtype.bitwidth)
    return vector, lambda builder, _: builder.numba.get_constant_null(vector)
