"""A config's logs as a row per user. Memory follows users and conversions, not impressions."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from agents.joiner.encoding import read_orders
from agents.joiner.goals import count_names, unmet_goal
from agents.settings.experiments import ExperimentSettings
from bidloop.config import Config
from bidloop.experiments.pending import Pending
from bidloop_contract.config.source_tables import FeatureSource
from bidloop_contract.config.sources import Sources
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind, feature_column
from streams.files import Timeline, open_logs
from streams.frames import EVENT_SCHEMA, feature_schema

_READ = ("id", "time", "received", "user", "campaign", "price", "event_id", "event", "value")
_NO_FEATURES = {"features": (), "numeric": (), "multi_valued": ()}
_END_OF_TIME = 2**62


class _Logs(Sources):
    events: tuple[str, ...] = ()

    def goal_events(self) -> tuple[str, ...]:
        return self.events

    def attributes_by_user(self) -> bool:
        return True  # a purchase with no ad behind it has a user and no id


@dataclass
class UserEvents:
    ads: pl.DataFrame
    """By user, the experiment's `impressions` and `spend`, and how many were `priced`."""
    orders: pl.DataFrame
    """Each conversion and refund once: `user`, `time`, `value`, and `touched` if an ad has it."""
    entries: pl.DataFrame | None
    """By user, from the bids: when they `entered`, their `bids`, `logged_cell` and features."""
    arrived: float
    """The share of the conversions that the ads will bring which has come so far."""


class _ByUser:
    """Sums, or first values, that are merged whenever they have doubled."""

    def __init__(self, *aggregates: pl.Expr) -> None:
        self._aggregates, self._parts = aggregates, list[pl.DataFrame]()

    def add(self, rows: pl.DataFrame) -> None:
        self._parts.append(rows.group_by("user").agg(self._aggregates))
        if sum(map(len, self._parts)) > 2 * len(self._parts[0]) + 100_000:
            self._parts = [self.whole().with_columns(pl.col(pl.String) + "")]

    def whole(self) -> pl.DataFrame:
        return pl.concat(self._parts).group_by("user").agg(self._aggregates)


class ExperimentLogs:
    def __init__(self, config: Config, settings: ExperimentSettings, scratch: Path) -> None:
        self.warnings: list[str] = []
        self.start = round(settings.start.timestamp() * 1e6) if settings.start else -_END_OF_TIME
        self.end = round(settings.end.timestamp() * 1e6) if settings.end else _END_OF_TIME
        self._config, self._settings, self._scratch = config, settings, scratch
        self._goals = goals = config.goal_heads()
        self._steps = first, *later = goals.chain(settings.goal or goals.default)
        since, views = sum(step.window for step in later), goals.views.get(first.goal)
        self.window = first.window + since
        """How long after a click the goal can be reached."""
        self._view_window = config.join.view_window if config.join.attribution == "view" else None
        if views and config.attributes_by_user():
            self._view_window = views.window + since
        self._ad = Kind.IMPRESSION if Kind.IMPRESSION in config.kinds() else Kind.CLICK

    def read(self, *, live: bool) -> UserEvents:
        """With `live`, the ads are those of the service's outcomes."""
        if Kind.CONVERSION not in self._config.kinds():
            raise InputError("An experiment is judged by its conversions. Add [conversions].")
        tables = {
            f"{kind}s": table.model_copy(
                update=_NO_FEATURES if isinstance(table, FeatureSource) else {}
            )
            for kind, table in self._config.tables().items()
        }
        if live:
            tables = self._recorded()
        logs, orders, last = self._open(tables), [], 0
        goals, names = self._goals, Counter[str]()
        for frames, until in self._slices(logs, self.warnings.append):
            count_names(names, frames[Kind.CONVERSION]["event"], goals)
            found = read_orders(frames[Kind.CONVERSION], goals, self._steps[-1].goal)
            found = found.filter(pl.col("converts") | (pl.col("value") < 0))
            orders.append(found.with_columns(pl.col(pl.String) + ""))
            last = until or last
        if problem := unmet_goal(names, self._steps[-1]):
            raise InputError(problem)
        wanted = pl.concat(orders)
        if not (wanted["value"] > 0).any():  # the refunds are of something else than the goal
            wanted = wanted.filter("converts")
        pending = Pending(self.window + self._config.join.grace, last)
        ads, touches = self._ads(logs, wanted, pending)
        credited = self._credited(wanted, touches)
        pending.add_delays((credited["received"] - credited["touched"]).drop_nulls().to_numpy())
        self.warnings += [*logs.warnings, *filter(None, [pending.warning()])]
        return UserEvents(ads, credited, self._entries(), pending.arrived())

    def _recorded(self) -> dict[str, Any]:
        from bidloop.experiments.recorded import recorded_tables

        if not self._settings.bids:
            raise InputError(
                "The outcomes hold no user, so the experiment needs its bids: set bids under "
                "[experiment] to files with each auction's id and user."
            )
        logs = self._open({"impressions": {"files": self._settings.bids, "user": "user"}})
        bids = (frames[Kind.IMPRESSION] for frames, _ in self._slices(logs, lambda warning: None))
        return recorded_tables(self._config, self._steps[-1], bids, self._scratch)

    def _ads(
        self, logs: Timeline, orders: pl.DataFrame, pending: Pending
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The sums by user, and the impressions and clicks that `orders` may be credited to."""
        join, sums = self._config.join, _ByUser(pl.col("impressions", "priced", "spend").sum())
        converted = pl.col("id").is_in(orders["id"].drop_nulls().implode())
        buyer = pl.col("user").is_in(orders.filter(pl.col("id").is_null())["user"].implode())
        recent, touches = _shaped(None).select("id", "user", "received"), []
        for frames, until in self._slices(logs, lambda warning: None):
            ads = frames[self._ad].unique("id", keep="first").join(recent, "id", how="anti")
            recent = pl.concat([recent, ads.select(recent.columns)])
            clicks = frames[Kind.CLICK].join(recent, "id", how="left", suffix="_of_ad")
            clicks = clicks.with_columns(user=pl.coalesce("user_of_ad", "user"))
            recent = recent.filter(pl.col("received") > (until or 0) - join.click_window)
            for rows, how, chosen in (
                (ads, "id", converted),
                (clicks, "click", buyer & (join.attribution != "none")),
                (ads, "view", buyer & (self._view_window is not None)),
            ):
                kept = rows.filter(chosen).select(pl.col("id", "user") + "", touched="time")
                touches.append(kept.with_columns(how=pl.lit(how)))
            inside = ads["time"].is_between(self.start, self.end, closed="left")
            pending.add_ads(ads["time"].to_numpy(), inside.to_numpy())
            price = pl.col("price")
            figures = {"impressions": pl.lit(1.0), "priced": price.is_not_null().cast(pl.Float64)}
            sums.add(ads.filter(inside).with_columns(**figures, spend=price))
        return sums.whole(), pl.concat(touches)

    def _credited(self, orders: pl.DataFrame, touches: pl.DataFrame) -> pl.DataFrame:
        """A user is in the cell that their ad was bought in, whatever the order says."""
        ads = touches.filter(how="id").unique("id", keep="first").select("id", "touched", to="user")
        orders = orders.join(ads, "id", how="left").with_columns(user=pl.coalesce("to", "user"))
        orders = orders.sort("time")
        for how, window in (("click", self.window), ("view", self._view_window)):
            last = touches.filter(how=how).select("user", at="touched").sort("at")
            orders = orders.join_asof(
                last, left_on="time", right_on="at", by="user", tolerance=window,
                check_sortedness=False,
            )  # fmt: skip
            by_user = pl.when(pl.col("id").is_null()).then("at")
            orders = orders.with_columns(touched=pl.coalesce("touched", by_user)).drop("at")
        orders = orders.with_columns(whose=pl.coalesce("user", "id"))
        orders = orders.sort("touched", nulls_last=True).unique(["whose", "order"], keep="first")
        return orders.select("user", "time", "received", "value", "touched")

    def _entries(self) -> pl.DataFrame | None:
        settings = self._settings
        if not settings.bids:
            return None
        fields = {"features": settings.features, "numeric": settings.numeric}
        table = {"files": settings.bids, "campaign": "cell", "price": "bid", "user": "user"}
        features = [feature_column(name) for name in (*settings.features, *settings.numeric)]
        firsts = _ByUser(
            pl.col("bids").sum(), pl.exclude("user", "bids").sort_by("entered").first()
        )
        try:
            logs = self._open({"impressions": table | fields})
            schema = feature_schema(self._sources({"impressions": table | fields}).feature_names())
            for frames, _ in self._slices(logs, self.warnings.append, schema):
                bid, rows = pl.col("price").is_not_null(), frames[Kind.IMPRESSION]
                rows = rows.filter(pl.col("time").is_between(self.start, self.end, closed="left"))
                rows = rows.filter(pl.col("campaign").is_not_null(), pl.col("user").is_not_null())
                rows = rows.filter(bid) if settings.enter_at == "bid" else rows
                named = {"entered": "time", "logged_cell": "campaign"}
                firsts.add(rows.select("user", *features, **named, bids=bid.cast(pl.Float64)))
        except InputError as error:
            raise InputError(_of_bids(str(error))) from None
        self.warnings += map(_of_bids, logs.warnings)
        return firsts.whole()

    def _sources(self, tables: Mapping[str, Any]) -> Sources:
        keys = {"clicks": {}, **tables, "currencies": self._config.currencies}
        keys["events"] = self._config.goal_events()
        sources = _Logs.model_validate(keys, context={"folder": self._config.folder})
        return sources.model_copy(update={} if "clicks" in tables else {"clicks": None})

    def _open(self, tables: Mapping[str, Any]) -> Timeline:
        logs = open_logs(self._sources(tables), self._scratch)
        if not logs.timed:
            raise InputError("An experiment's logs need times. Set time under each table.")
        return logs

    def _slices(
        self, logs: Timeline, warn: Callable[[str], None], more: Mapping[str, pl.DataType] = {}
    ) -> Iterator[tuple[dict[Kind, pl.DataFrame], int | None]]:
        rejected: Counter[Kind] = Counter()
        first: dict[Kind, str] = {}
        for piece in logs:
            for bad in piece.rejections:
                rejected[bad.kind] += 1
                first.setdefault(bad.kind, f"{bad.source}, line {bad.position}: {bad.problem}")
            yield {kind: _shaped(piece.frames.get(kind), more) for kind in Kind}, piece.until
        for kind, count in rejected.items():
            warn(f"Bad rows are left out: {count:,}. The first is {first[kind]}.")


def _shaped(frame: pl.DataFrame | None, more: Mapping[str, pl.DataType] = {}) -> pl.DataFrame:
    """Every column that is read, with no user where there is no consent."""
    schema = {name: EVENT_SCHEMA[name] for name in _READ} | dict(more)
    if frame is None:
        return pl.DataFrame(schema=schema)
    if "consent" in frame and "user" in frame:
        frame = frame.with_columns(user=pl.when(pl.col("consent").fill_null(True)).then("user"))
    absent = {name: pl.lit(None, kind) for name, kind in schema.items() if name not in frame}
    return frame.with_columns(**absent).select(list(schema))


def _of_bids(message: str) -> str:
    return message.replace("[impressions] files", "[impressions]").replace(
        "[impressions]", "[experiment] bids"
    )
