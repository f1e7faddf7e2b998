"""The live service as a page. It changes nothing, and has no scripts."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

from aiohttp import BasicAuth, web

from bidloop.config import Config
from bidloop.findings.watcher import Watcher
from bidloop.http.connections import ConnectionRules
from bidloop.http.listening import serve_until, stop_signal
from bidloop.http.tokens import bearer_token, is_loopback, is_same
from bidloop.report.campaigns import LISTED, campaign_rows
from bidloop.report.live import LiveService
from bidloop.report.page import render
from bidloop.report.summary import watched
from bidloop_contract.durations import parse_duration
from bidloop_contract.errors import InputError

TOKEN_VARIABLE = "BIDLOOP_REPORT_TOKEN"
PERIODS = ("1h", "1d", "7d", "30d", "all")
FRESH_S = 30
_USUAL_PERIOD = "7d"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_RULES = ConnectionRules(most=100, header_seconds=10, idle_seconds=300, on_refusal=lambda _: None)


class LivePages:
    """For one thread. It asks the service again once what it knows is `FRESH_S` old."""

    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._service: LiveService | None = None
        self._watchers: dict[str, Watcher] = {}
        self._stale_at, self._trouble = 0.0, ""

    def overview(self, period: str, search: str, page: int) -> str:
        if (service := self._fresh()) is None:
            return render("live.html", **self._frame(period), summary=None)
        watcher = self._watcher(service, period)
        names = [name for name in watcher.ranked if search.casefold() in name.casefold()]
        pages = max(-(-len(names) // LISTED), 1)
        page = min(max(page, 1), pages)
        listed = campaign_rows(watcher, service.plan, names[(page - 1) * LISTED :][:LISTED])
        summary = service.facts() | {"campaigns": {"count": len(names), "listed": listed}}
        summary["notes"] = service.notes(self._since(period))
        paging = {"search": search, "page": page, "pages": pages}
        return render("live.html", **self._frame(period), summary=summary, **paging)

    def report(self, period: str, campaign: str | None) -> str:
        if (service := self._fresh()) is None:
            return self.overview(period, "", 1)
        summary = service.summary(self._since(period), campaign)
        if campaign is not None and summary["campaigns"]["listed"]:
            # What is pending is judged with the other campaigns' help, as in the overview.
            watcher = self._watcher(service, period)
            summary["campaigns"]["listed"] = campaign_rows(watcher, service.plan, [campaign])
        return render("report.html", **self._frame(period), summary=summary)

    def _watcher(self, service: LiveService, period: str) -> Watcher:
        if period not in self._watchers:
            selection = service.selection(self._since(period))
            self._watchers[period] = watched(self._config, service.plan, selection, service.clock)
        return self._watchers[period]

    def _frame(self, period: str) -> dict[str, Any]:
        return {
            "served": {"period": period, "periods": PERIODS, "every": FRESH_S},
            "trouble": self._trouble,
            "prefix": self._config.kafka.prefix,
        }

    def _since(self, period: str) -> int | None:
        clock = self._service and self._service.clock
        return None if period == "all" or not clock else clock - parse_duration(period)

    def _fresh(self) -> LiveService | None:
        if monotonic() >= self._stale_at:
            try:
                self._service = LiveService.read(self._config, self._folder, patience_s=0)
            except (InputError, OSError) as error:
                self._trouble = str(error)
            else:
                self._trouble, self._watchers = "", {}
            self._stale_at = monotonic() + FRESH_S / 2
        return self._service


def application(pages: LivePages, token: str | None) -> web.Application:
    thread = ThreadPoolExecutor(1, "report")

    async def answer(request: web.Request) -> web.Response:
        _admit(request, token)
        query = request.query
        period, page = query.get("period", _USUAL_PERIOD), query.get("page", "1")
        if period not in PERIODS or not (page.isascii() and page.isdecimal() and len(page) < 9):
            raise web.HTTPBadRequest(
                text=f"period is one of {', '.join(PERIODS)}, and page a number"
            )
        if request.path == "/report":
            work = thread.submit(pages.report, period, query.get("campaign"))
        else:
            work = thread.submit(pages.overview, period, query.get("search", ""), int(page))
        body = (await asyncio.wrap_future(work)).encode(errors="replace")
        return web.Response(body=body, content_type="text/html", charset="utf-8", headers=_HEADERS)

    app = web.Application()
    app.add_routes([web.get("/", answer), web.get("/report", answer)])
    return app


async def serve_pages(app: web.Application, listener: socket.socket) -> None:
    await serve_until(stop_signal(), web.AppRunner(app, shutdown_timeout=1), listener, _RULES, 100)


def _admit(request: web.Request, token: str | None) -> None:
    """Without a token, no other site may reach the page by pointing its name at loopback."""
    if token is None:
        if not is_loopback(request.url.host or ""):
            raise web.HTTPMisdirectedRequest(text="Open this page as localhost or 127.0.0.1.")
        return
    shown = bearer_token(request)
    with suppress(ValueError):
        shown = shown or BasicAuth.decode(request.headers.get("Authorization", "")).password
    if not is_same(shown or "", token):
        headers = {"WWW-Authenticate": 'Basic realm="bidloop"'}
        raise web.HTTPUnauthorized(text="Give the token as the password.", headers=headers)
