"""A row's factors as one SIMD vector, for numba kernels.

numba does not vectorise a loop of eight over a table that it also writes to. With these the
FM learns four times as fast. `lanes` is a tuple with an item per factor, since a tuple's length
is part of its type. With no factors, loads give zero and stores do nothing.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from streams.kernels import intrinsic

_FLAGS = ("contract", "reassoc", "nsz")
_I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        self.llvm = ir.VectorType(ir.FloatType(), max(count, 1))
        super().__init__(f"Vector({count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, kind.llvm)  # type: ignore[no-untyped-call]


@intrinsic
def zeros(typing: Any, lanes: Any) -> Any:
    vector = Vector(len(lanes))
    return vector(lanes), lambda *_: ir.Constant(vector.llvm, None)


@intrinsic
def load(typing: Any, table: Any, row: Any, column: Any, lanes: Any) -> Any:
    """table[row, column : column + len(lanes)]"""
    vector = Vector(len(lanes))

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not vector.count:
            return ir.Constant(vector.llvm, None)
        return builder.load(_address(context, builder, table, arguments, vector.llvm), align=4)

    return vector(table, types.intp, types.intp, lanes), build


@intrinsic
def item(typing: Any, table: Any, row: Any, column: Any) -> Any:
    """table[row, column], in a loop that must not become gathers: on many CPUs those are slower
    than one read after another."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, table, arguments, context.get_data_type(table.dtype))
        return builder.load_atomic(address, "unordered", table.dtype.bitwidth // 8)

    return table.dtype(table, types.intp, types.intp), build


@intrinsic
def store(typing: Any, table: Any, row: Any, column: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if vector.count:
            address = _address(context, builder, table, arguments, vector.llvm)
            builder.store(arguments[3], address, align=4)

    return types.void(table, types.intp, types.intp, vector), build


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), vector.llvm])
        name = f"llvm.vector.reduce.fadd.v{vector.llvm.count}f32"
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        nothing = ir.Constant(ir.FloatType(), -0.0)
        if not vector.count:
            return nothing
        return builder.call(function, [nothing, arguments[0]], fastmath=_FLAGS)

    return types.float32(vector), build


@intrinsic
def add_moments(typing: Any, sums: Any, at: Any, x: Any, first: Any, second: Any) -> Any:
    """sums.flat[at : at + 2] += first · x, second · x², in float64."""
    pair = ir.VectorType(ir.DoubleType(), 2)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def both(low: Any, high: Any) -> Any:
            vector = builder.insert_element(ir.Constant(pair, None), low, _I32(0))
            return builder.insert_element(vector, high, _I32(1))

        array, place, value, *scales = arguments
        data = context.make_array(sums)(context, builder, array).data
        address = builder.bitcast(builder.gep(data, [place]), pair.as_pointer())
        powers = both(value, builder.fmul(value, value))
        added = builder.fmul(powers, both(*scales), flags=_FLAGS)
        before = builder.load(address, align=8)
        builder.store(builder.fadd(before, added, flags=_FLAGS), address, align=8)

    return types.void(sums, types.intp, types.float64, types.float64, types.float64), build


def _address(context: Any, builder: Any, table: Any, arguments: Any, item: Any) -> Any:
    array = context.make_array(table)(context, builder, arguments[0])
    first = cgutils.get_item_pointer(context, builder, table, array, arguments[1:3])
    return builder.bitcast(first, item.as_pointer())


def _define(operation: Callable[..., Any], instruction: str) -> None:
    """Let a vector be combined with another, or with a number on its right."""

    @intrinsic
    def combine(typing: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first, second = arguments
            if not isinstance(right, Vector):
                single = builder.insert_element(ir.Constant(left.llvm, None), second, _I32(0))
                everywhere = ir.Constant(ir.VectorType(_I32, left.llvm.count), None)
                second = builder.shuffle_vector(single, single, everywhere)
            return getattr(builder, instruction)(first, second, flags=_FLAGS)

        return left(left, right if isinstance(right, Vector) else types.float32), build

    @overload(operation, strict=False, jit_options={"forceinline": True})
    def on_vectors(left: Any, right: Any) -> Any:
        return (lambda left, right: combine(left, right)) if isinstance(left, Vector) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
