"""Bearer tokens."""

import hmac

from aiohttp import web

from bidloop.http.answers import Refusal


def bearer_token(request: web.BaseRequest) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def is_same(shown: str, token: str) -> bool:
    """In a time that does not tell how much of it is right."""
    return hmac.compare_digest(shown.encode(errors="replace"), token.encode(errors="replace"))


def unauthorized(problem: str) -> Refusal:
    return Refusal(401, problem, {"WWW-Authenticate": "Bearer"})
