"""A learner's state of format 1, which found a value's weights by position."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array
from state.migrations.examples import upgrade_examples
from state.migrations.snapshots import by_head
from streams.examples import NEVER
from streams.features import CHECK_SEED, field_key
from streams.hashing import murmur3
from streams.named_columns import Dtype

Json = Mapping[str, Any]


def upgrade_learner(state: dict[str, Any], record: Dtype, fields: Sequence[Json]) -> None:
    """In place. Parts that format 1 lacks stay absent, and so start afresh."""
    if "format" in state:
        return
    state["schedule"] = state.pop("cutter")
    merge, guard, funnel = state["merge"], state["guard"], state["funnel"]
    merge["ahead"] = [upgrade_examples(rows, record) for rows in merge["ahead"]]
    merge["popped"] = 0
    merge["ready"] = upgrade_examples(merge["ready"], record)
    funnel["fields"], funnel["table"] = fields, _table(funnel["table"], fields)
    for head in funnel["heads"]:
        if "model" in head:  # a stock model knows the values so far by their rows' numbers
            in_use = np.flatnonzero(funnel["table"]["slot_of"] >= 0).tolist()
            head["one_hot"] = [(row, row) for row in (*range(-len(head["closed"]), 0), *in_use)]
        else:
            _upgrade_head(head, len(fields))
    if (value := funnel["value"]) and (totals := value["totals"][0])[0]:
        totals[:2] *= totals[2] / totals[0]  # from money to units of a usual order
    models = {"delays": funnel["delays"], "by_origin": np.zeros((2, 2)), "lift": 1.0}
    funnel |= {
        "models": {"p_conversion": models},
        "values": {"": value},
        "outputs": None,
        "found": [],
        "evicted": None,
    }
    clock, *period, closed = state["marks"]
    state |= {"clock": clock, "periods": {"ends": period, "counts": [1, 0, 0, 0]}}
    state["horizon.p_conversion"] = {"first_closed": [NEVER] * closed, "curve": None}
    samples = state["schedule"]["samples"]
    state["samples"] = {"traffic": samples["traffic"], "samples": by_head(samples)}
    held = upgrade_examples(guard["held"], record)
    state["guard"] = {
        "alarms": [_alarm(record, clock) for record in guard["records"]],
        "held": [{name: column[:0] for name, column in held.items()}, held],
        "roster": None,
    }


def _upgrade_head(head: dict[str, Any], fields: int) -> None:
    """It had no lateness, no means for numbers, and no drift by time."""
    lateness, weights = 0.001, head["table"][:, 0]
    head["notes"] = np.zeros((len(weights), 4), np.float32)
    head["notes"][:, 1], head["notes"][:, 2] = lateness, weights
    for name, start in (("priors", lateness), ("evidence", 0), ("precision", 0.25)):
        head[name] = np.insert(head[name], 2, start, axis=1)
    head |= {"tag": None, "knows_all_buckets": False, "means": {}, "level": {"width": None}}
    head["drift"] = {"period": 0, "fields": np.zeros((fields, 3))}


def _table(old: Mapping[str, Array], fields: Sequence[Json]) -> dict[str, Any]:
    """Each cell gets its key. An exact value's follows from its text."""
    used = old["cells"][:, 0] != 0
    slots, entries = (
        old["touched"][used],
        np.zeros(used.sum(), [("key", "<u8"), ("row", "<i4"), ("owner", "<i4")]),
    )
    entries["row"], entries["owner"] = old["cells"][used].T
    texts = dict(zip(old["named"].tolist(), map(bytes.decode, old["names"].tolist()), strict=True))
    names = {}
    for field in fields:
        own = (field["offset"] <= slots) & (slots < field["offset"] + field["size"])
        values, rows = (
            (slots[own] - field["offset"]).astype(np.uint64),
            entries["row"][own].tolist(),
        )
        if rows and rows[0] in texts:
            names[field["name"]] = [(row, texts[row]) for row in rows]
            low, high = (murmur3([texts[row] for row in rows], seed) for seed in (0, CHECK_SEED))
            values, entries["owner"][own] = high.astype(np.uint64) << np.uint64(32) | low, 0
        entries["key"][own] = field_key(field["name"]) ^ values
    kept = {name: old[name] for name in ("slot_of", "free", "tallies")}
    none = np.zeros(len(old["slot_of"]), np.float32)
    counts = [none + 3, none, 3.0]  # until they are counted, all values pass for frequent
    return {**kept, "counts": counts, "ages": old["age"], "entries": entries, "names": names}


def _alarm(record: Json, clock: int) -> dict[str, Any]:
    """A silence of conversions. Its watch is not kept, so it ends here."""
    end = clock if record["end"] is None else record["end"]
    whose = {"owner": -1 if record["owner"] else 0, "feed": 1, "field": None}
    return {**record, **whose, "observed": 0, "expected": 0, "until": end, "end": end}
