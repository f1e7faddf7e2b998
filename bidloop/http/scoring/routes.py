"""What the server answers, path by path.

This is a handler for aiohttp's low-level server. Its router and middlewares would add a fifth to
the cost of a one-row request.
"""

import logging
import re
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from time import monotonic

import numpy as np
from aiohttp import web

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
from bidloop_contract.models.manifest import Manifest
from bidloop_contract.models.outputs import EXPECTED_VALUE, P_CLICK, expected_value, kind_of

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/infer)?")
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

    async def answer(self, request: web.BaseRequest) -> web.Response:
        try:
            response = await self._route(request)
        except Exception as error:  # every request must get an answer
            response = _refusal_for(error).response()
        self._metrics.count_response(response.status)
        if response.status == 200:
            self._metrics.note_delay(monotonic() - connection_of(request).received_at)
        return response

    async def _route(self, request: web.BaseRequest) -> web.Response:
        path, token = request.path, self._settings.token
        if path == "/v2/health/live":
            return json_response({"live": True})
        if path == "/v2/health/ready":
            return self._readiness()
        if token and not is_same(bearer_token(request) or "", token):
            raise unauthorized('send the token as "Authorization: Bearer TOKEN"')
        if path == "/score":
            return await self._batcher.submit(self._read_plain(request, await self._admit(request)))
        if (found := _MODEL_PATH.fullmatch(path)) and found[3] == "/infer":
            body, scorer = await self._admit(request), self._scorer_named(found[1], found[2])
            return await self._batcher.submit(self._read_tensors(request, body, scorer))
        response = self._look_up(path)
        if request.method not in ("GET", "HEAD"):
            raise Refusal(405, "use GET", {"Allow": "GET, HEAD"})
        return response

    def _readiness(self) -> web.Response:
        self._metrics.note_model(self._model)
        ready = self._metrics.all_ready() and (not self._profiles or self._profiles.ready)
        return json_response({"ready": ready}, 200 if ready else 503)

    def _look_up(self, path: str) -> web.Response:
        if found := _MODEL_PATH.fullmatch(path):
            manifest = self._scorer_named(found[1], found[2]).manifest
            readiness = {"name": MODEL_NAME, "ready": True}
            return json_response(readiness if found[3] else describe(manifest))
        if path in ("/v2", "/v2/"):
            about = {"name": "bidloop", "version": version("bidloop")}
            return json_response({**about, "extensions": ["binary_tensor_data"]})
        if path == "/manifest":
            return json_response(self._model.manifest.model_dump(mode="json"))
        if path == "/metrics":
            self._metrics.note_model(self._model)
            return web.Response(body=self._metrics.render(), headers=_PROMETHEUS)
        raise Refusal(404, f"no such path. POST to /score or /v2/models/{MODEL_NAME}/infer")

    def _read_plain(self, request: web.BaseRequest, body: bytes) -> Job:
        scorer, content = self._model.scorer, read_object(body)
        rows, shared = content.pop("rows", None), content.pop("shared", {})
        goal, auction, user = (content.pop(key, None) for key in ("goal", "auction", "user"))
        if content or not isinstance(rows, list) or not isinstance(shared, dict):
            raise Refusal(400, 'send {"rows": [{FIELD: VALUE}]}, and if you like "shared": {...}')
        self._check_rows(len(rows))
        self._check_shared(body, shared, len(rows))
        render: Callable[..., web.Response] = _render_plain
        if auction is not None or user is not None:
            if not isinstance(auction, str) or not isinstance(user, str | None):
                raise Refusal(400, '"auction" takes its id as text, and "user" goes with it')
            assigned = self._model.assign(auction, user)
            scorer, cell = assigned.scorer, assigned.cell and assigned.cell.name
            terms = {"cell": cell, "holdout": assigned.holdout, "factor": assigned.factor(shared)}
            render = partial(render, canary=assigned.canary, **terms)
        if self._profiles:
            history = history_of_rows(self._profiles, rows, shared)
            rows = [own | row for own, row in zip(history, rows, strict=True)]
            render = partial(render, history=history)
        if goal is not None:
            render = partial(_render_goal, render, _goal_in(scorer.manifest, goal))
        inputs = scorer.encoder.encode(rows, shared) if shared else rows
        return Job(scorer, inputs, len(rows), self._deadline(request), render)

    def _read_tensors(self, request: web.BaseRequest, body: bytes, scorer: Scorer) -> Job:
        asked = read_inference(body, request.headers, scorer.manifest)
        self._check_rows(asked.rows)
        deadline = self._deadline(request, asked.timeout_ms)
        return Job(scorer, asked.tensors, asked.rows, deadline, asked.render)

    def _scorer_named(self, name: str, number: str | None) -> Scorer:
        if name != MODEL_NAME:
            raise Refusal(404, f'the only model is "{MODEL_NAME}"')
        scorer = self._model.scorer
        if number not in (None, str(scorer.manifest.version)):
            raise Refusal(404, f"the version in service is {scorer.manifest.version}")
        return scorer

    async def _admit(self, request: web.BaseRequest) -> bytes:
        """The body, not yet decoded, so that a refusal costs far less than an answer."""
        if request.method != "POST":
            raise Refusal(405, "use POST", {"Allow": "POST"})
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise Refusal(415, "send the body uncompressed")
        if "Expect" in request.headers:  # only aiohttp's router would send this by itself
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await read_body(request, self._settings.max_bytes)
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

    def _deadline(self, request: web.BaseRequest, timeout_ms: float | None = None) -> float:
        if (header := request.headers.get("Deadline-Ms")) is not None:
            if not re.fullmatch(r"\d{1,9}(\.\d+)?\s*", header, re.ASCII):
                raise Refusal(400, "Deadline-Ms takes a number of milliseconds")
            timeout_ms = float(header)
        limit_ms = self._settings.deadline_ms if timeout_ms is None else timeout_ms
        return connection_of(request).received_at + limit_ms / 1000


def _render_plain(number: int, outputs: Outputs, **more: object) -> web.Response:
    return json_response({"version": number, **outputs, **more})


def _goal_in(manifest: Manifest, goal: object) -> list[str]:
    """Its outputs."""
    if not isinstance(goal, str) or goal not in manifest.goals:
        known = ", ".join(manifest.goals) or "none by name"
        raise Refusal(404, f"version {manifest.version} lacks that goal. It predicts: {known}")
    return manifest.goals[goal].outputs


def _render_goal(
    render: Callable[[int, Outputs], web.Response], names: list[str], number: int, outputs: Outputs
) -> web.Response:
    own = {kind_of(name): outputs[name] for name in (P_CLICK, *names) if name in outputs}
    product = expected_value({name: np.array(values) for name, values in own.items()})
    return render(number, own | {EXPECTED_VALUE: product.tolist()})


def _refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case RowError():
            return Refusal(400, str(error))
        case NoVersionError():
            return Refusal(503, str(error))
    _log.error("A request failed", exc_info=error)
    return Refusal(500, "the request failed. The server's log says why")
