import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidloop.producer.packer import packed_events
from bidloop_contract.arrays import pack, unpack
from bidloop_contract.config.sources import Sources
from bidloop_contract.events.kinds import Kind
from bidloop_contract.events.packed import MARK as PACKED
from bidloop_contract.events.schemas import Impression
from bidloop_contract.limits import RECORD_BYTES
from streams.decoding import packing
from streams.decoding.codec import Decoder, encode
from streams.decoding.unpacking import column_types, unpacked, unpacked_together

SOURCES = Sources(
    impressions={"features": ["site"], "numeric": ["age"], "multi_valued": ["tags"]}, clicks={}
)
NAMES = SOURCES.feature_names()
TYPES = column_types(NAMES)
NOW = 1_700_000_000_000_000
TEXT = st.text(st.characters(codec="utf-8"), max_size=5)
ROW = st.fixed_dictionaries(
    {
        "id": st.sampled_from(["a", "é", "", "null", "4.0", "x" * 300, None]),
        "time": st.sampled_from([NOW, NOW - 5, 2 * NOW]),
        "received": st.just(NOW),
        "price": st.sampled_from([None, 0.0, 2.5, -1.0]),
        "consent": st.none() | st.booleans(),
        "features.site": st.none() | TEXT,
        "features.age": st.none() | st.floats(-1e6, 1e6, width=32),
        "features.tags": st.none() | st.lists(TEXT, max_size=3),
    }
)


def frame_of(rows):
    return pl.DataFrame(rows, schema={name: TYPES[name] for name in rows[0]})


def decode(records):
    decoder = Decoder(SOURCES, Kind.IMPRESSION)
    return decoder.decode(records, range(len(records)), [NOW] * len(records), "topic")


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(ROW, min_size=1, max_size=6))
def test_packed_events_are_read_and_refused_as_they_would_be_in_json(rows):
    frame = frame_of(rows)
    (record,) = packing.packed(frame)
    assert unpacked(record, TYPES).to_dicts() == frame.to_dicts()
    (found, refused), (expected, also) = (
        decode([record]),
        decode(encode(frame, Kind.IMPRESSION, NAMES)),
    )
    assert [r.reason for r in refused] == sorted(r.reason for r in also)
    for name in set(expected.columns) - {"position"} if len(expected) else ():
        assert found[name].to_list() == expected[name].to_list()


def test_large_frames_are_cut_into_records_that_a_broker_takes_and_keep_their_order():
    rows = [
        {"id": f"{n}", "time": NOW, "received": NOW, "features.site": "x" * 900}
        for n in range(3000)
    ]
    records = list(packing.packed(frame_of(rows)))
    assert len(records) > 2 and max(map(len, records)) <= RECORD_BYTES
    plain = b'{"id": "plain", "time": %d}' % NOW
    ids = decode([records[0], plain, *records[1:]])[0]["id"].to_list()
    assert [id_ for id_ in ids if id_ != "plain"] == [row["id"] for row in rows]
    assert ids.index("plain") == len(unpacked(records[0], TYPES))


@pytest.mark.parametrize(
    "damage",
    [
        lambda arrays, facts: facts.update(format=2),
        lambda arrays, facts: facts.update(rows=5),
        lambda arrays, facts: arrays.pop("time"),
        lambda arrays, facts: arrays.update(time=arrays["time"].astype("f8")),
        lambda arrays, facts: arrays.update(id=arrays["id"] | 0x80),
        lambda arrays, facts: arrays.update({"id/texts": arrays["id/texts"] * 1000}),
        lambda arrays, facts: arrays.update({"id/texts": arrays["id/texts"][:0]}),
        lambda arrays, facts: arrays.update({"id/null": arrays["id"]}),
    ],
)
def test_a_damaged_record_is_rejected_and_the_next_is_read(damage):
    (good,) = packing.packed(frame_of([{"id": "secret", "time": NOW, "received": NOW}]))
    arrays, facts = unpack(good[len(PACKED) :])
    damage(arrays, facts)
    frame, refused = decode([PACKED + pack(arrays, facts), good[:-9], PACKED, good])
    assert frame["position"].to_list() == [3] and [r.position for r in refused] == [0, 1, 2]
    assert not any("secret" in rejection.problem for rejection in refused)


@settings(max_examples=40)
@given(st.lists(ROW, min_size=1, max_size=4), st.lists(st.booleans(), min_size=2, max_size=4))
def test_records_are_read_together_as_they_are_alone(rows, reversals):
    frames = [frame_of(rows[::-1] if reverse else rows * 2) for reverse in reversals]
    (together,), problems = unpacked_together([next(packing.packed(f)) for f in frames], TYPES)
    expected = [row | {"record": n} for n, frame in enumerate(frames) for row in frame.to_dicts()]
    assert together.to_dicts() == expected and not problems


def test_two_records_whose_faults_cancel_out_are_both_rejected():
    (good,) = packing.packed(frame_of([{"id": "abc", "time": NOW, "received": NOW}]))
    arrays, facts = unpack(good[len(PACKED) :])
    long = arrays | {"id/texts": arrays["id/texts"] * 2}
    no_time = arrays | {"time": arrays["time"][:0], "id": arrays["id"].repeat(3)}
    two_times = arrays | {"time": arrays["time"].repeat(2)}
    for pair in ((long, no_time), (two_times, no_time)):
        frame, refused = decode([*(PACKED + pack(each, facts) for each in pair), good])
        assert frame["id"].to_list() == ["abc"] and [r.position for r in refused] == [0, 1]


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(ROW, min_size=1, max_size=6))
def test_a_producer_packs_what_it_would_send_as_json(rows):
    def event(row):
        features = {name[9:]: value for name, value in row.items() if name.startswith("features.")}
        return Impression.read(row | {"id": "a", "time": NOW, "features": features}, NAMES)

    events = [event(row) for row in rows]
    found, refused = decode(packed_events(events, NOW))
    expected, _ = decode([each.to_json() for each in events])
    assert not refused and len(found) == len(rows)
    for name in set(expected.columns) - {"position"}:
        assert found[name].to_list() == expected[name].to_list()
