import numpy as np
import pytest

from bidloop_contract.arrays import unpack
from bidloop_contract.store import Store
from state import blocks
from state.window import Window

RECORD = np.dtype([("key", "<u8"), ("opened", "<i8"), ("payload", "<i8", (20,))])


def window_of(store):
    return Window(store, b"w/", 3000, RECORD, np.dtype("?"))


def records_at(times):
    records = np.zeros(len(times), RECORD)
    records["key"] = times.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    records["opened"], records["payload"] = times, times[:, None]
    return records


def test_records_are_found_through_growth_expiry_a_small_cache_and_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_CACHE_BYTES", 200_000)
    rng = np.random.default_rng(0)
    with Store(tmp_path) as store:
        window = window_of(store)
        for step in range(40):
            clock = (step + 1) * 900 - 1
            assert window.open(records_at(np.arange(step * 900, clock + 1))).all()
            sought = rng.integers(0, clock, 200)
            found = window.find(records_at(sought)["key"], np.full(200, clock))
            assert ((found >= 0) == (sought >= clock - 3000)).all()
            assert (window.read(found[found >= 0])["payload"][:, 7] == sought[found >= 0]).all()
            window.expire(clock)
            store.commit()
            window = window_of(store) if step % 7 == 0 else window
        assert len(window.index) < 6000
        assert sum(len(value) for _, value in store.scan(b"w/")) < 4000 * RECORD.itemsize


def test_what_was_not_committed_is_readable_until_the_store_closes(tmp_path):
    with Store(tmp_path) as store:
        store.put(b"kept", b"1")
        store.commit()
        store.put(b"lost", b"2")
        store.delete(b"kept")
        assert (store.get(b"kept"), store.get(b"lost")) == (None, b"2")
    with Store(tmp_path) as store:
        assert (store.get(b"kept"), store.get(b"lost")) == (b"1", None)


def test_a_store_without_a_journal_has_its_commits_once_it_is_closed(tmp_path):
    with Store(tmp_path, journaled=False) as store:
        store.put(b"kept", b"1")
        store.commit()
        store.put(b"lost", b"2")
    with Store(tmp_path) as store:
        assert list(store.scan(b"")) == [(b"kept", b"1")]


def test_a_store_that_is_in_use_is_refused_by_name(tmp_path):
    with Store(tmp_path), pytest.raises(OSError, match=f"the state in {tmp_path} cannot be used"):
        Store(tmp_path)


def test_thin_traffic_shares_blocks_and_keeps_nothing_that_has_expired(tmp_path):
    with Store(tmp_path) as store:
        window = window_of(store)
        for clock in range(4000):
            window.open(records_at(np.array([clock])))
            window.expire(clock)
            store.commit()
        stored = [unpack(value)[0]["records"] for _, value in store.scan(b"w/")]
        kept = records_at(np.arange(1000, 4000))
        assert len(stored) < 100 and (np.concatenate(stored) == kept).all()
        for opened in (window, window_of(store)):
            assert (opened.read(opened.find(kept["key"], kept["opened"])) == kept).all()
