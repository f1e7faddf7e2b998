"""A parameter server: it holds shards' runs, finds rows in them, and merges them.

Each run is a file before anyone knows its name, and each request names the runs that it is about.
So a server has no state to lose: any server can answer any request, after reading the files.
"""

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from bidloop_contract.arrays import UInt64s
from online_models.shards.runs import Run, matches

MOST_SHARDS = 64
"""A shard is a range of keys. Servers divide the shards, so their number changes no result."""
_KEPT_WHEN_SHEDDING = 0.8


class RunFiles(Protocol):
    def put_file(self, content: bytes) -> str:
        """Returns its name."""

    def get_file(self, digest: str) -> bytes | memoryview: ...


class RunEntry(NamedTuple):
    """What the learner knows of a run."""

    name: str
    values: int
    sweep: int
    """The latest of its rows'."""
    level: int
    """How many times its rows have been merged."""


@dataclass(frozen=True)
class Pull:
    """Answered with a run of those keys that are stored."""

    runs: Sequence[str]
    keys: UInt64s
    """Rising."""
    stale: int
    """A row with this `sweep` or an earlier one is forgotten."""


@dataclass(frozen=True)
class Push:
    """Answered with the entry of a run that replaces `runs`, and how many rows were shed."""

    runs: Sequence[str]
    rows: Run
    level: int
    stale: int
    parts: Collection[str]
    """Those of the heads that still exist."""
    most: int


@dataclass(frozen=True)
class Hold:
    """These are all of a shard's runs that are in use."""

    runs: Collection[str]


Request = Pull | Push | Hold


class Servers(Protocol):
    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        """Requests and answers go by shard."""


class ParameterServer:
    def __init__(self, files: RunFiles | None = None) -> None:
        """Without `files`, runs exist only in this server."""
        self._files = files
        self.shards: dict[int, dict[str, Run]] = {}

    def ask(self, requests: Mapping[int, Request]) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        for shard, request in requests.items():
            held = self.shards.setdefault(shard, {})
            runs = {name: held[name] if name in held else self._read(name) for name in request.runs}
            held |= runs
            if isinstance(request, Pull):
                answers[shard] = _pulled([*runs.values()], request)
            elif isinstance(request, Push):
                run, shed = _merged([*runs.values()], request)
                name = self._write(run)
                held[name] = self._read(name) if self._files else run
                sweep = int(run.facts["sweep"].max(initial=request.stale))
                answers[shard] = RunEntry(name, len(run), sweep, request.level), shed
            else:
                self.shards[shard] = runs
        return answers

    def _read(self, name: str) -> Run:
        assert self._files
        return Run.from_bytes(self._files.get_file(name))

    def _write(self, run: Run) -> str:
        # A replay must not write a file that a checkpoint names, and may be about to delete.
        unique = uuid.uuid4().hex
        return self._files.put_file(run.to_bytes(note=unique)) if self._files else unique


def _pulled(runs: Sequence[Run], request: Pull) -> Run:
    keys, pieces = request.keys, []
    for run in reversed(runs):
        found, places = matches(run.keys, keys)
        if len(found):
            pieces.append(run.take(places[run.facts["sweep"][places] > request.stale]))
            keys = np.delete(keys, found)
    return Run.merged(pieces)


def _merged(runs: Sequence[Run], request: Push) -> tuple[Run, int]:
    run = Run.merged([*runs, request.rows])
    run = replace(run, parts={name: run.parts[name] for name in run.parts if name in request.parts})
    kept, shed = np.flatnonzero(run.facts["sweep"] > request.stale), 0
    if len(kept) > (room := int(_KEPT_WHEN_SHEDDING * request.most)) and (
        sum(map(len, runs)) + len(request.rows) > request.most
    ):
        facts = run.facts[kept]
        worth = np.ldexp(facts["worth"], facts["sweep"] - facts["sweep"].max())
        shed = len(kept) - room
        kept = np.sort(kept[np.argsort(worth, kind="stable")[shed:]])
    return run if len(kept) == len(run) else run.take(kept), shed
