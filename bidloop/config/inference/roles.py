"""What each column of one log is: a field of the event, an outcome, a feature or none of these."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from agents.joiner.goals import is_refund
from bidloop.checks.leakage import TOO_WELL, leakage_score
from bidloop.config.inference.kinds import label_named, preset_for
from bidloop.config.inference.names import CLICKED, CONVERTED, LOADER, VALUE
from bidloop.config.inference.samples import Column, Sample
from bidloop_contract.config.sources import Sources
from bidloop_contract.events.kinds import Kind
from bidloop_contract.events.scalars import NO_VALUE, NumberStyle
from streams.decoding import cells
from streams.decoding.layout import ColumnMapping

_TIME = r"time|timestamp|ts|datetime|date|at|hour|when"
_ARRIVAL = r"received|arrived|arrival|ingested|ingestion|ingest|postback|logged|server|collector"
_OWN_TIME = {
    Kind.IMPRESSION: r"imp|impression|view|served|bid|event",
    Kind.CLICK: r"click|clicked|event",
    Kind.CONVERSION: r"conversion|converted|conv|order|ordered|purchase|event",
}
_CONVERSION = (
    r"attributed|attribution|conversions?|converted|conv|installed|install|purchased?|order|booked"
)
_PRICE = (
    r"^(?:(?:win|winning|won|clear|cleared|clearing|market|pay|paying|paid|settled?|settlement"
    r"|charged?|billed|media|imp|impression|click|auction|total|net|gross|second|final|actual)_?)*"
    r"(?:price|cost|spend|spent|paid|charge|cpm|ecpm|cpc)"
    r"(?:_(?:paid|in|cpm|usd|eur|gbp|dollars|cents|micros?))*$"
)
_AFTER_THE_BID = (
    rf"{_CONVERSION}|revenue|payout|cpo|cpa|dwell|paid|payprice|cost|spend|won|win|winning|clearing"
    rf"|viewable|viewed|clicked|click_pos|click_nb|{_PRICE}|^bid(?:ding)?_?(?:price|amount|cpm)|^value$"
)
_DELAY = (
    rf"^(?=.*(?:{_CONVERSION}|convert|sale)|delay)"
    r"(?!.*(?:since|last|prior|previous)).*(?:delay|lag|after|to)"
)
_NO_REVENUE = (
    r"tax|taxes|vat|refund(?:ed|s)?|shipping|discounts?|fees?|tips?|cost|quantity|items|count|ltv"
    r"|lifetime"
)
_SCALES = {
    "value": {"micros?": 1e-6, "cents": 0.01},
    "price": {"micros?": 1e-6, "cents": 0.01, "e?cpm": 0.001},
    "converted_after": {
        "ms|millis|milliseconds": 0.001,
        "mins?|minutes": 60,
        "hours?": 3600,
        "days?": 86_400,
    },
}
_ORDER_ID = (
    r"^(?:ecommerce_)?(?:order|transaction|txn|purchase|conversion|invoice|booking|deal|receipt)"
    r"(?:_?(?:id|uuid|number|no|nr|num|ref|reference|key|code))?$"
)
_PERSON = r"^(?:user|uid|(?:user|visitor|cookie|device|customer)_?id|idfa|gaid|ifa)$"
_LOGIN = r"^(?:(?:account|login|member)(?:_?id)?|(?:hashed_)?e_?mail(?:_hash|_sha256)?)$"
_QUANTITY = r"count|num|n|age|days|hours|seconds|since|floor|bidfloor|score|frequency|recency|i\d+"
_CODE = r"id|version|osv|zip|code|category\d*"
_FEATURE_KEYS = ("features", "numeric", "multi_valued")
_ENOUGH_ROWS = 30


@dataclass
class Guess:
    sample: Sample
    settings: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """Why, by column."""
    to_fill_in: list[str] = field(default_factory=list)
    used: dict[str, Column] = field(default_factory=dict)
    """By field."""
    has_own_id: bool = False
    """Its preset knows the id."""

    def take(self, name: str, column: Column | None) -> Column | None:
        if column:
            self.settings[name], self.used[name] = column.name, column
        return column

    def free(self) -> list[Column]:
        taken = {column.name for column in self.used.values()} | {*self.left_out, *self.sample.only}
        return [column for column in self.sample.columns if column.name not in taken]

    def first(self, pattern: str, fits: Callable[[Column], bool] = lambda _: True) -> Column | None:
        return next(
            (column for column in self.free() if column.named(pattern) and fits(column)), None
        )


def guess_roles(
    sample: Sample, id_column: Column | None, later: dict[Kind, Column | None], alone: bool
) -> Guess:
    """`later` has the id column of each log that comes after this one in the funnel."""
    guess, kind = Guess(sample), sample.kind or Kind.CLICK
    if preset := preset_for(sample):
        guess.settings["preset"] = preset
        guess.take("id", None if preset == "openrtb" else id_column)
        return guess
    for column in sample.columns:
        if column.named("deleted") and (
            column.name.startswith("_") or column.named("^is_deleted$")
        ):
            guess.settings["skip"] = {column.name: ["*"] if column.named("at") else ["true", "1"]}
            guess.left_out[column.name] = "it marks the rows that were deleted at their source"
        elif column.named(LOADER) and (column.name.startswith("_") or column.typical_time):
            guess.left_out[column.name] = "a loader added it"
    guess.take("id", id_column)
    _times(guess, kind, later)
    guess.take(
        "campaign", guess.first(r"^(?:campaign|campaign_?id|cid)$") or guess.first("campaign")
    )
    guess.take("user", guess.first(_PERSON, lambda column: not column.is_flag))
    if kind is Kind.CONVERSION:
        guess.take("event_id", _order_id(guess))
        guess.take("event", guess.first(r"^(?:event|(?:event|conversion)_(?:name|type)|goal)$"))
        if "event" not in guess.used:  # or a refund would pass for a repeat of its order
            guess.take("event", guess.first("status|state|type|kind|action", _names_refunds))
        if sample.only and "event" not in guess.used and len(*sample.only.values()) > 1:
            guess.take("event", sample.column(*sample.only))
        _value(guess)
    else:
        _outcomes(guess, kind, later, alone)
        for name in ("dwell_ms", "observable", "incumbent_p_click", "incumbent_p_conversion"):
            guess.take(name, sample.column(name))
        guess.take("price", guess.first(_PRICE, _is_number))
        _scale(guess, "price", "price_scale")
        _features(guess, _labels(guess, later))
    for name in ColumnMapping.of(
        Sources(), kind
    ).wanted():  # or they would be read for their names alone
        if name not in guess.settings and sample.column(name):
            guess.settings[name] = ""
    return guess


def share_features(impressions: Guess, clicks: Guess) -> None:
    """A click's features are those of its impression, and only of use if it repeats them all."""
    theirs = {key: impressions.settings.get(key, []) for key in _FEATURE_KEYS}
    names = [name for listed in theirs.values() for name in listed]
    repeats = all((c := clicks.sample.column(name)) and c.distinct for name in names)
    for key, listed in theirs.items():
        for name in clicks.settings.pop(key, []):
            if not (repeats and name in names):
                clicks.left_out[name] = "a click takes the features of its impression"
        if repeats and listed:
            clicks.settings[key] = listed
    for name in names if repeats else ():
        clicks.left_out.pop(name, None)


def _order_id(guess: Guess) -> Column | None:
    """An `event_id` may be new in each retry, so an order's own id comes first."""

    def fits(column: Column) -> bool:
        ids = column.ids.drop_nulls()
        return ids.n_unique() > len(ids) / 4 and not (column.is_flag and len(ids) > 4)

    named = guess.first(_ORDER_ID, lambda column: column.typical_time is None and fits(column))
    return (
        named
        or guess.first("^(?:order|transaction)_?id$")
        or guess.first("^event_?id$")
        or guess.first("^id$", fits)
    )


def _scale(guess: Guess, name: str, setting: str) -> None:
    """From a unit in the column's name."""
    column = guess.used.get(name)
    if factors := [f for unit, f in _SCALES[name].items() if column and column.named(unit)]:
        guess.settings[setting] = math.prod(factors)


def _is_number(column: Column) -> bool:
    return column.numbers is not None or not column.distinct


def _names_refunds(column: Column) -> bool:
    refunds = is_refund(column.values)
    return bool(refunds.any() and not refunds.all())


def _is_delay(column: Column) -> bool:
    return column.named(_DELAY) and column.numbers is not None and column.typical_time is None


def _times(guess: Guess, kind: Kind, later: dict[Kind, Column | None]) -> None:
    def is_time(column: Column) -> bool:
        if column.typical_time is not None:
            return column.numbers is None or column.named(_TIME) or not column.named(_CODE)
        counted = column.numbers is not None and len(column.numbers) > 0
        if counted and column.named("hour|date"):  # 14102100 is a time, and 14 an hour of the day
            return bool(column.numbers is not None and (column.numbers > 1e7).all())
        named = column.named(r"(?:time|timestamp|ts|at)$") and not column.named("since|dwell|local")
        return named and not column.is_flag if column.distinct else named

    times = [column for column in guess.free() if is_time(column) and not _is_delay(column)]
    loaded = [
        c
        for c in guess.sample.columns
        if c.name in guess.left_out and c.typical_time and c.filled > 0.9
    ]
    if loaded and not times:
        times = loaded[:1]
        del guess.left_out[times[0].name]
        guess.to_fill_in.append(
            f'has only the time "{times[0].name}", which looks like that of a loader. Delays are '
            "wrong unless it says when the event happened"
        )
    full = [
        c for c in times if c.filled > 0.9 and c.values.is_in(["0", "-1"]).sum() < len(c.text) / 2
    ]

    def preference(column: Column) -> tuple[float, ...]:
        typical = (column.typical_time or 0) * (1 if kind is Kind.CONVERSION else -1)
        own = column.named(f"^time$|{_OWN_TIME[kind]}")
        fine = column.distinct > max(other.distinct for other in full) / 4  # no day, and no batch
        return fine, not column.named(_ARRIVAL), not column.named("date$|day"), own, typical

    if guess.take("time", max(full, key=preference, default=None)):
        arrival = (c for c in full if c.named(_ARRIVAL) and c is not guess.used["time"])
        guess.take("received", next(arrival, None))
    for column in times:
        if column in guess.used.values():
            continue
        outcome = kind is not Kind.CONVERSION and "time" in guess.used
        if outcome and kind is Kind.IMPRESSION and column.named("click|clicked"):
            name, own_table = "clicked_at", Kind.CLICK
        elif outcome and (column.named(_CONVERSION) or column not in full):
            name, own_table = "converted_at", Kind.CONVERSION
        else:
            name, own_table = "", kind
        if name and name not in guess.used and own_table not in later:
            guess.take(name, column)
        else:
            guess.left_out[column.name] = "it leaks the outcome" if name else "it is another time"


def _outcomes(guess: Guess, kind: Kind, later: dict[Kind, Column | None], alone: bool) -> None:
    sample, first = guess.sample, guess.sample.columns[0]
    label = guess.first("^(?:label|y|target)$", lambda column: column.is_label)
    if kind is Kind.IMPRESSION and Kind.CLICK not in later and "clicked_at" not in guess.used:
        unnamed = first if sample.headerless and first.is_label else None
        if not guess.take("clicked", label_named(sample, CLICKED) or label or unnamed):
            guess.to_fill_in.append('no column says what was clicked. Set clicked = "COLUMN"')
        label = None
        if sums := guess.first("^(?:(?:n|nb|num|total)_)?(?:impressions|imps|views)$", _is_number):
            guess.to_fill_in.append(
                f'has "{sums.name}", as a table of sums does. Each row has to be one impression'
            )
    if Kind.CONVERSION not in later and "converted_at" not in guess.used:
        flag = guess.take("converted", label_named(sample, CONVERTED) or label)
        delays = [column for column in guess.free() if _is_delay(column) and "time" in guess.used]
        delay = guess.take("converted_after", next(iter(delays), None))
        _scale(guess, "converted_after", "delay_scale")
        if not flag and not delay and kind is Kind.CLICK and alone:
            guess.to_fill_in.append(
                'no column says what converted. Set converted_at = "COLUMN", or add [conversions]'
            )
    if {"converted", "converted_at", "converted_after"} & guess.used.keys():
        _value(guess)


def _value(guess: Guess) -> None:
    amounts = [c for c in guess.free() if _is_number(c) and not c.named(_NO_REVENUE)]
    patterns = [f"^(?:{VALUE})$", "revenue", "total|gmv", VALUE]
    patterns += ["^price$"] if guess.sample.kind is Kind.CONVERSION else []
    best = next((found for p in patterns if (found := [c for c in amounts if c.named(p)])), [])
    if guess.take("value", next(iter(best), None)):
        _scale(guess, "value", "value_scale")
        guess.take("currency", guess.first("currency|cur"))
    if best[1:]:
        guess.to_fill_in.append(f'takes "{best[0].name}" as the revenue, and not "{best[1].name}"')


def _labels(guess: Guess, later: dict[Kind, Column | None]) -> list[pl.Series]:
    """For each outcome, which of the sample's rows had it."""
    labels = []
    for name, column in guess.used.items():
        if name in ("clicked", "converted"):
            labels.append(cells.read_count(column.text).values > 0)
        elif name == "converted_after":
            labels.append(cells.read_number(column.text, NumberStyle()).values > 0)
        elif name in ("clicked_at", "converted_at"):
            labels.append(~column.text.str.to_lowercase().is_in([*NO_VALUE, "0", "-1"]))
    if own := guess.used.get("id"):
        labels += [own.text.is_in(ids.values.implode()) for ids in later.values() if ids]
    return [label.fill_null(False) for label in labels]


def _features(guess: Guess, labels: list[pl.Series]) -> None:
    found: dict[str, list[str]] = {key: [] for key in _FEATURE_KEYS}
    for column in guess.free():
        key = _feature_type(column, guess.sample.headerless)
        if column.named("^(?:year|month|day|hour|hr|dt|ds|date)$") and any(
            column.name in path.partition for path in guess.sample.paths
        ):
            guess.left_out[column.name] = "it is a part of the time"
        elif why := _why_not(column, key, labels):
            guess.left_out[column.name] = why
        else:
            found[key].append(column.name.removeprefix("features."))
    guess.settings |= {key: names for key, names in found.items() if names}


def _feature_type(column: Column, headerless: bool) -> str:
    probe, numbers = column.probe, column.numbers
    lists = probe.filter(probe.str.contains(r"^[^\s,;|]+(?:[,;|] ?[^\s,;|]+)+$"))
    listed = len(lists) > len(probe) / 10 and lists.n_unique() > 1
    several = listed and (numbers is None or column.named("tags|segments|ids"))
    if column.is_list or several:
        return "multi_valued"
    if numbers is None or column.named(_CODE) or column.is_flag:
        return "features"
    if (
        column.no_numbers > len(column.values) / 1000
    ):  # as a number, each of these would cost its row
        return "features"
    measured = (numbers != numbers.floor()).any() or (numbers < 0).any()
    # Without a name to go by, counts show in that they get rarer as they grow.
    counts = numbers.value_counts().sort(numbers.name)["count"]
    third = len(counts) // 3
    counted = headerless and third > 1 and counts[:third].sum() > 4 * counts[-third:].sum()
    counted = counted and bool((numbers <= 1).any())
    return "numeric" if measured or counted or column.named(_QUANTITY) else "features"


def _why_not(column: Column, key: str, labels: list[pl.Series]) -> str | None:
    enough = len(column.values) >= _ENOUGH_ROWS
    history = column.named("past|prior|previous|last|since|floor")
    if (column.named(_AFTER_THE_BID) and not history) or column.named(CLICKED):
        return "it is not known at bid time, and leaks the outcome"
    if column.named(r"p_?click|p_?conversion|p_?ctr|p_?cvr"):
        return "it is a prediction. To compare with it, name it as incumbent_p_click or the like"
    if not column.distinct and not column.is_list:
        return "it is empty"
    values = column.text
    if key == "numeric":
        values = cells.read_number(values, NumberStyle()).values
    if any(leakage_score(values, label) > TOO_WELL for label in labels):
        return "it predicts the outcome almost perfectly, so it seems to leak it"
    if enough and key == "features" and column.uniqueness > 0.9:
        return "it is unique per row"
    if column.named(f"{_PERSON}|ip") or (column.named(_LOGIN) and not column.is_flag):
        return "it names a person or a device"
    if enough and column.distinct == 1 and column.filled == 1:
        return "it is the same in every row"
    return None
