"""Gives freed memory back to the system.

glibc keeps what each thread has ever freed, so the passing copies behind a checkpoint or a version
would count against a worker for good.
"""

import asyncio
import ctypes

_EVERY_S = 2.0


def trim() -> None:
    if release := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        release(0)


async def keep_trimming() -> None:
    while True:
        await asyncio.sleep(_EVERY_S)
        await asyncio.to_thread(trim)
