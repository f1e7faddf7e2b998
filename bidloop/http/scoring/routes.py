"""What the server answers, path by path."""

import logging
import re
from functools import partial
from importlib.metadata import version
from time import monotonic

from aiohttp import web
from aiohttp.typedefs import Handler

from bidloop.bidder import Model, NoVersionError, RowError
from bidloop.bidder.profiles import Profiles
from bidloop.bidder.scoring.rows import Row
from bidloop.bidder.scoring.scorer import Scorer
from bidloop.http.answers import Refusal, json_response
from bidloop.http.bodies import read_body
from bidloop.http.connections import connection_of
from bidloop.http.scoring.batcher import Batcher, Job
from bidloop.http.scoring.history import history_of_rows
from bidloop.http.scoring.inference_protocol import MODEL_NAME, describe, read_inference
from bidloop.http.scoring.messages import Outputs, read_object
from bidloop.http.scoring.metrics import Metrics
from bidloop.http.scoring.settings import SHARED_BODIES, ServerSettings
from bidloop.http.tokens import bearer_token, is_same, unauthorized

_LIVE, _READY = "/v2/health/live", "/v2/health/ready"
_PROMETHEUS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}

_log = logging.getLogger(__name__)


class Routes:
    def __init__(
        self,
        model: Model,
        settings: ServerSettings,
        metrics: Metrics,
        profiles: Profiles | None = None,
    ) -> None:
        self._profiles = profiles
        self._model, self._settings, self._metrics = model, settings, metrics
        self._batcher = Batcher(settings, metrics)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._answer], client_max_size=self._settings.max_bytes)
        app.router.add_post("/score", self._score)
        for path in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
            app.router.add_post(f"{path}/infer", self._infer)
            app.router.add_get(f"{path}/ready", self._model_ready)
            app.router.add_get(path, self._describe_model)
        for path in ("/v2", "/v2/"):
            app.router.add_get(path, _describe_server)
        app.router.add_route("*", _LIVE, _live)
        app.router.add_route("*", _READY, self._ready)
        app.router.add_get("/manifest", self._manifest)
        app.router.add_get("/metrics", self._report)
        return app

    @web.middleware
    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._check_token(request)
            response = await handler(request)
        except Exception as error:  # every request must get an answer
            response = _refusal_for(error).response()
        self._metrics.count_response(response.status)
        if response.status == 200:
            self._metrics.note_delay(monotonic() - connection_of(request).received_at)
        return response

    def _check_token(self, request: web.Request) -> None:
        token = self._settings.token
        if not token or request.path in (_LIVE, _READY):
            return
        if not is_same(bearer_token(request) or "", token):
            raise unauthorized('send the token as "Authorization: Bearer TOKEN"')

    async def _score(self, request: web.Request) -> web.Response:
        body = await self._admit(request)
        scorer, content = self._model.scorer, read_object(body)
        rows, shared = content.pop("rows", None), content.pop("shared", {})
        if content or not isinstance(rows, list) or not isinstance(shared, dict):
            raise Refusal(400, 'send {"rows": [{FIELD: VALUE}]}, and if you like "shared": {...}')
        self._check_rows(len(rows))
        self._check_shared(body, shared, len(rows))
        render = _render_plain
        if self._profiles:
            history = history_of_rows(self._profiles, rows, shared)
            rows = [own | row for own, row in zip(history, rows, strict=True)]
            render = partial(_render_plain, history=history)
        inputs = scorer.encoder.encode(rows, shared) if shared else rows
        job = Job(scorer, inputs, len(rows), self._deadline(request), render)
        return await self._batcher.submit(job)

    async def _infer(self, request: web.Request) -> web.Response:
        body, scorer = await self._admit(request), self._scorer_named(request)
        asked = read_inference(body, request.headers, scorer.manifest)
        self._check_rows(asked.rows)
        deadline = self._deadline(request, asked.timeout_ms)
        job = Job(scorer, asked.tensors, asked.rows, deadline, asked.render)
        return await self._batcher.submit(job)

    async def _ready(self, _: web.Request) -> web.Response:
        self._metrics.note_model(self._model)
        ready = self._metrics.all_ready() and (not self._profiles or self._profiles.ready)
        return json_response({"ready": ready}, 200 if ready else 503)

    async def _model_ready(self, request: web.Request) -> web.Response:
        self._scorer_named(request)
        return json_response({"name": MODEL_NAME, "ready": True})

    async def _describe_model(self, request: web.Request) -> web.Response:
        return json_response(describe(self._scorer_named(request).manifest))

    async def _manifest(self, _: web.Request) -> web.Response:
        body = self._model.manifest.model_dump_json().encode()
        return web.Response(body=body, content_type="application/json")

    async def _report(self, _: web.Request) -> web.Response:
        self._metrics.note_model(self._model)
        return web.Response(body=self._metrics.render(), headers=_PROMETHEUS)

    def _scorer_named(self, request: web.Request) -> Scorer:
        if request.match_info["name"] != MODEL_NAME:
            raise Refusal(404, f'the only model is "{MODEL_NAME}"')
        scorer = self._model.scorer
        if request.match_info.get("version") not in (None, str(scorer.manifest.version)):
            raise Refusal(404, f"the version in service is {scorer.manifest.version}")
        return scorer

    async def _admit(self, request: web.Request) -> bytes:
        """The body, not yet decoded, so that a refusal costs far less than an answer."""
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise Refusal(415, "send the body uncompressed")
        body = await read_body(request)
        if self._batcher.full:
            raise Refusal(429, "the queue is full. Bid without the model, or try again")
        return body

    def _check_rows(self, rows: int) -> None:
        if rows > self._settings.max_rows:
            raise Refusal(413, f"a request may have {self._settings.max_rows} rows, not {rows}")

    def _check_shared(self, body: bytes, shared: Row, rows: int) -> None:
        """The model gets a copy for each row."""
        most = SHARED_BODIES * self._settings.max_bytes
        if len(body) * rows > most and len(str(shared)) * rows > most:
            raise Refusal(
                413, f'"shared", once for each row, may come to {most} bytes. Send fewer rows'
            )

    def _deadline(self, request: web.Request, timeout_ms: float | None = None) -> float:
        if (header := request.headers.get("Deadline-Ms")) is not None:
            if not re.fullmatch(r"\d{1,9}(\.\d+)?\s*", header, re.ASCII):
                raise Refusal(400, "Deadline-Ms takes a number of milliseconds")
            timeout_ms = float(header)
        limit_ms = self._settings.deadline_ms if timeout_ms is None else timeout_ms
        return connection_of(request).received_at + limit_ms / 1000


async def _live(_: web.Request) -> web.Response:
    return json_response({"live": True})


async def _describe_server(_: web.Request) -> web.Response:
    about = {"name": "bidloop", "version": version("bidloop")}
    return json_response({**about, "extensions": ["binary_tensor_data"]})


def _render_plain(number: int, outputs: Outputs, **more: object) -> web.Response:
    return json_response({"version": number, **outputs, **more})


def _refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case RowError():
            return Refusal(400, str(error))
        case NoVersionError():
            return Refusal(503, str(error))
        case web.HTTPNotFound():
            return Refusal(404, f"no such path. POST to /score or /v2/models/{MODEL_NAME}/infer")
        case web.HTTPMethodNotAllowed():
            allowed = sorted(error.allowed_methods)
            return Refusal(405, f"use {allowed[0]}", {"Allow": ", ".join(allowed)})
    _log.error("A request failed", exc_info=error)
    return Refusal(500, "the request failed. The server's log says why")
