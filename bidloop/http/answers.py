"""Answers in JSON, and refusals."""

import json
from collections.abc import Mapping

import msgspec
from aiohttp import web


def json_response(content: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(status=status, body=body, content_type="application/json")


class Refusal(Exception):
    """A request that gets `{"error": problem}` as its answer."""

    def __init__(self, status: int, problem: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(problem)
        self.status, self._headers = status, headers

    def response(self) -> web.Response:
        # Not with msgspec, which fails if the problem quotes half a surrogate pair.
        body = json.dumps({"error": str(self)}).encode()
        return web.Response(
            status=self.status, body=body, headers=self._headers, content_type="application/json"
        )
