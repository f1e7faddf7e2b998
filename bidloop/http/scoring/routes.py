"""What the server answers, path by path."""

import hmac
import logging
import re
from functools import partial
from importlib.metadata import version

from bidloop.bidder import Model, NoVersionError, RowError
from bidloop.bidder.profiles import Profiles
from bidloop.bidder.scoring.rows import Row
from bidloop.bidder.scoring.scorer import Scorer
from bidloop.http.scoring.batcher import Batcher, Job
from bidloop.http.scoring.history import history_of_rows
from bidloop.http.scoring.inference_protocol import MODEL_NAME, describe, read_inference
from bidloop.http.scoring.messages import (
    Outputs,
    Refusal,
    Reply,
    Request,
    Response,
    json_response,
    read_object,
)
from bidloop.http.scoring.metrics import Metrics
from bidloop.http.scoring.settings import SHARED_BODIES, ServerSettings

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/infer)?")
_PROMETHEUS = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"
_OVERLOADED = Refusal(429, "the queue is full. Bid without the model, or try again").response
_FAILED = Refusal(500, "the request failed. The server's log says why").response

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
        self._token = settings.token.encode() if settings.token else None

    def handle(self, request: Request, reply: Reply) -> None:
        try:
            outcome = self._route(request, reply)
        except Refusal as refusal:
            outcome = refusal.response
        except RowError as error:
            outcome = Refusal(400, str(error)).response
        except NoVersionError as error:
            outcome = Refusal(503, str(error)).response
        except Exception:  # every request must get an answer
            _log.exception("A request failed")
            outcome = _FAILED
        if isinstance(outcome, Job):
            self._batcher.submit(outcome)
        else:
            reply(outcome)

    def _route(self, request: Request, reply: Reply) -> Response | Job:
        path = request.path.partition(b"?")[0].decode("latin-1")
        if path == "/v2/health/live":
            return json_response({"live": True})
        if path == "/v2/health/ready":
            self._metrics.note_model(self._model)
            ready = self._metrics.all_ready() and (not self._profiles or self._profiles.ready)
            return json_response({"ready": ready}, 200 if ready else 503)
        self._check_token(request)
        if path == "/score":
            return self._turn_away(request) or self._read_plain(request, reply)
        if found := _MODEL_PATH.fullmatch(path):
            scorer = self._scorer_named(found[1], found[2])
            if found[3] == "/infer":
                return self._turn_away(request) or self._read_tensors(request, reply, scorer)
            readiness = {"name": MODEL_NAME, "ready": True}
            return _got(
                request, json_response(readiness if found[3] else describe(scorer.manifest))
            )
        if path in ("/v2", "/v2/"):
            about = {"name": "bidloop", "version": version("bidloop")}
            return _got(request, json_response({**about, "extensions": ["binary_tensor_data"]}))
        if path == "/manifest":
            return _got(request, Response(200, self._model.manifest.model_dump_json().encode()))
        if path == "/metrics":
            self._metrics.note_model(self._model)
            return _got(request, Response(200, self._metrics.render(), _PROMETHEUS))
        raise Refusal(404, f"no such path. POST to /score or /v2/models/{MODEL_NAME}/infer")

    def _check_token(self, request: Request) -> None:
        if self._token:
            scheme, _, token = request.headers.get(b"authorization", b"").partition(b" ")
            if not (
                hmac.compare_digest(token.strip(), self._token) and scheme.lower() == b"bearer"
            ):
                challenge = b"www-authenticate: Bearer\r\n"
                raise Refusal(401, 'send the token as "Authorization: Bearer TOKEN"', challenge)

    def _scorer_named(self, name: str, number: str | None) -> Scorer:
        if name != MODEL_NAME:
            raise Refusal(404, f'the only model is "{MODEL_NAME}"')
        scorer = self._model.scorer
        if number not in (None, str(scorer.manifest.version)):
            raise Refusal(404, f"the version in service is {scorer.manifest.version}")
        return scorer

    def _turn_away(self, request: Request) -> Response | None:
        """Before the body is decoded, so that a refusal costs far less than an answer."""
        if request.method != b"POST":
            raise Refusal(405, "use POST", b"allow: POST\r\n")
        if request.headers.get(b"content-encoding", b"identity") != b"identity":
            raise Refusal(415, "send the body uncompressed")
        return _OVERLOADED if self._batcher.full else None

    def _read_plain(self, request: Request, reply: Reply) -> Job:
        scorer, body = self._model.scorer, read_object(request.body)
        rows, shared = body.pop("rows", None), body.pop("shared", {})
        if body or not isinstance(rows, list) or not isinstance(shared, dict):
            raise Refusal(400, 'send {"rows": [{FIELD: VALUE}]}, and if you like "shared": {...}')
        self._check_rows(len(rows))
        self._check_shared(request, shared, len(rows))
        render = _render_plain
        if self._profiles:
            history = history_of_rows(self._profiles, rows, shared)
            rows = [own | row for own, row in zip(history, rows, strict=True)]
            render = partial(_render_plain, history=history)
        inputs = scorer.encoder.encode(rows, shared) if shared else rows
        return Job(scorer, inputs, len(rows), self._deadline(request), render, reply)

    def _read_tensors(self, request: Request, reply: Reply, scorer: Scorer) -> Job:
        asked = read_inference(request, scorer.manifest)
        self._check_rows(asked.rows)
        deadline = self._deadline(request, asked.timeout_ms)
        return Job(scorer, asked.tensors, asked.rows, deadline, asked.render, reply)

    def _check_rows(self, rows: int) -> None:
        if rows > self._settings.max_rows:
            raise Refusal(413, f"a request may have {self._settings.max_rows} rows, not {rows}")

    def _check_shared(self, request: Request, shared: Row, rows: int) -> None:
        """The model gets a copy for each row."""
        most = SHARED_BODIES * self._settings.max_bytes
        if len(request.body) * rows > most and len(str(shared)) * rows > most:
            raise Refusal(
                413, f'"shared", once for each row, may come to {most} bytes. Send fewer rows'
            )

    def _deadline(self, request: Request, timeout_ms: float | None = None) -> float:
        if (header := request.headers.get(b"deadline-ms")) is not None:
            if not re.fullmatch(rb"\d{1,9}(\.\d+)?\s*", header):
                raise Refusal(400, "Deadline-Ms takes a number of milliseconds")
            timeout_ms = float(header)
        limit_ms = self._settings.deadline_ms if timeout_ms is None else timeout_ms
        return request.arrived + limit_ms / 1000


def _got(request: Request, response: Response) -> Response:
    if request.method not in (b"GET", b"HEAD"):
        raise Refusal(405, "use GET", b"allow: GET, HEAD\r\n")
    return response


def _render_plain(number: int, outputs: Outputs, **more: object) -> Response:
    return json_response({"version": number, **outputs, **more})
