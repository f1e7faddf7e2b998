"""Who may write what. The secret itself never travels in a URL, which logs and strangers see."""

import hmac
from contextlib import suppress
from typing import Any

from aiohttp import web

from bidloop.http.limits import SHORTEST_TOKEN
from bidloop.http.tokens import bearer_token, is_same, unauthorized
from bidloop_contract.errors import InputError
from bidloop_contract.openrtb.billing import BILLING, open_notice
from bidloop_contract.sealing import Seal

TOKEN_VARIABLE = "BIDLOOP_COLLECT_TOKEN"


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
    bearer = bearer_token(request)
    shown = request.query.get("token", "") if bearer is None else bearer
    is_secret = is_same(shown, secret)
    if is_secret and bearer is None:
        raise unauthorized("a URL takes the route's own token, from bidloop collect --token-for")
    if not (is_secret or is_same(shown, route_token(secret, request.path))):
        raise unauthorized("the token is missing or wrong")


def read_billing(request: web.Request, secret: str) -> dict[str, Any]:
    """The impression that `billing_url` sealed. The sender adds only its price."""
    try:
        notice = open_notice(Seal(secret, BILLING), request.query.get("notice", ""))
    except PermissionError as error:
        raise unauthorized(str(error)) from None
    record = notice["event"] | {key: request.query.get(key) for key in ("price", "currency")}
    with suppress(TypeError, ValueError):
        record["price"] = float(record["price"]) * notice["quantity"]
    return {**record, "price": "AUDIT"} if notice["test"] else record
