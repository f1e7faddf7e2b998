from dataclasses import replace

import numpy as np
import onnx
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents.joiner.encoding import encode
from agents.plan import Plan
from agents.settings.features import FeatureSettings
from bidloop_contract.events.kinds import FeatureNames, Kind, feature_column
from online_models.export.graph import Graph, Session
from online_models.export.model import GraphError, ModelFile
from online_models.export.preprocessing_graph import SLOTS, add_preprocessing_graph
from online_models.export.raw_rows import Signature, made_up_rows, slots_of
from online_models.slot_table import SlotTable
from online_models.teacher import HEADS
from streams.decoding.categories import Speller
from tests.support.snapshots import Toy, busy_student, exported

NAMES = FeatureNames(categorical=("site", "seller"), multi_valued=("tags",), numeric=("age", "bid"))
FEATURES = FeatureSettings(
    size=1009,
    sizes={"site": 2**12},
    exact=("seller",),
    max_values=2,
    edges={"bid": (-1, 0.1, 7)},
    crosses=(("site", "campaign"), ("seller", "age", "time.hour"), ("campaign", "time.weekday")),
)
TEXTS = st.sampled_from(["", "a", "0:a", "東京"]) | st.text(
    st.characters(codec="utf-8"), max_size=9
)
NAMED = TEXTS.filter(lambda text: not text.endswith("\0"))
NUMBERS = st.sampled_from([0.0, -0.0, 0.1, 7.0, 2.0]) | st.floats(width=32)
ROWS = st.tuples(
    *(NAMED, TEXTS, NAMED, st.lists(TEXTS.filter(bool), max_size=3)),
    *(NUMBERS, NUMBERS, st.integers(-(10**9), 10**10)),
)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(ROWS, min_size=1, max_size=12), st.integers(0, 12), st.booleans())
def test_the_graph_gives_the_learners_slots(rows, sighted, campaigns):
    plan = Plan.of((Kind.IMPRESSION,), NAMES, features=FEATURES)
    campaign, site, seller, tags, age, bid, seconds = zip(*rows, strict=True)
    campaign = campaign if campaigns else [""] * len(rows)
    micros = np.array(seconds) * 10**6 + 999_999
    features = {"site": site, "seller": seller, "age": age, "bid": bid}
    frame = pl.DataFrame(
        {"id": site, "time": micros, "received": micros, "campaign": campaign}
        | {feature_column(name): values for name, values in features.items()}
        | {feature_column("tags"): pl.Series(tags, dtype=pl.List(pl.String))}
    )
    texts = frame.select(pl.col(pl.String, pl.List(pl.String))).get_columns()
    speller = Speller(texts, ())  # as the readers do
    frame = frame.with_columns(speller.spell(text, name=text.name == "campaign") for text in texts)
    events, table = (
        encode(plan.joining, Kind.IMPRESSION, frame, keep_ids=False),
        SlotTable(plan.layout),
    )
    seen = events[:sighted]
    table.look_up(seen.features, seen.time, np.ones(len(seen), bool), seen.texts)
    learners = table.look_up(events.features, events.time, np.zeros(len(rows), bool), events.texts)
    learners, vocabulary = table.slot_of[learners], table.vocabulary()

    signature, graph = Signature.of(plan.layout, vocabulary), Graph()
    add_preprocessing_graph(graph, plan.layout, vocabulary)
    graph.declare(SLOTS, onnx.TensorProto.INT64, learners.shape[1])
    padded = zip(*([*values, "", ""][:2] for values in tags), strict=True)
    inputs = {
        "categorical": np.array([campaign, site, seller, *padded], object).T[
            :, signature.text_columns
        ],
        "numeric": np.array([age, bid], np.float32).T,
        "time": np.array(seconds),
    }
    ours = Session(graph.model(signature.inputs, [SLOTS]).SerializeToString()).run(inputs)[SLOTS]
    assert ours.tolist() == slots_of(plan.layout, vocabulary, inputs).tolist()

    # The learner hands over the rare slot for one that is not in use, as the tail does.
    rare = [field.rare_slot for field in plan.layout.columns]
    ours = np.where(np.isin(ours, table.slot_of), ours, rare)
    compared = slice(None) if vocabulary["campaign"] or not campaigns else slice(sighted)
    assert ours[compared].tolist() == learners[compared].tolist()


@pytest.mark.parametrize(
    "toy",
    [
        {},
        {"heads": HEADS[:1], "factors": 0, "hidden": (5,)},
        {"heads": HEADS[1:], "hidden": (9, 7, 5)},
        {"names": FeatureNames(), "features": FeatureSettings(calendar=False)},
    ],
)
def test_onnx_runtime_agrees_with_the_net_and_the_file_reads_back(toy):
    toy = Toy(**toy)
    student = busy_student(toy)
    data = exported(student, toy.slots).to_bytes()
    onnx.checker.check_model(data, full_check=True)
    model = ModelFile.from_bytes(data)
    for rows in (toy.rows, made_up_rows(student.layout, student.vocabulary, 200)):
        slots = slots_of(student.layout, student.vocabulary, rows)
        found = Session(data).run({name: rows[name] for name in model.inputs})
        assert list(found) == [*student.links, "expected_value"]
        for name, wanted in student.predict(slots).items():
            assert (found[name].dtype, found[name].shape) == (np.float32, (len(slots),))
            np.testing.assert_allclose(found[name], wanted, rtol=3e-5)
            np.testing.assert_allclose(model.student.predict(slots)[name], wanted, rtol=3e-5)
        absent = np.full(len(slots), np.nan)
        np.testing.assert_allclose(
            model.score(slots, HEADS).T, [found.get(h, absent) for h in HEADS], 1e-5
        )
    assert model.student.vocabulary == student.vocabulary


@pytest.mark.parametrize("bias", [-1e5, -30, -16, -8, 0, 3, 30, 1e5])
def test_predictions_keep_their_digits_and_range_far_in_the_tails(bias):
    toy = Toy()
    student = replace(busy_student(toy), bias=np.full(3, bias, np.float32))
    found = exported(student, toy.slots).score(toy.slots[:500], HEADS)
    wanted = student.predict(toy.slots[:500])
    np.testing.assert_allclose(found.T, [wanted[head] for head in HEADS], rtol=1e-4)
    assert (found > 0).all()
    assert (found[:, :2] <= 1).all()


def test_the_file_has_the_stated_versions_and_few_nodes():
    toy = Toy()
    model = onnx.load_from_string(exported(busy_student(toy), toy.slots).to_bytes())
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    assert (model.ir_version, opsets) == (9, {"": 20, "ai.onnx.ml": 3, "com.microsoft": 1})
    assert "Sigmoid" not in {node.op_type for node in model.graph.node}
    assert len(model.graph.node) < 75


def test_inputs_that_the_logs_lack_are_absent():
    layout = Plan.of((Kind.CLICK,), FeatureNames(numeric=("age",)), timed=False).layout
    assert Signature.of(layout, {"campaign": {}}) == Signature([], [], ["age"], ["numeric"])
    assert Signature.of(layout, {"campaign": {"a": 0}}).inputs == ["categorical", "numeric"]


def test_the_check_notices_a_graph_that_is_not_its_student():
    toy = Toy()
    student = busy_student(toy)
    model = exported(student, toy.slots)
    model.check(student, toy.slots)
    with pytest.raises(GraphError, match="differs between ONNX Runtime and the net"):
        model.check(replace(student, bias=student.bias + 0.01), toy.slots)
    renumbered = {"campaign": {name: 3 - s for name, s in student.vocabulary["campaign"].items()}}
    with pytest.raises(GraphError, match="other slots"):
        model.check(replace(student, vocabulary=renumbered), toy.slots)
