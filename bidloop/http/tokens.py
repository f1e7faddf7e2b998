"""Bearer tokens."""

import hmac
import ipaddress

from aiohttp import web

from bidloop.http.answers import Refusal
from bidloop.http.limits import SHORTEST_TOKEN
from bidloop_contract.errors import InputError


def check_token(token: str | None, host: str, variable: str) -> None:
    """A server needs one off loopback. `variable` is where it comes from."""
    if token is None and not is_loopback(host):
        raise InputError(
            f'Other machines can reach "{host}", so the server needs a token. '
            f"Set {variable} to a random text of at least {SHORTEST_TOKEN} characters."
        )
    if token is not None and not (
        len(token) >= SHORTEST_TOKEN and all("!" <= c <= "~" for c in token)
    ):
        raise InputError(
            f"{variable} must have at least {SHORTEST_TOKEN} ASCII characters, and no spaces."
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bearer_token(request: web.BaseRequest) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def is_same(shown: str, token: str) -> bool:
    """In a time that does not tell how much of it is right."""
    return hmac.compare_digest(shown.encode(errors="replace"), token.encode(errors="replace"))


def unauthorized(problem: str) -> Refusal:
    return Refusal(401, problem, {"WWW-Authenticate": "Bearer"})
