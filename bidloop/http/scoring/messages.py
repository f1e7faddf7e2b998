"""Requests and responses, as the routes see them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

JSON = b"content-type: application/json\r\n"


@dataclass(slots=True)
class Request:
    method: bytes
    path: bytes
    headers: dict[bytes, bytes]
    """By name in lower case."""
    body: bytes
    arrived: float
    """When its last byte was read, on `time.monotonic`."""


@dataclass(slots=True)
class Response:
    status: int
    body: bytes
    headers: bytes = JSON
    """Whole lines. They never hold text from a request."""


Outputs = dict[str, list[float]]
"""One request's share of a batch's scores."""

Reply = Callable[[Response], None]
"""Called once for each request."""


class Refusal(Exception):
    """A request that gets an error as its answer."""

    def __init__(self, status: int, message: str, headers: bytes = b"") -> None:
        super().__init__(message)
        self.response = Response(status, json.dumps({"error": message}).encode(), JSON + headers)


def json_response(content: object, status: int = 200) -> Response:
    return Response(status, msgspec.json.encode(content))


def read_object(body: bytes) -> dict[str, Any]:
    try:
        try:
            content = msgspec.json.decode(body)
        except msgspec.DecodeError:
            content = json.loads(body)  # slower, but takes the NaN that Python clients write
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise Refusal(400, "the body must be a JSON object")
    return content
