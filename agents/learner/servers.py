"""The learner's parameter servers: one in its own process, or one on each worker of a cluster."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from agents.cluster import ClusterAwayError, DaskCluster
from online_models.shards.server import MOST_SHARDS, Hold, ParameterServer, Push, Request
from state.checkpoints import Checkpoints, DamagedCheckpointError

_ON_THIS_WORKER: dict[tuple[str, str], ParameterServer] = {}


class ParameterServers:
    def __init__(self, files: Checkpoints, cluster: DaskCluster | None = None) -> None:
        """The runs are kept among these checkpoints' `files`."""
        self._files, self._place, self._cluster = files, (files.place, files.path), cluster
        self._own = ParameterServer(Checkpoints(*self._place))

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        try:
            return self._ask(requests)
        except OSError as error:
            raise ClusterAwayError(str(error)) from None

    def release(self) -> None:
        """A running cluster outlives a backtest."""
        with suppress(ClusterAwayError):
            self.ask(dict.fromkeys(range(MOST_SHARDS), Hold(())))

    def _ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        """A server that has another folder at that path must not pass for a damaged checkpoint."""
        cluster = self._cluster
        try:
            answers = self._ask_workers(cluster, requests) if cluster else self._own.ask(requests)
        except DamagedCheckpointError:
            if not self._files.has_files(name for own in requests.values() for name in own.runs):
                raise
        else:
            new = [answers[s][0].name for s, own in requests.items() if isinstance(own, Push)]
            if not new or self._files.has_files(new):
                return answers
        raise OSError(
            f"a parameter server does not see the learner's files in {self._files.place}. Mount "
            "that folder on every worker, or use a bucket"
        )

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
