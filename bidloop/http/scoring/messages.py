"""What both ways of asking for scores have in common."""

import json
from typing import Any

import msgspec

from bidloop.http.answers import Refusal

Outputs = dict[str, list[float]]
"""One request's share of a batch's scores."""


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
