"""The queue in front of the model.

There is no timer. What arrived during one turn of the event loop is scored in the next, so a lone
request goes at once, and batches grow only as fast as requests pile up.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import numpy as np
from aiohttp import web

from bidloop.bidder.scoring.rows import Row, RowError, Tensors
from bidloop.bidder.scoring.scorer import Scorer
from bidloop.http.answers import Refusal
from bidloop.http.scoring.messages import Outputs
from bidloop.http.scoring.metrics import Metrics
from bidloop.http.scoring.settings import ServerSettings

# Larger batches are no cheaper by the row, and would keep the sockets unread for longer.
ROWS_PER_BATCH = 256

_TOO_LATE = Refusal(504, "the deadline passed before the request could be scored")
_FAILED = Refusal(500, "scoring failed. The server's log says why")

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Job:
    scorer: Scorer
    """The version in service when the request came, which a swap does not change."""
    inputs: Tensors | list[Row]
    """Rows are cheaper to encode together, so that is left until their batch is known."""
    rows: int
    deadline: float
    render: Callable[[int, Outputs], web.Response]
    answer: asyncio.Future[web.Response] = field(default_factory=asyncio.Future)

    def reply(self, response: web.Response) -> None:
        if not self.answer.cancelled():  # as it is when the server stops before its turn
            self.answer.set_result(response)


class Batcher:
    def __init__(self, settings: ServerSettings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._jobs: deque[Job] = deque()
        self._rows = 0
        self._scheduled = False

    @property
    def full(self) -> bool:
        return self._rows >= self._settings.queue_rows

    def submit(self, job: Job) -> Awaitable[web.Response]:
        self._jobs.append(job)
        self._rows += job.rows or 1
        self._schedule()
        return job.answer

    def _schedule(self) -> None:
        if self._jobs and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._turn, monotonic())

    def _turn(self, scheduled_at: float) -> None:
        """Score for as long as this turn had to wait. Or else, under overload, reading and
        refusing requests would leave hardly any time to answer some."""
        self._scheduled, now = False, monotonic()
        until = now + (now - scheduled_at)
        self._score_next_batch()
        while self._jobs and monotonic() < until:
            self._score_next_batch()
        self._metrics.note_queue(self._rows)
        self._schedule()

    def _score_next_batch(self) -> None:
        batch, rows, now = list[Job](), 0, monotonic()
        scorer = self._jobs[0].scorer if self._jobs else None
        while self._jobs and rows < ROWS_PER_BATCH and self._jobs[0].scorer is scorer:
            job = self._jobs.popleft()
            self._rows -= job.rows or 1
            if job.deadline < now:
                job.reply(_TOO_LATE.response())
            else:
                batch.append(job)
                rows += job.rows or 1
        if self._settings.coalesce:
            self._answer([job for job in batch if isinstance(job.inputs, list)])
            self._answer([job for job in batch if not isinstance(job.inputs, list)])
        else:
            for job in batch:
                self._answer([job])

    def _answer(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        try:
            responses = self._score(jobs)
        except RowError as error:
            if len(jobs) > 1:  # a bad row fails its own request only
                self._answer(jobs[: len(jobs) // 2])
                self._answer(jobs[len(jobs) // 2 :])
                return
            responses = [Refusal(400, str(error)).response()]
        except Exception:  # every request must get an answer
            _log.exception("Version %d failed to score", jobs[0].scorer.manifest.version)
            responses = [_FAILED.response() for _ in jobs]
        for job, response in zip(jobs, responses, strict=True):
            job.reply(response)

    def _score(self, jobs: list[Job]) -> list[web.Response]:
        """The jobs hold either all rows or all tensors."""
        scorer, parts = jobs[0].scorer, list[Any](job.inputs for job in jobs)
        if isinstance(parts[0], list):
            tensors = scorer.encoder.encode([row for rows in parts for row in rows])
        elif len(parts) > 1:
            tensors = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        else:
            tensors = parts[0]
        scores = scorer.run(tensors)
        columns = [(name, values.tolist()) for name, values in scores.outputs.items()]
        responses, start = [], 0
        for job in jobs:
            end = start + job.rows
            responses.append(job.render(scores.version, {n: v[start:end] for n, v in columns}))
            start = end
        self._metrics.count_call(start)
        return responses
