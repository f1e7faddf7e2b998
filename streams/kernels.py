"""How the kernels that scan and move rows are compiled.

They allocate nothing, so they go without numba's reference counts, which would otherwise be kept
for every array at every call and take half of the time.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])
_njit: Any = numba.njit  # its stubs lack these options


def kernel(function: _Function) -> _Function:
    """Called from Python, and cached on disk."""
    compiled: _Function = _njit(function, cache=True, nogil=True, error_model="numpy", _nrt=False)
    return compiled


def step(function: _Function) -> _Function:
    """Called from a kernel, and compiled into it."""
    compiled: _Function = _njit(
        function, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
    )
    return compiled
