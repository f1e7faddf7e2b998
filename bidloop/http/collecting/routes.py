"""The collector's routes."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from bidloop.config import Config
from bidloop.http.answers import Refusal, json_response
from bidloop.http.collecting.access import check_secret, check_token, read_billing
from bidloop.http.collecting.bodies import read_records
from bidloop.http.collecting.intake import EventIntake
from bidloop.http.collecting.metrics import Metrics
from bidloop.http.collecting.postbacks import Postbacks
from bidloop.http.collecting.sender import Sender
from bidloop_contract.config.presets import preset_of
from bidloop_contract.config.source_tables import Impressions
from bidloop_contract.events.kinds import Kind

MAX_REQUESTS = 256
"""Requests in progress at once."""
UNKNOWN_ROUTE = "another path"  # a stranger's path is never quoted
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_BILLING = "/openrtb/billing"
METRICS = web.AppKey("metrics", Metrics)


def collector(config: Config, token: str, timeout: float = 5.0) -> web.Application:
    """`timeout` is how many seconds a request waits for Kafka."""
    check_secret(token)
    sender = Sender(config.kafka, config.kinds(), timeout)
    places, metrics = asyncio.Semaphore(MAX_REQUESTS), Metrics()

    async def take(intake: EventIntake | Postbacks, request: web.Request) -> web.Response:
        if request.path == _BILLING:
            records = [read_billing(request, token)]
        else:
            check_token(request, token)
            records = []
        if places.locked():
            raise Refusal(503, "too many requests are in progress. Send it again")
        async with places:
            records = records or await read_records(request)
            if events := await intake.take(records):
                await sender.send(intake.kind, events)
        return json_response({"written": len(events), "skipped": len(records) - len(events)})

    async def counts(request: web.Request) -> web.Response:
        check_token(request, token)
        return web.Response(body=metrics.render(), content_type="text/plain")

    async def health(_: web.Request) -> web.Response:
        ready = await sender.is_ready()
        return json_response({"kafka": ready}, 200 if ready else 503)

    async def connection(_: web.Application) -> AsyncIterator[None]:
        connecting = asyncio.create_task(sender.connect())
        yield
        connecting.cancel()
        with suppress(asyncio.CancelledError):
            await connecting
        await sender.close()

    app = web.Application(middlewares=[_counted])
    app[METRICS] = metrics
    for path, intake in _intakes(config, metrics):
        for method in ("GET", "POST"):
            app.router.add_route(method, path, partial(take, intake))
    app.router.add_get("/health", health)
    app.router.add_get("/metrics", counts)
    app.cleanup_ctx.append(connection)
    return app


@web.middleware
async def _counted(request: web.Request, handler: Handler) -> web.StreamResponse:
    known = request.match_info.route.resource
    route = known.canonical if known else UNKNOWN_ROUTE
    count = partial(request.app[METRICS].count_response, route)
    try:
        response = await handler(request)
    except Refusal as refusal:
        count(refusal.status, str(refusal))
        response = refusal.response()
    except web.HTTPException as error:
        count(error.status, error.reason)
        raise
    except Exception as error:  # its text could quote the request
        count(500, type(error).__name__)
        raise
    else:
        count(response.status)
    response.headers.update(_HEADERS)
    if response.status == 503:
        response.headers["Retry-After"] = "5"
    return response


def _intakes(config: Config, metrics: Metrics) -> Iterator[tuple[str, EventIntake | Postbacks]]:
    for kind in config.kinds():
        yield f"/{kind}s", EventIntake(config, kind)
    if Kind.IMPRESSION in config.kinds():
        # A notice brings the features that `billing_url` took from the request, and a CPM.
        openrtb = preset_of("openrtb", Kind.IMPRESSION).settings
        money = {key: openrtb[key] for key in ("price_scale", "skip")}
        names = config.feature_names()
        notices = Impressions(
            features=names.categorical,
            numeric=names.numeric,
            multi_valued=names.multi_valued,
            **money,
        )
        sources = config.model_copy(update={"impressions": notices})
        yield _BILLING, EventIntake(sources, Kind.IMPRESSION)
    if Kind.CONVERSION in config.kinds():
        for name in ("appsflyer", "adjust"):
            yield f"/{name}", Postbacks(config, name, partial(metrics.count_lost_value, f"/{name}"))
