"""A request's body, within limits on its size and on the time that it takes."""

import asyncio

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from bidloop.http.answers import Refusal
from bidloop.http.limits import BODY_SECONDS


async def read_body(request: web.BaseRequest, limit: int) -> bytes:
    """As it was sent, in at most `limit` bytes."""
    if (request.content_length or 0) > limit:
        raise too_large(limit)
    try:
        body = request.content.read_nowait()
        if not request.content.at_eof():  # most come with their headers, and need no timer
            async with asyncio.timeout(BODY_SECONDS):
                body += await _read_up_to(request.content, limit + 1 - len(body))
    except TimeoutError:
        raise Refusal(408, f"the body took over {BODY_SECONDS} seconds") from None
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
        raise Refusal(400, "the body is cut off, or its chunks are malformed") from None
    if len(body) > limit:
        raise too_large(limit)
    return body


def too_large(limit: int) -> Refusal:
    size = f"{limit} bytes" if limit % (1 << 20) else f"{limit >> 20} MiB"
    return Refusal(413, f"the body is larger than {size}")


async def _read_up_to(content: StreamReader, size: int) -> bytes:
    try:
        return await content.readexactly(size)
    except asyncio.IncompleteReadError as ended:
        return ended.partial
