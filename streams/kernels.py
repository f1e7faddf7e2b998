"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Its first parameter is for numba, and callers leave it out.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic


def compiled(*, allocates: bool = False, **options: Any) -> Callable[[_Function], _Function]:
    """A kernel that never allocates goes without numba's reference counts, which would otherwise
    be kept for every array at every call and take half of the time."""
    options |= {"nogil": True, "error_model": "numpy", "_nrt": allocates}
    decorator: Any = numba.njit(**options)
    return decorator  # type: ignore[no-any-return]


def kernel(function: _Function) -> _Function:
    """Called from Python, and cached on disk."""
    return compiled(cache=True)(function)


def step(function: _Function) -> _Function:
    """Called from a kernel, and compiled into it."""
    return compiled(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start bringing `array.flat[index]` into the cache. It reads nothing, so any index will do."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data, i32 = context.make_array(array)(context, builder, arguments[0]).data, ir.IntType(32)
        item = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [item.type, i32, i32, i32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [item, i32(0), i32(3), i32(1)])  # read, keep, data

    return types.void(array, types.intp), build
