"""The queue in front of the model.

There is no timer. What arrived during one turn of the event loop is scored at its end, so a lone
request goes at once, and batches grow only as fast as requests pile up.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

import numpy as np

from bidloop.bidder.rows import Tensors
from bidloop.bidder.scorer import Scorer, Scores
from bidloop.server.messages import Refusal, Reply, Response
from bidloop.server.metrics import Metrics
from bidloop.server.settings import ServerSettings

# Larger batches are no cheaper by the row, and would keep the sockets unread for longer.
ROWS_PER_TURN = 256

_TOO_LATE = Refusal(504, "the deadline passed before the request could be scored").response
_FAILED = Refusal(500, "scoring failed. The server's log says why").response

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class Job:
    scorer: Scorer
    """The version that the tensors were made for, which a swap does not change."""
    tensors: Tensors
    rows: int
    deadline: float
    render: Callable[[Scores], Response]
    reply: Reply


class Batcher:
    def __init__(self, settings: ServerSettings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._jobs: deque[Job] = deque()
        self._rows = 0
        self._scheduled = False

    @property
    def full(self) -> bool:
        return self._rows >= self._settings.queue_rows

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        self._rows += job.rows or 1
        self._schedule()

    def _schedule(self) -> None:
        if self._jobs and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._turn)

    def _turn(self) -> None:
        self._scheduled = False
        batch, rows, now = list[Job](), 0, monotonic()
        scorer = self._jobs[0].scorer if self._jobs else None
        while self._jobs and rows < ROWS_PER_TURN and self._jobs[0].scorer is scorer:
            job = self._jobs.popleft()
            self._rows -= job.rows or 1
            if job.deadline < now:
                job.reply(_TOO_LATE)
            else:
                batch.append(job)
                rows += job.rows or 1
        if batch:
            for jobs in [batch] if self._settings.coalesce else [[job] for job in batch]:
                for job, response in zip(jobs, self._score(jobs), strict=True):
                    job.reply(response)
        self._metrics.note_queue(self._rows)
        self._schedule()

    def _score(self, jobs: list[Job]) -> list[Response]:
        self._metrics.count_call(sum(job.rows for job in jobs))
        scorer, tensors = jobs[0].scorer, jobs[0].tensors
        try:
            if len(jobs) == 1:
                return [jobs[0].render(scorer.run(tensors))]
            scores = scorer.run({k: np.concatenate([j.tensors[k] for j in jobs]) for k in tensors})
            responses, start = [], 0
            for job in jobs:
                end = start + job.rows
                share = {name: values[start:end] for name, values in scores.outputs.items()}
                responses.append(job.render(Scores(scores.version, share)))
                start = end
        except Exception:  # every request must get an answer
            _log.exception("Version %d failed to score", scorer.manifest.version)
            return [_FAILED] * len(jobs)
        return responses
