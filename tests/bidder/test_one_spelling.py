"""A bidder that sends a value as it logged it gets the weight that was learned."""

import csv
import io
import tempfile
from decimal import Decimal
from functools import cache
from pathlib import Path

import fastavro
import msgspec
import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bidloop
from agents.joiner.encoding import encode
from bidloop.bidder import Model
from bidloop.bidder.scoring.rows import text_for
from bidloop.config import parse_config
from bidloop_contract.events.feature_text import spelled
from bidloop_contract.events.kinds import Kind
from online_models.export.graph import Graph, Session
from online_models.export.preprocessing_graph import SLOTS, add_preprocessing_graph
from online_models.export.spelling_graph import add_spelling
from online_models.slot_table import SlotTable
from streams.decoding.categories import Speller
from streams.files import open_logs

MISSING = ["n/a", "(not set)", "-1"]
TRICKY = st.sampled_from(
    [
        *MISSING,
        "True",
        "FALSE",
        "true",
        "NULL",
        "None",
        "nan",
        "NA",
        "4.0",
        "4.50",
        "-0.0",
        "-1.00",
        "007",
        "1.2.0",
        "4.",
        ".50",
        "é😀",
        "a b",
        "",
    ]
)
PADS = st.text(" \t\xa0", max_size=2)
TEXTS = st.builds("{}{}{}".format, PADS, TRICKY | st.text('ab0.-1 ,"\\', max_size=6), PADS)
DECIMALS = st.decimals(-(10**9), 10**9, places=2)
TYPES = {
    "string": (TEXTS, pa.string()),
    "boolean": (st.booleans(), pa.bool_()),
    "long": (st.integers(-(2**63), 2**63 - 1), pa.int64()),
    "double": (st.floats(-1e12, 1e12) | st.integers(-9, 9).map(float), pa.float64()),
    "float": (st.floats(-1e4, 1e4, width=32).map(np.float32), pa.float32()),
    "decimal": (DECIMALS, pa.decimal128(20, 4)),
    "uuid": (st.uuids(), pa.uuid()),
    "date": (st.dates(), pa.date32()),
}
AVRO = {
    "decimal": {"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 4},
    "uuid": {"type": "string", "logicalType": "uuid"},
    "date": {"type": "int", "logicalType": "date"},
}


def logged(form, kind, values):
    rows = [{"f": value, "campaign": "c", "click": 1} for value in values]
    if form == "csv":
        text = io.StringIO()
        csv.writer(text).writerows([rows[0], *(row.values() for row in rows)])
        return text.getvalue().encode()
    if form == "pandas":
        return pd.DataFrame(rows, dtype=object).to_csv(index=False).encode()
    if form == "json":
        encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=lambda n: float(str(n)))
        return encoder.encode_lines(rows)
    data = io.BytesIO()
    if form == "avro":
        types = {"f": ["null", AVRO.get(kind, kind)], "campaign": "string", "click": "int"}
        fields = [{"name": name, "type": own} for name, own in types.items()]
        fastavro.writer(data, {"type": "record", "name": "Row", "fields": fields}, rows)
    else:
        cells = [value and value.bytes for value in values] if kind == "uuid" else values
        columns = {"f": pa.array(cells, TYPES[kind][1]), "click": [1] * len(values)}
        pq.write_table(pa.table(columns | {"campaign": ["c"] * len(values)}), data)
    return data.getvalue()


@pytest.mark.parametrize("form", ["csv", "pandas", "json", "parquet", "avro"])
@settings(max_examples=40)
@given(data=st.data(), kind=st.sampled_from(list(TYPES)), exact=st.booleans())
def test_any_type_in_any_format_meets_the_slot_that_it_taught(form, data, kind, exact):
    values = data.draw(st.lists(TYPES[kind][0] | st.none(), min_size=1, max_size=8))
    table = {"files": "log", "clicked": "click", "features": ["f"], "missing": MISSING}
    features = {"min_count": 1, "exact": ["f"] * exact}
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "log").write_bytes(logged(form, kind, values))
        config = parse_config({"impressions": table, "features": features}, folder=Path(scratch))
        frames = [piece.frames.get(Kind.IMPRESSION) for piece in open_logs(config, Path(scratch))]
    (frame,), plan = [frame for frame in frames if frame is not None], config.plan(timed=False)
    events, slots = (
        encode(plan.joining, Kind.IMPRESSION, frame, keep_ids=False),
        SlotTable(plan.layout),
    )
    rows = slots.look_up(events.features, events.time, np.ones(len(events), bool), events.texts)
    learned = slots.slot_of[rows][:, 1].tolist()

    graph = Graph()
    add_preprocessing_graph(graph, plan.layout, slots.vocabulary(), plan.missing)
    graph.declare(SLOTS, onnx.TensorProto.INT64, 2)
    session = Session(graph.model(["categorical"], [SLOTS]).SerializeToString())
    from_python = [text_for("f", value) for value in values]
    as_written = ["" if value is None else str(value) for value in values]
    for texts in (from_python, as_written):
        inputs = {"categorical": np.array([["c", text] for text in texts], object)}
        assert session.run(inputs)[SLOTS][:, 1].tolist() == learned


@cache
def spelling_session():
    graph = Graph()
    texts = graph.declare("categorical", onnx.TensorProto.STRING, 2)
    graph.add("Identity", add_spelling(graph, texts, tuple(MISSING), campaign=0), out="spelled")
    graph.declare("spelled", onnx.TensorProto.STRING, 2)
    return Session(graph.model([texts], ["spelled"]).SerializeToString())


@given(st.lists(TEXTS | st.text(max_size=5), min_size=1, max_size=6))
def test_the_graph_the_readers_and_the_rule_agree(texts):
    expected = [
        [spelled(text, tuple(MISSING), name=name) for text in texts] for name in (True, False)
    ]
    inputs = {"categorical": np.array([texts, texts], object).T.copy()}
    assert spelling_session().run(inputs)["spelled"].T.tolist() == expected
    column, lists = pl.Series(texts), pl.Series([texts])
    speller = Speller([column, lists], tuple(MISSING))
    assert [
        speller.spell(column, name=n).fill_null("").to_list() for n in (True, False)
    ] == expected
    assert speller.spell(lists).to_list() == expected[1:]


@pytest.mark.slow
def test_a_published_version_scores_each_as_it_was_logged(tmp_path):
    often = {"flag": True, "site": "Daily News ", "size": Decimal("1.50"), "os": "n/a", "age": -1}
    seldom = {"flag": False, "site": "Sport", "size": Decimal("2.00"), "os": "ios", "age": 30}
    draw = np.random.default_rng(0)
    picks = draw.random((3000, len(often))) < 0.5
    rows = [
        {n: (often if own else seldom)[n] for n, own in zip(often, row, strict=True)}
        for row in picks
    ]
    frame = pd.DataFrame(rows).assign(click=draw.random(3000) < picks.mean(axis=1) ** 2)
    frame.to_csv(tmp_path / "log.csv", index=False)
    table = {
        "clicked": "click",
        "features": list(often)[:4],
        "numeric": ["age"],
        "missing": MISSING,
    }
    bidloop.backtest({"impressions": table}, impressions=tmp_path / "log.csv", out=tmp_path / "out")
    model = Model.load(tmp_path / "out")
    alike = {"flag": "True", "site": "Daily News", "size": 1.5, "os": None, "age": "n/a"}
    base, *raised = model.score([seldom, *(seldom | {n: often[n]} for n in often)]).p_click
    assert min(raised) > 1.5 * base
    assert model.score([seldom | {n: alike[n]} for n in often]).p_click == pytest.approx(raised)
