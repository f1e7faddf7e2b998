"""Whose each event is. A joiner notes it here, and hands it on as activity."""

import numpy as np
import polars as pl

from agents.joiner.privacy import by_distinct
from agents.plan import Plan
from bidloop_contract.arrays import Array
from bidloop_contract.profiles.acts import Act, tag_of
from bidloop_contract.profiles.pseudonyms import NOBODY, REFUSED
from streams.activity import Activity

PERSON_WIDTH = 4
USER, CAMPAIGN_TAG, VERTICAL_TAG, DWELL_MS = range(PERSON_WIDTH)
"""The columns of `person`, a uint64 array. It has none where users are not followed."""

_LONGEST_DWELL_MS = 3_600_000  # a tab that was left open


def person_width(plan: Plan) -> int:
    return PERSON_WIDTH if plan.pseudonyms else 0


def persons_of(plan: Plan, frame: pl.DataFrame) -> Array:
    """From a frame that is depersonalised."""
    person = np.zeros((frame.height, person_width(plan)), np.uint64)
    if plan.pseudonyms:
        person[:, USER] = frame["pseudonym"].to_numpy()
        person[:, CAMPAIGN_TAG] = tags_of(frame, "campaign")
        person[:, VERTICAL_TAG] = tags_of(frame, plan.vertical_column)
        if "dwell_ms" in frame:
            person[:, DWELL_MS] = frame["dwell_ms"].fill_null(0).clip(0, _LONGEST_DWELL_MS)
    return person


def tags_of(frame: pl.DataFrame, column: str) -> Array:
    if column not in frame:
        return np.zeros(frame.height, np.uint32)
    return by_distinct(frame[column], lambda names: np.fromiter(map(tag_of, names), np.uint32))


def inherited(own: Array, parent: Array) -> Array:
    """A click or conversion belongs to its parent's user and ad. A refusal on either holds."""
    person = np.where(parent == NOBODY, own, parent)
    if own.shape[1]:
        person[own[:, USER] == REFUSED, USER] = REFUSED
        person[:, DWELL_MS] = own[:, DWELL_MS]
    return person


class Witness:
    def __init__(self, currency: int) -> None:
        self.currency = currency
        """The first that an order named. Spend in another one would not add up with it."""
        self._parts: list[Activity] = []

    def note(self, act: Act, person: Array, due: Array, time: Array, key: Array) -> None:
        """Views or clicks."""
        if person.size:
            self._add(person, act, due, time=time, key=key, amount=person[:, DWELL_MS] / 1000)

    def note_orders(self, person: Array, orders: Array, time: Array) -> None:
        """Of the orders' records, those that are the goal or a refund."""
        if person.size:
            value, named = np.nan_to_num(orders["value"]).clip(-1e30, 1e30), orders["currency"]
            self.currency = self.currency or int(next(iter(named[named != 0]), 0))
            act = np.where(value < 0, Act.REFUND, Act.CONVERSION)
            person = person * (orders["is_goal"] | (value < 0))[:, None]
            counted = (named == 0) | (named == self.currency)
            self._add(person, act, orders["opened"], time=time, amount=value * counted)

    def take(self) -> Activity:
        activity, self._parts = Activity.concat([Activity.none(), *self._parts]), []
        return activity.sorted()

    def _add(self, person: Array, act: Act | Array, due: Array, **known: Array) -> None:
        tags = {"campaign": person[:, CAMPAIGN_TAG], "vertical": person[:, VERTICAL_TAG]}
        activity = Activity.of(person[:, USER], act, due, **tags, **known)
        self._parts.append(activity[activity.user > REFUSED])
