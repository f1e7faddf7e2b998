"""The passes that precede a backtest and a replay: links and attribution, then history features."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from agents.joiner.activity import persons_of, sightings_of
from agents.joiner.plan import JoinPlan
from agents.joiner.privacy import depersonalised, pseudonyms_of
from agents.joiner.stage import Joiner, scratch_joiner
from agents.profiler.attribution import Attributor
from agents.profiler.enrichment import Enricher
from agents.profiler.identity.linker import Linker
from bidloop.audiences.forgotten import read_forgotten
from bidloop.audiences.labels import read_labels
from bidloop.config import Config
from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from bidloop_contract.profiles.pseudonyms import Pseudonyms
from bidloop_contract.store import Store
from state.profiles import ProfileStore
from streams.activity import Activity
from streams.files import Timeline
from streams.frames import LogSlice

_SWEPT_AT_ONCE = 4096


class UserLogs:
    """Logs whose conversions all have an auction, and whose bids have their user's history.

    Where neither needs doing, they are the logs as they were.
    """

    def __init__(
        self, config: Config, logs: Timeline, keep_in: Path | None = None, *, profiles: bool = True
    ) -> None:
        """`keep_in` is a folder for the profiles and links as they stand at the end."""
        self._profiles = profiles and bool(config.history)
        self.linker: Linker | None = None
        self._config, self.timeline, self._keep_in = config, logs, keep_in
        self._goals = config.goal_heads()
        self._attributes = config.attributes_by_user() and logs.has_conversions_without_id()
        table = "[history]" if config.history else "[identity]" if config.identity else None
        self._pseudonyms = Pseudonyms.or_throwaway() if self._attributes or table else None
        self._forgotten: Array = np.empty(0, np.uint64)
        if self._pseudonyms and (folder := config.forgotten_folder()):
            self._forgotten = read_forgotten(folder, self._pseudonyms)
        if table and not logs.timed:
            raise InputError(f"{table} needs logs with times. Name the column with `time`.")
        if table and not logs.has("user"):
            raise InputError(
                f'{table} needs to know whose each event is. Set user = "COLUMN" under '
                "[impressions] or [clicks]."
            )
        for column in config.identity.columns if config.identity else ():
            if not (logs.has(f"signals.{column}") or logs.has("signals")):
                raise InputError(f'[identity] names the column "{column}", which no log has.')

    @property
    def is_divisible(self) -> bool:
        """Whether some of the files can be read without the others. Users are followed through all
        of them, and rows that lack an id or a time are numbered through all of them."""
        numbered = not all(table.has_ids and table.timed for table in self.timeline.tables)
        return self._pseudonyms is None and not numbered

    def __iter__(self) -> Iterator[LogSlice]:
        if self._pseudonyms is None:
            yield from self.timeline
            return
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bidloop-")))
            kept = self._keep_in if self._config.forgotten_folder() else None
            store = stack.enter_context(Store(kept or folder / "profiles", random_reads=True))
            pieces, kinds = (
                self._without_forgotten(self.timeline, self._pseudonyms),
                self._config.kinds(),
            )
            if identity := self._config.identity:
                self.linker = Linker(identity, ProfileStore(store))
            if self._attributes or identity:
                orders_count = identity or any(head.after for head in self._goals.heads)
                met = tuple(kind for kind in kinds if kind != Kind.CONVERSION or orders_count)
                plan = replace(self._without_features(met), has_signals=bool(identity))
                joiner = stack.enter_context(scratch_joiner(plan))
                pieces = self._attributed(pieces, ProfileStore(store), joiner, plan)
            if self._profiles:
                joiner = stack.enter_context(scratch_joiner(self._without_features(kinds)))
                pieces = self._enriched(pieces, ProfileStore(store), joiner)
            for piece in pieces:
                store.commit()
                yield piece
            store.commit()

    def _without_features(self, kinds: tuple[Kind, ...]) -> JoinPlan:
        """For a joiner that only tells what users did."""
        vertical, pseudonyms = self._config.plan().joining.vertical, Pseudonyms.or_throwaway()
        return JoinPlan(
            kinds, self._config.join, self._goals, pseudonyms=pseudonyms, vertical=vertical
        )

    def _without_forgotten(
        self, pieces: Iterable[LogSlice], pseudonyms: Pseudonyms
    ) -> Iterator[LogSlice]:
        """Their events stay, as those of nobody."""
        forgotten = self._forgotten

        def unnamed(frame: pl.DataFrame) -> pl.DataFrame:
            if "user" not in frame or not len(forgotten):
                return frame
            users = pseudonyms_of(frame.select("user"), pseudonyms)
            remembered = pl.Series(~np.isin(users, forgotten))
            return frame.with_columns(pl.when(remembered).then(pl.col("^(user|signals)$")))

        for piece in pieces:
            yield replace(piece, frames={kind: unnamed(f) for kind, f in piece.frames.items()})

    def _attributed(
        self, pieces: Iterable[LogSlice], store: ProfileStore, joiner: Joiner, plan: JoinPlan
    ) -> Iterator[LogSlice]:
        links = self.linker.links if self.linker else None
        attributor, settled = Attributor(self._config.join, self._goals, store, links), 0
        for piece in pieces:
            frames = dict(piece.frames)
            named = {kind: frame.drop_nulls("id") for kind, frame in frames.items()}
            joiner.take(replace(piece, frames=named))
            if self._attributes:
                attributor.add(joiner.activity, settled)
            if self.linker:
                self._link(self.linker, [joiner.activity, *_claimed(plan, frames)], settled)
            if Kind.CONVERSION in frames and frames[Kind.CONVERSION]["id"].has_nulls():
                frames[Kind.CONVERSION] = self._with_ids(frames[Kind.CONVERSION], attributor)
            settled = piece.until or settled
            attributor.expire(settled, _SWEPT_AT_ONCE)
            yield replace(piece, frames=frames)

    def _link(self, linker: Linker, activity: list[Activity], settled: int) -> None:
        """Bids still ask about the links of a little before `settled`."""
        sightings = Activity.concat(activity).split(self._forgotten)[1]
        lag = self._config.history.lag if self._config.history else 0
        linker.expire(settled - 2 * lag, len(sightings) // 8 + 1)
        linker.add(sightings)
        linker.links.changed.clear()

    def _with_ids(self, conversions: pl.DataFrame, attributor: Attributor) -> pl.DataFrame:
        assert self._pseudonyms
        named = conversions.with_row_index("row")
        claims = named.filter(pl.col("id").is_null())
        claims = claims.with_columns(pseudonym=pseudonyms_of(claims, self._pseudonyms))
        parts = [named.drop_nulls("id"), attributor.attribute(claims).drop("pseudonym")]
        return pl.concat(parts, how="diagonal").sort("row").drop("row")

    def _enriched(
        self, pieces: Iterable[LogSlice], store: ProfileStore, joiner: Joiner
    ) -> Iterator[LogSlice]:
        plan, end = self._config.plan(), 0
        assert plan.history
        enricher = Enricher(plan, store, self.linker.links if self.linker else None)
        enricher.add(self.labels())
        for piece in pieces:
            joiner.take(piece)
            enricher.add(joiner.activity)
            end = piece.until or end
            if not plan.history.logged:
                piece = replace(piece, frames=enricher.enrich(piece.frames))
            enricher.settle(end - 2 * plan.history.lag)
            yield piece
        enricher.settle(end)

    def labels(self) -> Activity:
        """Those of the label files. One without a time holds from just before the logs."""
        history = self._config.history
        if not (history and self._pseudonyms):
            return Activity.none()
        undated = self.timeline.start() - 2 * history.lag
        return read_labels(self._config, self._pseudonyms, undated, self.timeline.warn)


def _claimed(plan: JoinPlan, frames: Mapping[Kind, pl.DataFrame]) -> Iterator[Activity]:
    """The sightings on conversions that have no auction yet, and so have not been joined."""
    if Kind.CONVERSION in frames:
        claims = depersonalised(plan, frames[Kind.CONVERSION].filter(pl.col("id").is_null()))
        yield sightings_of(persons_of(plan, claims), claims["received"].to_numpy())
