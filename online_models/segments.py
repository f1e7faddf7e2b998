"""Arrays with a row for each campaign. A row's number, its segment, is one more than the slot."""

import math
import mmap

import numpy as np
from numpy.typing import DTypeLike

from bidloop_contract.arrays import Array
from online_models.layout import Layout


def segment_count(layout: Layout) -> int:
    return layout.fields[0].rare_slot + 2


def sparse_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    """Only the pages that are written take memory. numpy's own would be of 2 MB each."""
    pages = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype).reshape(shape)
