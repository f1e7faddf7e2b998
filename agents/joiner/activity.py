"""Whose each event is. A joiner notes it here, and hands it on as activity."""

import numpy as np
import polars as pl

from agents.joiner.plan import JoinPlan
from agents.joiner.privacy import by_distinct
from bidloop_contract.arrays import Array
from bidloop_contract.config.identity import LOGIN, MAX_SIGNALS, SIGNAL
from bidloop_contract.profiles.acts import Act, tag_of
from bidloop_contract.profiles.pseudonyms import NOBODY, REFUSED
from streams.activity import Activity
from streams.features import CAMPAIGN, column_of
from streams.named_columns import Dtype

_PERSON = np.dtype([("user", "<u8"), ("campaign", "<u4"), ("vertical", "<u4"), ("dwell_ms", "<u4")])
_SIGHTED = np.dtype([*_PERSON.descr, ("device", "<u8"), ("signals", "<u8", (1 + MAX_SIGNALS,))])
"""`device` is the event's own user, if it names one. The first of `signals` is its login."""
_LONGEST_DWELL_MS = 3_600_000  # a tab that was left open


def person_record(plan: JoinPlan) -> Dtype:
    """A pseudonym and the tags of the ad. It has no columns where users are not followed."""
    return (_SIGHTED if plan.has_signals else _PERSON) if plan.pseudonyms else np.dtype([])


def persons_of(plan: JoinPlan, frame: pl.DataFrame) -> Array:
    """From a frame that is depersonalised."""
    person = np.zeros(frame.height, person_record(plan))
    if plan.pseudonyms:
        person["user"] = frame["pseudonym"].to_numpy()
        person["campaign"] = tags_of(frame, CAMPAIGN)
        person["vertical"] = tags_of(frame, column_of(plan.vertical))
        if "dwell_ms" in frame:
            person["dwell_ms"] = frame["dwell_ms"].fill_null(0).clip(0, _LONGEST_DWELL_MS)
    if plan.has_signals and "signals" in frame:
        person["device"] = person["user"]
        logins, signals = (frame["signals"].str.extract_all(rf"{k}:\w+") for k in (LOGIN, SIGNAL))
        tokens = (signals.list.get(at, null_on_oob=True) for at in range(MAX_SIGNALS))
        for at, own in enumerate([logins.list.first(), *tokens]):
            numbers = own.str.slice(-16).str.to_integer(base=16, dtype=pl.UInt64)
            person["signals"][:, at] = numbers.fill_null(0).to_numpy()
    return person


def sightings_of(person: Array, due: Array) -> Activity:
    """Each login and signal of these events, unless they have no device or no consent."""
    if person.dtype != _SIGHTED:
        return Activity.none()
    rows, places = np.nonzero(person["signals"] * (person["device"] > REFUSED)[:, None])
    acts, keys = np.where(places, Act.SIGNAL, Act.LOGIN), person["signals"][rows, places]
    return Activity.of(person["device"][rows], acts, due[rows], key=keys)


def tags_of(frame: pl.DataFrame, column: str) -> Array:
    if column not in frame:
        return np.zeros(frame.height, np.uint32)
    return by_distinct(frame[column], lambda names: np.fromiter(map(tag_of, names), np.uint32))


def inherited(own: Array, parent: Array) -> Array:
    """A click or conversion belongs to its parent's user and ad. A refusal on either holds."""
    person = own.copy()
    if person.itemsize:
        for name in ("user", "campaign", "vertical"):
            person[name] = np.where(parent[name] == NOBODY, own[name], parent[name])
        person["user"][own["user"] == REFUSED] = REFUSED
    if person.dtype == _SIGHTED:
        is_own = (own["user"] > REFUSED) & (person["user"] != REFUSED)
        person["device"] = np.where(is_own, own["user"], person["user"])
    return person


class ActivityExtractor:
    def __init__(self, currency: int) -> None:
        self.currency = currency
        """The first that an order named. Spend in another one would not add up with it."""
        self._parts: list[Activity] = []

    def note(self, act: Act, person: Array, due: Array, time: Array, key: Array) -> None:
        """Views or clicks."""
        if person.nbytes:
            self._add(person, act, due, time=time, key=key, amount=person["dwell_ms"] / 1000)

    def note_orders(self, person: Array, orders: Array, time: Array, key: Array | int = 0) -> None:
        """Of the orders' records, those that are the goal or a refund."""
        if person.nbytes:
            value, named = np.nan_to_num(orders["value"]).clip(-1e30, 1e30), orders["currency"]
            self.currency = self.currency or int(next(iter(named[named != 0]), 0))
            act = np.where(value < 0, Act.REFUND, Act.CONVERSION)
            person = person.copy()
            person["user"][~orders["is_goal"] & (value >= 0)] = NOBODY
            counted = (named == 0) | (named == self.currency)
            self._add(person, act, orders["opened"], time=time, amount=value * counted, key=key)

    def take(self) -> Activity:
        activity, self._parts = Activity.concat([Activity.none(), *self._parts]), []
        return activity.sorted()

    def _add(self, person: Array, act: Act | Array, due: Array, **known: Array | int) -> None:
        tags = {name: person[name] for name in ("campaign", "vertical")}
        activity = Activity.of(person["user"], act, due, **tags, **known)
        self._parts.append(activity[activity.user > REFUSED])
        self._parts.append(sightings_of(person, due))
