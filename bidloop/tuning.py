"""Settings for a whole process, which only our own commands may make."""

import ctypes
import platform
from typing import Any

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # glibc's numbers for mallopt


def tune_process() -> None:
    _keep_freed_memory()
    _load_kernels_quickly()


def _keep_freed_memory() -> None:
    """Each batch needs the arrays that the last one freed. By default glibc hands those back to
    the system, which then clears every page again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        mallopt(_TRIM_THRESHOLD, 256 << 20)
        mallopt(_ARENA_MAX, 1)


def _load_kernels_quickly() -> None:
    """numba imports all of its compiler's rules, and SciPy with them, before it looks into its
    cache. That takes a second. A cached kernel needs only the runtime, and compiling imports the
    rules by itself."""
    from numba.core import caching
    from numba.core.runtime.nrt import rtsys

    def load_overload(cache: Any, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with cache._guard_against_spurious_io_errors():
            return cache._load_overload(signature, context)

    if {"_load_overload", "_guard_against_spurious_io_errors"} <= vars(caching.Cache).keys():
        caching.Cache.load_overload = load_overload  # type: ignore[method-assign]
