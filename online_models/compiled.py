"""numba's decorator, with the options that all kernels here share."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(*, allocates: bool = False, **options: Any) -> Callable[[_Function], _Function]:
    """A kernel that never allocates needs none of numba's runtime, and so does not count
    references to its arrays on every turn of its loop."""
    options |= {"nogil": True, "error_model": "numpy", "_nrt": allocates}
    decorator: Any = numba.njit(**options)
    return decorator  # type: ignore[no-any-return]
