"""A request's body, within limits on its size and on the time that it takes."""

import asyncio

from aiohttp import web
from aiohttp.http import HttpProcessingError

from bidloop.http.answers import Refusal
from bidloop.http.limits import BODY_SECONDS


async def read_body(request: web.Request) -> bytes:
    """As it was sent, and no larger than the application's `client_max_size`."""
    if (request.content_length or 0) > request.client_max_size:
        raise too_large(request.client_max_size)
    try:
        if request.content.is_eof():  # most come with their headers, and need no timer
            return await request.read()
        async with asyncio.timeout(BODY_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large(request.client_max_size) from None
    except TimeoutError:
        raise Refusal(408, f"the body took over {BODY_SECONDS} seconds") from None
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
        raise Refusal(400, "the body is cut off, or its chunks are malformed") from None


def too_large(limit: int) -> Refusal:
    size = f"{limit} bytes" if limit % (1 << 20) else f"{limit >> 20} MiB"
    return Refusal(413, f"the body is larger than {size}")
