"""The learner's parameter servers: one in its own process, or one on each worker of a cluster."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from agents.cluster import ClusterAwayError, DaskCluster
from online_models.shards.server import MOST_SHARDS, Hold, ParameterServer, Request
from state.checkpoints import Checkpoints

_ON_THIS_WORKER: dict[tuple[str, str], ParameterServer] = {}


class ParameterServers:
    def __init__(self, files: Checkpoints, cluster: DaskCluster | None = None) -> None:
        """The runs are kept among these checkpoints' `files`."""
        self._place, self._cluster = (files.place, files.path), cluster
        self._own = ParameterServer(Checkpoints(*self._place))

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        try:
            if self._cluster:
                return self._ask_workers(self._cluster, requests)
            return self._own.ask(requests)
        except OSError as error:
            raise ClusterAwayError(str(error)) from None

    def release(self) -> None:
        """A running cluster outlives a backtest."""
        with suppress(ClusterAwayError):
            self.ask(dict.fromkeys(range(MOST_SHARDS), Hold(())))

    def _ask_workers(self, cluster: DaskCluster, requests: Mapping[int, Request]) -> dict[int, Any]:
        """Shards are dealt out anew among those who are there now."""
        workers, futures = cluster.workers(), []
        for number, worker in enumerate(workers):
            if own := {s: request for s, request in requests.items() if s % len(workers) == number}:
                job = partial(_answer, self._place, number, len(workers), own)
                futures.append(cluster.submit(job, worker))
        answers = {s: own for future in futures for s, own in cluster.result(future).items()}
        return dict(sorted(answers.items()))


def _answer(
    place: tuple[str, str], number: int, servers: int, requests: Mapping[int, Request]
) -> dict[int, Any]:
    server = _ON_THIS_WORKER.setdefault(place, ParameterServer(Checkpoints(*place)))
    server.shards = {s: runs for s, runs in server.shards.items() if s % servers == number}
    return server.ask(requests)
