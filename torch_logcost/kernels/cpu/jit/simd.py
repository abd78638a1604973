"""SIMD vectors for numba, so that the formula vectorises whatever the options and dtypes.

A vector takes Python's operators, and a number beside it takes the vector's precision. Vectors may
be wider than a register: LLVM splits them, which interleaves independent chains of work.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def primitive(define: Callable[..., Any]) -> Any:
    """A numba intrinsic from `define(*types)`, which gives the result type and `emit(builder, *values)`."""

    def typer(typing_context: Any, *packed: Any) -> Any:
        argument_types = packed[0] if len(packed) == 1 and isinstance(packed[0], types.StarArgTuple) else packed
        result, emit = define(*argument_types)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            builder.numba = context
            value = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value() if value is None else value

        return result(types.StarArgTuple.from_types(argument_types)), generate

    typer.__name__ = define.__name__
    return intrinsic(prefer_literal=True)(typer)


def pick(builder: Any, value: Any, lanes: Sequence[int], second: Any = None) -> Any:
    """The chosen lanes of `value`, followed by `second`, as a new vector."""
    chosen = ir.Constant(ir.VectorType(INDEX, len(lanes)), list(lanes))
    return builder.shuffle_vector(value, value if second is None else second, chosen)


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, INDEX(0))
    return pick(builder, single, [0] * lanes)


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    return splat(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)


def _define_operator(function: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    @infer_global(function)
    class Typing(AbstractTemplate):
        def generic(self, operands: Any, _: Any) -> Any:
            vector = next((kind for kind in operands if isinstance(kind, Vector)), None)
            if vector is None or not all(isinstance(kind, Vector | types.Number) for kind in operands):
                return None
            return (Vector(types.boolean, vector.lanes) if compares else vector)(*operands)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = next(kind for kind in signature.args if isinstance(kind, Vector))
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, value, kind, vector) for value, kind in pairs))

    for operands in [(Vector,), (Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
        lower_builtin(function, *operands)(lower)


# `contract` allows fused multiply-adds. Any other fast-math flag breaks infinities or exp's rounding.
_FUSE = ("contract",)
for _add in (operator.add, operator.iadd):
    _define_operator(_add, lambda builder, a, b: builder.fadd(a, b, flags=_FUSE))
_define_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_FUSE))
_define_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FUSE))
_define_operator(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define_operator(operator.neg, lambda builder, a: builder.fneg(a))
_define_operator(operator.and_, lambda builder, a, b: builder.and_(a, b))
_define_operator(operator.or_, lambda builder, a, b: builder.or_(a, b))
for _sign, _name in {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}.items():
    _define_operator(getattr(operator, _name), lambda builder, a, b, sign=_sign: builder.fcmp_ordered(sign, a, b), True)


@primitive
def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    vector = if_true if isinstance(if_true, Vector) else if_false

    def emit(builder: Any, chosen: Any, a: Any, b: Any) -> Any:
        a = _as_vector(builder.numba, builder, a, if_true, vector)
        return builder.select(chosen, a, _as_vector(builder.numba, builder, b, if_false, vector))

    return vector, emit


def _as_bits(vector: Vector) -> tuple[Any, Any]:
    """The integer type of the same size, and the mantissa's length in each lane."""
    integers = ir.VectorType(ir.IntType(vector.dtype.bitwidth), vector.lanes)
    return integers, ir.Constant(integers, [23 if vector.dtype.bitwidth == 32 else 52] * vector.lanes)


@primitive
def low_bits_as_exponent(vector: Any) -> Any:
    integers, mantissa = _as_bits(vector)
    return vector, lambda builder, x: builder.bitcast(builder.shl(builder.bitcast(x, integers), mantissa), x.type)


@primitive
def exponent_bits(vector: Any) -> Any:
    """The biased exponent of a positive number."""
    integers, mantissa = _as_bits(vector)

    def emit(builder: Any, x: Any) -> Any:
        field = builder.lshr(builder.bitcast(x, integers), mantissa)
        return builder.sitofp(builder.trunc(field, ir.VectorType(INDEX, vector.lanes)), x.type)

    return vector, emit


@primitive
def every(condition: Any) -> Any:
    word = ir.IntType(condition.lanes)
    return types.boolean, lambda builder, x: builder.icmp_unsigned("==", builder.bitcast(x, word), word(-1))


def lanes_below(builder: Any, count: Any, lanes: int) -> Any:
    bounded = builder.select(builder.icmp_signed("<", count, count.type(lanes)), count, count.type(lanes))
    numbers = ir.Constant(ir.VectorType(INDEX, lanes), list(range(lanes)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(bounded, INDEX), lanes))


@primitive
def first(vector: Any, count: Any) -> Any:
    """The vector with its lanes from `count` on set to zero."""
    return vector, lambda builder, x, n: builder.select(lanes_below(builder, n, vector.lanes), x, x.type(None))


@primitive
def repeat(vector: Any, times: Any) -> Any:
    """(a, b) → (a, b, a, b): one row, for every row of a tile."""
    lanes = list(range(vector.lanes)) * times.literal_value
    return Vector(vector.dtype, len(lanes)), lambda builder, x, _: pick(builder, x, lanes)


def _fold(builder: Any, value: Any, run: int, lanes: int) -> Any:
    """Adds neighbouring runs of lanes, pairwise, until `lanes` are left."""
    while value.type.count > lanes:
        every = range(value.type.count)
        even, odd = ([lane for lane in every if lane // run % 2 == side] for side in (0, 1))
        value = builder.fadd(pick(builder, value, even), pick(builder, value, odd), flags=_FUSE)
    return value


@primitive
def row_sums(tile: Any, rows: Any) -> Any:
    count = rows.literal_value

    def emit(builder: Any, x: Any, _: Any) -> Any:
        while x.type.count > count:
            x = _fold(builder, x, x.type.count // count // 2, x.type.count // 2)
        return x

    return Vector(tile.dtype, count), emit


@primitive
def column_sums(tile: Any, rows: Any) -> Any:
    width = tile.lanes // rows.literal_value
    return Vector(tile.dtype, width), lambda builder, x, _: _fold(builder, x, width, width)


@primitive
def total(vector: Any) -> Any:
    """The sum of the lanes, as a float64."""

    def emit(builder: Any, x: Any) -> Any:
        while x.type.count > 1:
            x = _fold(builder, x, x.type.count // 2, x.type.count // 2)
        return builder.numba.cast(builder, builder.extract_element(x, INDEX(0)), vector.dtype, types.float64)

    return types.float64, emit


@primitive
def length(vector: Any) -> Any:
    return types.int64, lambda builder, _: ir.IntType(64)(vector.lanes)
