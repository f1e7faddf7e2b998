"""A joiner's store of format 1, whose blocks did not name their columns."""

import json
from itertools import islice
from typing import Any

import numpy as np

from bidloop_contract.arrays import Array, pack, unpack
from bidloop_contract.store import Store
from state.migrations import STATE_FORMAT
from state.migrations.examples import named_columns
from streams.named_columns import Dtype

_BLOCKS_AT_ONCE = 256
_PERSON = "user", "campaign", "vertical", "dwell_ms"


def upgrade_joiner(store: Store, record: Dtype, *, has_persons: bool) -> None:
    """Blocks move to new keys a few at a time, so it goes on where a crash has stopped it."""
    progress = json.loads(store.get(b"joiner/progress") or "{}")
    if not progress or "format" in progress:
        return
    person = np.dtype([(name, "<u8") for name in _PERSON if has_persons])
    keyed = [("key", "<u8"), ("opened", "<i8")]
    shown: list[Any] = [("time", "<i8"), ("features", record), ("observable", "?")]
    shown += [("person", person)]
    windows = {
        b"impressions/": [*keyed, *shown],
        b"clicks/": [*keyed, ("clicked_at", "<i8"), ("shown", "<i8"), *shown],
        b"orders/": [*keyed, ("click", "<u8"), ("value", "<f8"), ("is_goal", "?")],
    }
    for prefix, columns in windows.items():
        while blocks := list(islice(store.scan(prefix), _BLOCKS_AT_ONCE)):
            for key, value in blocks:
                store.put(
                    b"window/" + key, pack({"records": np.frombuffer(value, _aligned(columns))})
                )
                store.delete(key)
            store.commit()
    for key, value in [*store.scan(b"inbox/"), *store.scan(b"waiting/")]:
        store.put(key, pack(_events(unpack(value)[0], record, person)))
    store.put(b"joiner/progress", json.dumps(progress | {"format": STATE_FORMAT}).encode())
    store.commit()


def _aligned(columns: list[Any]) -> Dtype:
    """Every column began at a multiple of its items' size: 4 for features, 8 for the rest."""
    offsets, end = [], 0
    for name, kind in columns:
        offsets.append(end + -end % {"features": 4, "observable": 1, "is_goal": 1}.get(name, 8))
        end = offsets[-1] + np.dtype(kind).itemsize
    names, formats = zip(*columns, strict=True)
    return np.dtype(
        {"names": names, "formats": formats, "offsets": offsets, "itemsize": end + -end % 8}
    )


def _events(old: dict[str, Array], record: Dtype, person: Dtype) -> dict[str, Array]:
    events = named_columns(old, record)
    events["incumbent_p_click"], events["incumbent_p_conversion"] = old.pop("incumbent").T
    events["roles"] = np.where(old["is_goal"], 3, 2).astype("i1").view([("p_conversion", "i1")])
    events["fate"] = np.zeros(len(old["key"]), np.int8)
    events["person"] = (
        old["person"].view(person)[:, 0] if person.names else np.empty(len(old["key"]), person)
    )
    return {name: old[name] for name in old.keys() - {"codes", "names", "logged"}} | events
