"""Stored data of format 1, brought to today's form as it is opened.

Each function takes data of either format, and leaves today's as it is.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array, pack, unpack
from bidloop_contract.store import Store
from streams.examples import NOT_CONVERTED, Examples, Fact, Parcel

STATE_FORMAT = 2
READABLE_FORMATS = (1, STATE_FORMAT)
ADDED_SETTINGS = ("join.memory", "outage.publisher")
"""State depends on these, and that of format 1 takes whichever value it is opened with."""
DROPPED_SETTINGS = ("features.hierarchy",)
"""Format 1 lists these too, and state depends on them no longer."""

_ORDER_BYTES, _ORDER_BYTES_USED = 40, 33


def upgrade_joiner(store: Store) -> None:
    """In one write. Events gain two columns, and orders a currency in place of their padding."""
    progress = json.loads(store.get(b"joiner/progress") or "{}")
    if not progress or "format" in progress:
        return
    for key, value in [*store.scan(b"inbox/"), *store.scan(b"waiting/")]:
        events = unpack(value)[0]
        store.put(key, pack(events | _added_columns(len(events["key"]))))
    for key, value in store.scan(b"orders/"):
        orders = np.frombuffer(value, np.uint8).reshape(-1, _ORDER_BYTES).copy()
        orders[:, _ORDER_BYTES_USED:] = 0
        store.put(key, orders.tobytes())
    store.put(b"joiner/progress", json.dumps(progress | {"format": STATE_FORMAT}).encode())
    store.commit()


def read_parcel(data: bytes) -> Parcel:
    """A record of the examples topic."""
    arrays, header = unpack(data)
    # Copied, since a numba kernel would be compiled a second time for read-only arrays.
    columns = _examples({name: array.copy() for name, array in arrays.items()})
    partition, first, clock = header
    return Parcel(partition, first, clock, Examples(**columns))


def upgrade_learner(state: dict[str, Any]) -> dict[str, Any]:
    """Parts that format 1 lacks stay absent, and so start afresh."""
    if "format" in state:
        return state
    merge, guard = state["merge"], state["guard"]
    merge["ahead"], merge["ready"] = list(map(_examples, merge["ahead"])), _examples(merge["ready"])
    if (value := state["funnel"]["value"]) and (totals := value["totals"][0])[0]:
        totals[:2] *= totals[2] / totals[0]  # from money to units of a usual order
    held, clock = _examples(guard["held"]), state["marks"][0]
    state["guard"] = {
        "alarms": [_alarm(record, clock) for record in guard["records"]],
        "held": [{name: column[:0] for name, column in held.items()}, held],
        "roster": None,
    }
    return state


def upgrade_outage(outage: Mapping[str, Any]) -> dict[str, Any]:
    """An item of `outages` in a summary or a learner's report."""
    told = {"feed": "conversions", "cause": "went missing", "remedy": "Check the postbacks."}
    return {**told, "field": None, "believed": False, **outage}


def _alarm(record: Mapping[str, Any], clock: int) -> dict[str, Any]:
    """A silence of conversions. Its watch is not kept, so it ends here."""
    end = clock if record["end"] is None else record["end"]
    whose = {"owner": -1 if record["owner"] else 0, "feed": 1, "field": None}
    return {**record, **whose, "observed": 0, "expected": 0, "until": end, "end": end}


def _examples(columns: Mapping[str, Array]) -> dict[str, Array]:
    if "paid_in" in columns:
        return dict(columns)
    paid = (columns["fact"] == Fact.BUCKET) & (columns["amounts"][:, 0] > 0)
    paid_in = np.where(paid, columns["outcome"], NOT_CONVERTED).astype(np.int8)
    return {**columns, "paid_in": paid_in, **_added_columns(len(paid))}


def _added_columns(count: int) -> dict[str, Array]:
    return {"currency": np.zeros(count, np.uint32), "publisher": np.zeros(count, "S1")}
