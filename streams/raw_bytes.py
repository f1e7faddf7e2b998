"""Reading and copying memory by address, many bytes at a time, for numba kernels.

Nothing here checks a bound: each caller says why its reads stay inside their buffer. The vector
operations are LLVM's own, so they compile for any CPU.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

# Its first parameter is for numba, and callers leave it out.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic

SPAN = 32
"""How many bytes `equal_at` and its kin look at."""
_BYTE, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_BYTES = ir.VectorType(_BYTE, SPAN)


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _reader(bits: int) -> Callable[..., Any]:
    @intrinsic
    def read(typing: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.zext(_load(builder, arguments[0], ir.IntType(bits)), _I64)

        return types.int64(types.int64), build

    return read


def _comparer(relation: str, signed: bool = False) -> Callable[..., Any]:
    @intrinsic
    def compare(typing: Any, address: Any, byte: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            single = builder.insert_element(ir.Constant(_BYTES, None), arguments[1], _I32(0))
            everywhere = ir.Constant(ir.VectorType(_I32, SPAN), None)
            others = builder.shuffle_vector(single, single, everywhere)
            related = builder.icmp_signed if signed else builder.icmp_unsigned
            return _bits(builder, related(relation, _load(builder, arguments[0], _BYTES), others))

        return types.int64(types.int64, types.uint8), build

    return compare


def _bits(builder: Any, truths: Any) -> Any:
    return builder.zext(builder.bitcast(truths, ir.IntType(SPAN)), _I64)


byte_at, four_at, eight_at = _reader(8), _reader(32), _reader(64)
"""So many bytes as an int64, the first one lowest."""
equal_at, above_at = _comparer("=="), _comparer(">")
"""A bit for each of the SPAN bytes from an address, the first one lowest."""

outside_at = _comparer("<", signed=True)
"""Likewise, for those that are below the given byte or beyond ASCII."""


@intrinsic
def unlike_at(typing: Any, address: Any, other: Any) -> Any:
    """Likewise, for those that differ from the bytes at another address."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        both = (_load(builder, argument, _BYTES) for argument in arguments)
        return _bits(builder, builder.icmp_unsigned("!=", *both))

    return types.int64(types.int64, types.int64), build


@intrinsic
def address_of(typing: Any, array: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(
            context.make_array(array)(context, builder, arguments[0]).data, _I64
        )

    return types.int64(array), build


@intrinsic
def first_bit(typing: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set, or 64."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.int64), build


@intrinsic
def fetch(typing: Any, address: Any) -> Any:
    """Start bringing an address into the cache. Any address will do."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], _BYTE.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])  # read, keep, data

    return types.void(types.int64), build


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        into, out_of = (builder.inttoptr(address, _BYTE.as_pointer()) for address in arguments[:2])
        cgutils.raw_memcpy(builder, into, out_of, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), build
