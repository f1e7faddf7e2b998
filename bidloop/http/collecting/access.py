"""Who may write what. The secret itself never travels in a URL, which logs and strangers see."""

import hmac
from contextlib import suppress
from typing import Any

from aiohttp import web

from bidloop.http.collecting.bodies import Refused
from streams.errors import InputError
from streams.openrtb.billing import BILLING, open_notice
from streams.sealing import Seal

TOKEN_VARIABLE = "BIDLOOP_COLLECT_TOKEN"
SHORTEST_TOKEN = 16


def check_secret(secret: str) -> None:
    if len(secret) < SHORTEST_TOKEN:
        raise InputError(
            f"Set {TOKEN_VARIABLE} to a secret of at least {SHORTEST_TOKEN} characters, which "
            "senders have to show. One way to make it: openssl rand -hex 16"
        )


def route_token(secret: str, route: str) -> str:
    """Opens that route alone."""
    check_secret(secret)
    return hmac.digest(secret.encode(errors="replace"), route.encode(), "sha256").hex()[:32]


def check_token(request: web.Request, secret: str) -> None:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    in_header = scheme.lower() == "bearer"
    shown = bearer.strip() if in_header else request.query.get("token", "")
    is_secret = _same(shown, secret)
    if is_secret and not in_header:
        raise Refused(401, "a URL takes the route's own token, from bidloop collect --token-for")
    if not (is_secret or _same(shown, route_token(secret, request.path))):
        raise Refused(401, "the token is missing or wrong")


def read_billing(request: web.Request, secret: str) -> dict[str, Any]:
    """The impression that `billing_url` sealed. The sender adds only its price."""
    try:
        notice = open_notice(Seal(secret, BILLING), request.query.get("notice", ""))
    except PermissionError as error:
        raise Refused(401, str(error)) from None
    record = notice["event"] | {key: request.query.get(key) for key in ("price", "currency")}
    with suppress(TypeError, ValueError):
        record["price"] = float(record["price"]) * notice["quantity"]
    return {**record, "price": "AUDIT"} if notice["test"] else record


def _same(one: str, other: str) -> bool:
    return hmac.compare_digest(one.encode(errors="replace"), other.encode(errors="replace"))
