"""What a survey says: repeats, join rates, delays against the windows, and likely mistakes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from agents.joiner.encoding import read_orders
from agents.joiner.goals import VIEW_THROUGH, absent_events
from bidloop.checks.leakage import TOO_WELL, leakage_score
from bidloop.checks.survey import Seen, Survey, loosely
from bidloop.config import Config
from bidloop_contract.arrays import Array
from bidloop_contract.config.goals import GoalHead
from bidloop_contract.durations import DAY, HOUR, MINUTE, format_duration
from bidloop_contract.events.kinds import Kind, feature_column

QUANTILES = (0.1, 0.5, 0.9, 0.99)

_ENOUGH, _FEW_VIEWS = 10, 0.05
_MANY_VERSIONS, _ENOUGH_VERSIONS, _FEW_AUCTIONS = 500, 100, 1000
_ZONE_STEP = 30 * MINUTE
_WIDEST_OFFSET = 26 * HOUR


@dataclass
class CheckedLog:
    kind: Kind
    read: int
    rejected: int
    repeats: float
    """Their share of the events."""
    first: int | None
    last: int | None


@dataclass
class Join:
    child: Kind
    parent: Kind
    matched: float
    """The share of the children whose parent is in the logs."""
    rate: float
    """The share of the parents that have a child. Browsing and refunds are no conversions."""
    window: int
    within: float | None
    """The share of the matched children that happened within the window."""
    delays: list[int]
    """From the parent to its first child, at `QUANTILES`."""
    goal: str = ""
    after: str | None = None
    """The goal that stands in the place of the parent."""
    view_through: float = 0.0
    """The share of the children that have an impression and no click."""

    @property
    def name(self) -> str:
        return f"{self.goal or self.child + 's'} to {self.after or self.parent + 's'}"


@dataclass
class Findings:
    sampled: bool
    without_id: int = 0
    """Conversions that will be attributed by their user, and are left out of `joins`."""
    events: list[CheckedLog] = field(default_factory=list)
    joins: list[Join] = field(default_factory=list)
    mistakes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    """On what is slow, though not wrong."""


def examine(found: Survey, config: Config, timed: bool) -> Findings:
    findings = Findings(
        sampled=any(seen.sampled for seen in found.seen.values()), without_id=found.without_id
    )
    for key, count in found.rejected.most_common():
        first = found.examples[key]
        findings.mistakes.append(
            f"{count:,} rejected among the {key[0]}s: {key[1]}. "
            f"The first is {first.source}, line {first.position}."
        )
    for kind in config.kinds():
        rejected = sum(count for (of, _), count in found.rejected.items() if of is kind)
        by_user = found.without_id if kind is Kind.CONVERSION else 0
        if seen := found.seen.get(kind):
            sample = seen.sample()
            repeats = 1 - len(_without_repeats(sample, kind)) / max(len(sample), 1)
            period = (seen.first, seen.last) if timed else (None, None)
            findings.events.append(
                CheckedLog(kind, seen.count + rejected + by_user, rejected, repeats, *period)
            )
            findings.mistakes += _mistakes_within(kind, sample, repeats, config)
        else:
            findings.events.append(CheckedLog(kind, rejected + by_user, rejected, 0.0, None, None))
            findings.mistakes += [] if by_user else [f"There are no {kind}s at all."]
    if Kind.IMPRESSION in found.seen and Kind.CLICK in found.seen:
        _join(found, None, config, timed, findings)
    if Kind.CLICK in found.seen and Kind.CONVERSION in found.seen:
        for head in config.goal_heads().steps.values():
            _join(found, head, config, timed, findings)
    findings.mistakes += absent_events(found.event_names, config.goals)
    findings.mistakes += [*_misspelt_campaigns(found, config), *_unknown_users(found)]
    if timed and config.publish.every and (kinds := [kind for kind in Kind if kind in found.seen]):
        findings.advice += _needless_versions(found.seen[kinds[0]], config.publish.every)
    return findings


def _needless_versions(auctions: Seen, every: int) -> Iterator[str]:
    """A version costs as much as thousands of events, however few of them are new."""
    versions = (auctions.sample()["received"] // every).n_unique()
    if versions >= _MANY_VERSIONS and (each := auctions.count / versions) < _FEW_AUCTIONS:
        days = math.ceil(every * min(_FEW_AUCTIONS / each, versions / _ENOUGH_VERSIONS) / DAY)
        yield (
            f"A backtest will spend most of its time on about {versions:,} versions, one for every "
            f"{each:,.0f} auctions. It is quicker with a longer every under [publish], such as "
            f'"{days}d". A live service with that config publishes as rarely.'
        )


def _misspelt_campaigns(found: Survey, config: Config) -> Iterator[str]:
    samples = (seen.sample() for seen in found.seen.values())
    logged = {name for s in samples if "campaign" in s for name in s["campaign"].unique() if name}
    by_lower_case = {name.lower(): name for name in logged}
    for campaign in config.campaigns:
        if campaign.name not in logged and (other := by_lower_case.get(campaign.name.lower())):
            yield f'[[campaigns]] has "{campaign.name}", and the logs spell it "{other}".'


def _unknown_users(found: Survey) -> Iterator[str]:
    """Most orders may be organic, but not all."""
    limit = min(found.claimed.limit, found.reached.limit)
    claimed, reached = (
        set(seen.sample(limit)["id"]) if seen.parts else set()
        for seen in (found.claimed, found.reached)
    )
    if len(claimed) >= _ENOUGH and claimed.isdisjoint(reached):
        yield (
            f"{found.without_id:,} conversions have no id, and none of their users has an "
            "impression or a click. Check that user names the same thing in all logs."
        )


def _without_repeats(events: pl.DataFrame, kind: Kind) -> pl.DataFrame:
    same = ["id", "order"] if kind is Kind.CONVERSION else ["id"]
    return events.unique(same, keep="first", maintain_order=True)


def _mistakes_within(
    kind: Kind, events: pl.DataFrame, repeats: float, config: Config
) -> Iterator[str]:
    if repeats > 0.2:
        yield (
            f"{repeats:.0%} of the {kind}s repeat another. Check that id under [{kind}s] names "
            "the auction, and that the files do not overlap."
        )
    early = int((events["received"] < events["time"] - 10 * MINUTE).sum())
    if early > max(len(events) / 10, _ENOUGH):
        yield (
            f"{early / len(events):.0%} of the {kind}s were received well before they happened. "
            f"The two columns under [{kind}s] may be swapped, or in different time zones."
        )
    table = config.table(kind)
    for key in ("features", "numeric", "multi_valued"):
        for name in getattr(table, key, ()) if len(events) >= 100 else ():
            values = events.get_column(feature_column(name), default=pl.Series()).drop_nulls()
            if name != "campaign" and not len(values):
                yield f'The feature "{name}" is empty in the {kind}s.'
            elif key == "features" and values.n_unique() > len(events) * 0.9:
                yield f'The feature "{name}" is nearly unique per row, so it cannot be learned.'


def _join(
    found: Survey, head: GoalHead | None, config: Config, timed: bool, findings: Findings
) -> None:
    """Conversions to their parents for a goal's head, and without one, clicks to impressions."""
    parent, child = (Kind.CLICK, Kind.CONVERSION) if head else (Kind.IMPRESSION, Kind.CLICK)
    window, goals = head.window if head else config.join.click_window, config.goal_heads()
    limit = min(found.seen[parent].limit, found.seen[child].limit)
    parents, children = (_without_repeats(found.seen[k].sample(limit), k) for k in (parent, child))
    if head and head.after:
        parents = read_orders(children, goals, head.after).filter("converts")
        parents = parents.unique("id", keep="first", maintain_order=True)
    if head:
        children = read_orders(children, goals, head.goal).filter("converts")
    if not len(parents) or not len(children):
        return
    starts = parents.select("id", start="time", opened="received")
    pairs = children.join(starts, on="id", maintain_order="left")
    delays = (pairs["time"] - pairs["start"]).to_numpy()
    if head and head.after:  # a step on the day of a dated one may well have followed it
        delays = np.where(
            _is_day_end(pairs["start"].to_numpy()) & (delays > -DAY), delays.clip(0), delays
        )
    firsts = delays[pairs["id"].is_first_distinct().to_numpy()]
    outcome = parents["id"].is_in(children["id"].implode())
    measured = timed and len(pairs) > 0
    join = Join(
        child,
        parent,
        matched=len(pairs) / len(children),
        rate=int(outcome.sum()) / len(parents),
        window=window,
        within=float(((delays >= -config.join.grace) & (delays <= window)).mean())
        if measured
        else None,
        delays=[int(delay) for delay in np.quantile(firsts, QUANTILES)] if measured else [],
    )
    findings.joins.append(join)
    if head:
        join.goal, join.after = head.goal, head.after
    if head and not head.after and Kind.IMPRESSION in found.seen:
        join.view_through = _view_through(found.seen[Kind.IMPRESSION], parents, children)
        if join.view_through > _FEW_VIEWS and head.goal not in goals.views:
            findings.mistakes.append(
                f"{join.view_through:.0%} of the {_nouns(join)} are {VIEW_THROUGH}"
            )
    findings.mistakes += _unmatched(parents, children, join)
    if measured:
        by_day = bool(_is_day_end(pairs["time"].to_numpy()).mean() > 0.5)
        by_day |= not (pairs["start"].to_numpy() % HOUR).any()
        one_clock = any(getattr(t, "converted_after", None) for t in config.tables().values())
        one_clock |= bool(join.after)
        findings.mistakes += _odd_delays(
            firsts, join, by_day or (one_clock and child is Kind.CONVERSION)
        )
        findings.mistakes += _beyond_grace(pairs, join, config.join.grace) if head else ()
    if join.after:
        return
    if child is Kind.CONVERSION and Kind.IMPRESSION in found.seen:
        shown = _without_repeats(found.seen[Kind.IMPRESSION].sample(limit), Kind.IMPRESSION)
        shown = shown.filter(pl.col("id").is_in(parents["id"].implode()))
        findings.mistakes += _leaks(shown, shown["id"].is_in(children["id"].implode()), child)
    leaks = _leaks(parents, outcome, child)
    findings.mistakes += [leak for leak in leaks if leak not in findings.mistakes]


def _beyond_grace(pairs: pl.DataFrame, join: Join, grace: int) -> Iterator[str]:
    """Conversions that happen in time, and are lost by when they or their step before arrive."""
    delays = (pairs["time"] - pairs["start"]).to_numpy()
    late = (pairs["received"] - pairs["start"]).to_numpy() - join.window
    ways = {"happen within the window but arrive too late to count": (late, 0.05)}
    if join.after:
        dated = _is_day_end(pairs["start"].to_numpy())
        early = (pairs["opened"] - pairs["received"]).to_numpy() * (delays >= -DAY * dated)
        why = "is dated only by its day, and so counts at the day's end"
        why = why if dated.mean() > 0.5 else "arrives later"
        ways[f'are lost because their "{join.after}" {why}'] = early, 0.01
    for what, (gaps, tolerated) in ways.items():
        lost = gaps[(gaps > grace) & (delays <= join.window)]
        if (share := len(lost) / len(pairs)) > tolerated:
            enough = format_duration(
                math.ceil(np.quantile(lost, 0.99, method="higher") / HOUR) * HOUR
            )
            yield f"{share:.0%} of the {_nouns(join)} {what}. Raise grace under [join] to {enough}."


def _is_day_end(times: Array) -> Array:
    """In any time zone, a date is read as its last microsecond."""
    found: Array = times % MINUTE == MINUTE - 1
    return found


def _view_through(shown: Seen, clicks: pl.DataFrame, conversions: pl.DataFrame) -> float:
    """The sample of impressions is mostly the smallest, so it decides which conversions count."""
    ids = conversions.filter(pl.col("lot") <= shown.limit)["id"]
    viewed = ids.is_in(shown.sample()["id"].implode()) & ~ids.is_in(clicks["id"].implode())
    return int(viewed.sum()) / max(len(ids), 1)


def _nouns(join: Join) -> str:
    return f'"{join.goal}" conversions' if join.goal else f"{join.child}s"


def _unmatched(parents: pl.DataFrame, children: pl.DataFrame, join: Join) -> Iterator[str]:
    orphans = children.join(parents, on="id", how="anti")

    def alike(change: pl.Expr) -> int:
        return len(orphans.select(id=change).join(parents.select(id=change), on="id", how="semi"))

    by_case, loose = alike(pl.col("id").str.to_lowercase()), alike(loosely(pl.col("id")))
    for count, how in ((by_case, "case"), (loose - by_case, "leading zeros, dashes or quotes")):
        if count > max(len(orphans) / 10, 0):
            yield (
                f"{count / len(children):.0%} of the {join.child}s miss their {join.parent} "
                f"because the ids differ only in {how}. Export both logs with the same spelling."
            )
    if join.matched + join.view_through >= 0.8 or loose > len(orphans) / 2:
        return
    if join.after:
        yield (
            f'Only {join.matched:.1%} of the {_nouns(join)} follow "{join.after}", and the others '
            f"do not count. If they should, remove after under [goals.{join.goal}]."
        )
    elif (
        join.child is Kind.CLICK
        and "has_features" in orphans.columns
        and orphans["has_features"].all()
    ):
        yield (
            f"Only {join.matched:.1%} of the clicks have their impression. The others stand alone "
            "and teach conversions, but a click rate learned from these logs may be far too low."
        )
    else:
        yield (
            f"Only {join.matched:.1%} of the {_nouns(join)} have their {join.parent}. Check that "
            "id names the same thing in both logs, and that they cover the same time."
        )


def _odd_delays(delays: Array, join: Join, says_no_zone: bool) -> Iterator[str]:
    """A wrong time zone moves the shortest delays from about zero to about its offset.

    `says_no_zone` holds where one side has only days, or where the log gives the delay itself.
    """
    shortest = float(np.quantile(delays, 0.02))
    offset = round(shortest / _ZONE_STEP) * _ZONE_STEP
    zone = f"The time zone may be off by {format_duration(abs(offset))}: set timezone under"
    zone += f" [{join.parent}s] and [{join.child}s]."
    enough = len(delays) >= _ENOUGH and not says_no_zone
    if (share := (delays < 0).mean()) > 0.05:
        cause = zone if 0 < -offset <= _WIDEST_OFFSET else "Check the clocks, and time_format."
        if join.after:
            cause = f"If that is usual, remove after under [goals.{join.goal}]."
        parent = f'"{join.after}"' if join.after else join.parent
        yield f"{share:.0%} of the {_nouns(join)} happen before their {parent}. {cause}"
    elif enough and 0 < offset <= _WIDEST_OFFSET and shortest > 0.9 * _ZONE_STEP:
        soonest = f"{spoken(shortest)} after its {join.parent}"
        yield f"Hardly any {join.child} comes sooner than {soonest}. {zone}"
    elif (beyond := (delays > join.window).mean()) > 0.1:
        key = (
            f"window under [goals.{join.goal}]"
            if join.goal
            else f"{join.child}_window under [join]"
        )
        yield (
            f"{beyond:.0%} of the {_nouns(join)} happen after the {format_duration(join.window)} "
            f"window, and do not count. If they should, raise {key}."
        )


def _leaks(parents: pl.DataFrame, outcome: pl.Series, child: Kind) -> Iterator[str]:
    for column in parents.columns:
        name = column.removeprefix(feature_column(""))
        if name != column and leakage_score(parents[column], outcome) > TOO_WELL:
            yield (
                f'The feature "{name}" predicts {child}s too well. If it is not known at bid '
                "time, it leaks the outcome: take it out."
            )


def spoken(micros: float) -> str:
    """A delay, to two or three digits.

    >>> spoken(90 * MINUTE), spoken(-3e6)
    ('1.5h', '-3s')
    """
    units = (("d", 24 * HOUR), ("h", HOUR), ("m", MINUTE))
    unit, size = next((pair for pair in units if abs(micros) >= pair[1]), ("s", 1e6))
    return f"{round(micros / size, 1):g}{unit}"
