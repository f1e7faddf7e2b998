"""Tiny windows and few ids, so that every edge and repeat is met again and again."""

import math
import random
from collections import Counter

import polars as pl
import pytest

from agents.joiner.encoding import encode
from agents.joiner.stage import Joiner
from bidloop_contract.events.kinds import Kind
from bidloop_contract.store import Store
from streams.examples import NOT_CONVERTED, Examples, RowType
from streams.kafka.partitioning import partition_of_hashes
from tests.support.reference_join import ReferenceJoin
from tests.support.timeline import (
    SCHEMA,
    as_rows,
    click,
    conversion,
    impression,
    plan_of,
    push,
    set_watermark,
)

IDS = list("abcdefg")
END = 150


def random_log(rng, disorder):
    events = []
    for _ in range(rng.randrange(20, 160)):
        id, observable = rng.choice(IDS), rng.random() < 0.9
        order = {
            "event_id": rng.choice([None, None, "o1", "o2"]),
            "event": rng.choice(["buy", "buy", "install"]),
            "value": rng.choice([None, 0.0, 4.0, 8.0, -2.0]),
        }
        event = rng.choice(
            [
                impression(id, observable=observable),
                click(id, rng.choice([None, None, "shop"]), observable=observable),
                conversion(id, **order),
            ]
        )
        received = rng.randrange(END)
        events.append(event | {"received": received, "time": received - rng.choice([0, 0, 1, 5])})
    return sorted(events, key=lambda event: event["received"] + rng.uniform(0, disorder))


def random_plan(rng):
    window = rng.choice([4, 20])
    spans = {name: f"{rng.choice([0, 2, 9])}us" for name in ("click_window", "grace", "reorder")}
    spans["memory"] = f"{rng.choice([0, 5, 30])}us"
    return plan_of(conversion_window=f"{window}us", buckets=["1us", "3us"], goal="buy", **spans)


def keys_of(ids):
    frame = pl.DataFrame([impression(id) | {"time": 0, "received": 0} for id in ids], schema=SCHEMA)
    return encode(plan_of().joining, Kind.IMPRESSION, frame, keep_ids=False).key


def readable(examples):
    ids = dict(zip(keys_of(IDS).tolist(), IDS, strict=True))
    for i, (due, row_type) in enumerate(zip(examples.due.tolist(), examples.row_type, strict=True)):
        bucket, outcome = int(examples.bucket[i]), int(examples.converted_in[i])
        amounts = [
            None if math.isnan(amount) else amount
            for amount in (float(examples.first_value[i]), float(examples.revenue[i]))
        ]
        said = {
            RowType.CLICK_LABEL: [int(examples.clicked[i])],
            RowType.CONVERSION: [bucket],
            RowType.BUCKET: [bucket, None if outcome == NOT_CONVERTED else outcome, *amounts],
        }
        yield due, RowType(row_type).name, ids[int(examples.key[i])], *said.get(row_type, [])


def in_pieces(plan, events, folder, rng):
    """Push each input in its own random batches, with restarts and crashes between them."""
    logs = {kind: [event for event in events if event["kind"] == kind] for kind in Kind}
    committed, batches = dict.fromkeys(Kind, 0), []
    with Store(folder) as store:
        joiner = Joiner(plan.joining, store)
        while behind := [kind for kind in Kind if committed[kind] < len(logs[kind])]:
            kind, count = rng.choice(behind), rng.choice([1, 3, 12])
            push(joiner, logs[kind][committed[kind] :][:count])
            batch = joiner.advance()
            if crashed := rng.random() < 0.1:
                store._staged.clear()
            else:
                store.commit()
                committed[kind] += count
                batches.append(batch)
            if crashed or rng.random() < 0.2:
                joiner = Joiner(plan.joining, store)
        set_watermark(joiner, END)
        return [*batches, joiner.advance()], joiner.counts


def at_once(plan, events, folder, until=END):
    with Store(folder) as store:
        joiner = Joiner(plan.joining, store)
        push(joiner, events)
        set_watermark(joiner, until)
        examples = joiner.advance().examples
        store.commit()
        return examples, joiner.counts


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_the_joiner_agrees_with_the_reference_under_any_batching_and_disorder(seed, tmp_path):
    rng = random.Random(seed)
    plan, events = random_plan(rng), random_log(rng, disorder=rng.choice([0, 2, 25]))
    expected = ReferenceJoin(events, plan.join, END)
    batches, counts = in_pieces(plan, events, tmp_path / "pieces", rng)
    parts = [batch.examples for batch in batches]

    assert Counter(readable(Examples.concat(parts))) == Counter(expected.facts)
    for kind, entry in counts.to_json().items():
        for fate, count in (
            entry["dropped"] | {f: entry[f] for f in ("used", "waiting", "late")}
        ).items():
            assert count == expected.fates[kind, fate], (kind, fate)
        assert entry["read"] == sum(event["kind"] == kind for event in events)
    assert as_rows(parts) == as_rows([at_once(plan, events, tmp_path / "once")[0]])
    numbers = [batch.first for batch in batches]
    assert numbers == [sum(map(len, parts[:i])) for i in range(len(parts))]
    assert all((batch.examples.due <= batch.clock).all() for batch in batches)


@pytest.mark.parametrize("seed", range(8))
def test_partitions_that_adopt_one_joiners_state_go_on_as_it_would_have(seed, tmp_path):
    rng = random.Random(seed)
    plan, events = random_plan(rng), random_log(rng, disorder=0)
    whole, expected_counts = at_once(plan, events, tmp_path / "whole")
    first, _ = at_once(plan, [e for e in events if e["received"] <= 70], tmp_path / "first", 70)
    home = dict(zip(IDS, partition_of_hashes(keys_of(IDS), 3), strict=True))
    parts, counts = [first], []
    for partition in range(3):
        with Store(tmp_path / "first") as source, Store(tmp_path / str(partition)) as store:
            Joiner(plan.joining, store, partition).adopt([source], 3)
            store.commit()
            joiner = Joiner(plan.joining, store, partition)
            push(joiner, [e for e in events if e["received"] > 70 and home[e["id"]] == partition])
            set_watermark(joiner, END)
            parts.append(joiner.advance().examples)
            counts.append(joiner.counts)
    assert as_rows([Examples.merged(parts)]) == as_rows([whole])
    assert counts[0] + counts[1] + counts[2] == expected_counts
