"""One pass over the logs that counts everything and keeps a bounded sample of whole auctions."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import polars as pl

from agents.joiner.encoding import read_orders
from agents.joiner.goals import count_names
from bidloop_contract.config.goals import Goals
from bidloop_contract.events.kinds import Kind
from streams.frames import Logs, Rejection

SAMPLE_ROWS = 300_000

_ALL = 2**64 - 1
_MOST_PROBLEMS = 100


def loosely(ids: pl.Expr) -> pl.Expr:
    """An id without what exports change in it: case, dashes, quotes, spaces and leading zeros."""
    return ids.str.to_lowercase().str.replace_all(r"""[-_\s"'={}]""", "").str.strip_chars_start("0")


@dataclass
class Seen:
    """The events of one kind."""

    count: int = 0
    first: int | None = None
    last: int | None = None
    limit: int = _ALL
    """The sample holds every event whose id hashes to at most this."""
    parts: list[pl.DataFrame] = field(default_factory=list)

    def add(self, frame: pl.DataFrame) -> None:
        self.count += len(frame)
        self.first = frame["received"][0] if self.first is None else self.first
        self.last = frame["received"][-1]
        frame = frame.with_columns(lot=loosely(pl.col("id")).hash())
        self.parts.append(frame.filter(pl.col("lot") <= self.limit))
        while sum(map(len, self.parts)) > SAMPLE_ROWS:
            self.limit //= 2
            self.parts = [self.sample(self.limit)]

    def sample(self, limit: int = _ALL) -> pl.DataFrame:
        return pl.concat(self.parts, how="diagonal").filter(pl.col("lot") <= limit)

    @property
    def sampled(self) -> bool:
        return self.limit < _ALL


@dataclass
class Survey:
    seen: dict[Kind, Seen] = field(default_factory=dict)
    rejected: Counter[tuple[Kind, str]] = field(default_factory=Counter)
    examples: dict[tuple[Kind, str], Rejection] = field(default_factory=dict)
    without_id: int = 0
    """Conversions that will be attributed by their user. They are not among those seen."""
    event_names: Counter[str] = field(default_factory=Counter)
    reached: Seen = field(default_factory=Seen)
    claimed: Seen = field(default_factory=Seen)
    """As `id`, the users of impressions and clicks, and those of conversions without an id."""


def survey(logs: Logs, goals: Goals, progress: Callable[[float], None]) -> Survey:
    found = Survey()
    for piece in logs:
        for kind, frame in piece.frames.items():
            if kind is Kind.CONVERSION:
                unnamed = pl.repeat("", len(frame), eager=True)
                count_names(found.event_names, frame.get_column("event", default=unnamed), goals)
                frame = read_orders(frame, goals, goals.heads[0].goal)
            found.without_id += frame["id"].null_count()
            if "user" in frame:
                users = frame.filter(pl.col("id").is_null()) if kind is Kind.CONVERSION else frame
                users = users.select("received", id="user").drop_nulls().unique("id")
                if len(users):
                    (found.claimed if kind is Kind.CONVERSION else found.reached).add(users)
            if len(named := frame.drop_nulls("id")):
                found.seen.setdefault(kind, Seen()).add(named)
        for rejection in piece.rejections:
            key = rejection.kind, rejection.problem.partition(" (byte ")[0]
            if key not in found.rejected and len(found.rejected) >= _MOST_PROBLEMS:
                key = rejection.kind, "other problems"
            found.rejected[key] += 1
            found.examples.setdefault(key, rejection)
        progress(piece.progress)
    return found
