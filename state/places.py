"""A folder or an S3-compatible bucket that all workers reach."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec

from bidloop_contract.errors import needs_extra


def open_place(place: str, purpose: str) -> tuple[Any, str]:
    """Its file system, and its path there."""
    with needs_extra("s3", f"{purpose} in S3"):
        kind = "s3" if place.startswith("s3://") else "file"
        files = fsspec.filesystem(kind, use_listings_cache=False)
    return files, place.removeprefix("s3://").rstrip("/")


@contextmanager
def reaching(what: str) -> Iterator[None]:
    """A failure of the store becomes an `OSError`."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp")):
            raise
        raise OSError(f"{what} cannot be reached: {error}") from None
