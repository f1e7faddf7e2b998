"""The prediction log, and the files of outcomes."""

import tracemalloc

import numpy as np
import polars as pl
import pytest

from bidloop_contract.durations import DAY, HOUR
from bidloop_contract.store import Store
from state import outcome_files
from state.outcome_files import OutcomeFiles, mirror
from state.prediction_log import PredictionLog
from tests.support.s3 import local_s3

RECORD = np.dtype([("key", "u8"), ("opened", "i8"), ("chance", "f4")])
ROWS = pl.DataFrame({"id": range(200)}).with_columns(
    closed_at=(20_000 * DAY + pl.col("id") // 2 * HOUR).cast(pl.Datetime("us", "UTC"))
)


def test_the_log_finds_each_entry_after_a_restart_until_it_expires(tmp_path):
    random, entries = np.random.default_rng(0), np.zeros(20_000, RECORD)
    entries["key"], entries["chance"] = random.permutation(20_000) // 2, random.random(20_000)
    entries["opened"] = np.sort(random.integers(0, 10**9, 20_000))
    entries["opened"][5000:9000] = entries["opened"][5000]  # more than a block in one instant
    entries["key"][5000:9000] = 50_000 + np.arange(4000)
    for part in np.array_split(entries, 7):
        with Store(tmp_path) as store:
            log = PredictionLog(store, b"log/", RECORD)
            log.append(part)
            log.save()
            store.commit()
    with Store(tmp_path) as store:
        log, asked = PredictionLog(store, b"log/", RECORD), random.permutation(entries)
        assert log.find(asked["key"], asked["opened"])[1].tolist() == asked.tolist()
        assert not len(log.find(asked["key"], asked["opened"] + 1)[0])
        log.expire(entries["opened"][15_000])
        left = log.find(entries["key"], entries["opened"])[0]
        assert 12_000 < left[0] <= 15_000 and len(left) == 20_000 - left[0]


def test_the_log_holds_no_memory_for_days_that_have_expired(tmp_path):
    """Where times are only dates, a block is a whole day."""
    entries, held = np.zeros(50_000, RECORD), []
    entries["key"] = np.arange(len(entries))
    with Store(tmp_path) as store:
        log = PredictionLog(store, b"log/", RECORD)
        tracemalloc.start()
        for day in range(1, 21):
            entries = entries.copy()
            entries["opened"] = day * DAY
            log.append(entries)
            found = log.find(entries["key"], entries["opened"] - DAY)[0]
            assert len(found) == len(entries) * (day > 1)
            log.expire((day - 2) * DAY)
            store.commit()
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert held[-1] < 1.2 * held[4]


@pytest.fixture(params=["folder", "bucket"])
def place(request, tmp_path):
    if request.param == "folder":
        yield str(tmp_path / "outcomes [1]")
    else:
        with local_s3():
            yield "s3://bucket/outcomes"


def stored(place, copy):
    mirror(place, copy)
    return {p.relative_to(copy).as_posix(): pl.read_parquet(p) for p in sorted(copy.glob("*/*/*"))}


def test_rows_that_are_written_again_after_a_crash_are_there_once(place, tmp_path, monkeypatch):
    monkeypatch.setattr(outcome_files, "ROWS_IN_A_FILE", 30)
    files = OutcomeFiles(place, 3)
    files.add("clicks", ROWS[:70])
    files.write()
    committed = files.progress()
    files.add("clicks", ROWS[70:150])
    files.write()
    files = OutcomeFiles(place, 3, committed)
    for rows in ROWS[70:].iter_slices(26):
        files.add("clicks", rows)
        files.write()
    found = stored(place, tmp_path / "copy")
    assert pl.concat(found.values()).equals(ROWS)
    assert list(found)[:3] == [
        "clicks/day=2024-10-04/003-00000.parquet",
        "clicks/day=2024-10-04/003-00001.parquet",
        "clicks/day=2024-10-05/003-00000.parquet",
    ]


def test_days_past_the_retention_are_deleted(place, tmp_path):
    files = OutcomeFiles(place)
    files.add("clicks", ROWS)
    files.write()
    assert len(stored(place, tmp_path / "copy")) == 5
    files.clear(2 * DAY)
    assert pl.concat(stored(place, tmp_path / "copy").values()).equals(ROWS[96:])
