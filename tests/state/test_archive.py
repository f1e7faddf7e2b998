import numpy as np
import pytest

from bidloop_contract.durations import HOUR, MINUTE
from bidloop_contract.store import Store
from state import archive
from state.archive import Archive

RECORD = np.dtype([("key", "<u8"), ("opened", "<i8")])


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "RUN", 1000)
    monkeypatch.setattr(archive, "_PAGE_BITS", 3)
    with Store(tmp_path) as store:
        yield store


def test_it_finds_the_last_record_within_the_bounds_across_runs_and_restarts(store):
    rng, everything = np.random.default_rng(0), np.empty(0, RECORD)
    keys, own = rng.integers(2**64, size=3000, dtype=np.uint64), Archive(store, b"a/", HOUR, RECORD)
    for minute in range(1, 200, 7):
        records = np.empty(rng.integers(1500), RECORD)
        records["key"], records["opened"] = rng.choice(keys, len(records)), minute * MINUTE
        own.append(records)
        own.expire(minute * MINUTE)
        store.commit()
        own = Archive(store, b"a/", HOUR, RECORD) if minute % 2 else own
        everything, asked = np.append(everything, records), rng.choice(keys, 50)
        earliest, latest = np.full((50, 2), [minute - 60, minute - 7]).T * MINUTE
        inside = everything[
            (everything["opened"] >= earliest[0]) & (everything["opened"] <= latest[0])
        ]
        last = dict(inside.tolist())
        found, kept = own.find(asked, earliest, latest)
        assert found.tolist() == [at for at, key in enumerate(asked.tolist()) if key in last]
        assert kept.tolist() == [(key, last[key]) for key in asked[found].tolist()]


def test_memory_holds_one_run_and_the_disk_one_life(store):
    own, sizes = Archive(store, b"a/", HOUR, RECORD), []
    for hour in range(12):
        records = np.empty(20_500, RECORD)
        records["key"], records["opened"] = np.arange(len(records)) * 2**40 + hour, hour * HOUR
        own.append(records)
        own.expire(hour * HOUR)
        store.commit()
        sizes.append(sum(len(value) for _, value in store.scan(b"a/")))
        assert len(own._latest) < archive.RUN
    assert sizes[-1] < 1.1 * sizes[1]
