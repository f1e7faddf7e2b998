"""Scoring dicts with a version from a folder."""

import json
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidloop.bidder import Model, RowError, VersionError
from bidloop.bidder.scoring.rows import RowEncoder
from bidloop_contract.config.sources import Sources
from bidloop_contract.events.feature_text import spelled
from bidloop_contract.events.kinds import Kind
from streams.decoding.codec import Decoder
from tests.support.versions import altered, broken_versions, make_version, run_bare

VERSION = make_version(3)
encode = RowEncoder(VERSION.manifest).encode


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version")
    VERSION.write(folder)
    return Model.load(folder)


def test_dicts_score_as_their_tensors_do_in_stock_onnx_runtime(model):
    scores = model.score(
        [
            {"campaign": "靴", "site": 7, "tags": ["a", "b"], "floor": 0.5, "time": 7200},
            {"unknown": object(), "time": 0},
        ]
    )
    tensors = {
        "categorical": np.array([["靴", "7", "a", "b", ""], [""] * 5], object),
        "numeric": np.array([[0.5], [np.nan]], np.float32),
        "time": np.array([7200, 0]),
    }
    assert scores.p_click.tolist() == run_bare(VERSION.onnx, tensors)["p_click"].tolist()
    assert (scores.version, scores["value"].tolist(), scores.p_conversion) == (3, [3, 3], None)


def test_no_rows_give_empty_arrays(model):
    assert model.score([]).p_click.shape == (0,)


def test_it_reports_its_version_and_age(model):
    age = datetime.now(UTC) - datetime(2026, 1, 1, tzinfo=UTC)
    assert (model.version, model.ready, model.problem) == (3, True, None)
    assert abs(model.age - age) < timedelta(minutes=1)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *[(None, ""), (float("nan"), ""), (True, "true"), (np.False_, "false"), ("NA", "NA")],
        *[
            (4, "4"),
            (4.0, "4"),
            (np.int64(-4), "-4"),
            (np.float32(0.1), "0.1"),
            (10**19 + 1, f"{10**19 + 1}"),
        ],
    ],
)
def test_a_category_becomes_text(value, text):
    assert encode([{"site": value}])["categorical"][0, 1] == text


@pytest.mark.parametrize(
    ("tags", "columns"),
    [
        (None, ["", "", ""]),
        (7, ["7", "", ""]),
        ("a, b|c", ["a", "b", "c"]),
        (["a", None, 2], ["a", "2", ""]),
        (list("abcde"), ["a", "b", "c"]),
    ],
)
def test_several_values_are_padded_or_cut(tags, columns):
    assert encode([{"tags": ["x"]}, {"tags": tags}])["categorical"][1, 2:].tolist() == columns


@pytest.mark.parametrize(
    ("value", "number"), [(None, np.nan), ("", np.nan), ("1.5", 1.5), (Decimal(2), 2), (3, 3)]
)
def test_a_number_becomes_float32(value, number):
    np.testing.assert_equal(encode([{"floor": value}])["numeric"], np.float32([[number]]))


def test_time_is_now_unless_it_is_given():
    moments = [60, 60.9, "1970-01-01T01:01:00+01:00", datetime(1970, 1, 1, 0, 1, tzinfo=UTC)]
    *given_times, now = encode([*({"time": moment} for moment in moments), {}])["time"]
    assert given_times == [60] * 4
    assert now == pytest.approx(time.time(), abs=60)


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([{"site": ["a", "b"]}], '"site" takes one string, number or boolean, not list'),
        ([{"site": b"a"}], '"site" takes one'),
        ([{"tags": [["a"]]}], '"tags" takes one'),
        ([{"site": "\ud800"}], "surrogate"),
        ([{"floor": "cheap"}], '"floor" takes a number'),
        ([{"floor": [1]}], '"floor" takes a number'),
        ([{"floor": 10**400}], '"floor" takes a number'),
        ([{"time": 1_700_000_000_000}], "not milliseconds"),
        ([{"time": "2026-03-01 12:00"}], "with its offset"),
        ({"site": "a"}, "a list of rows"),
        ([None], "a list of rows"),
    ],
)
def test_a_value_that_cannot_be_meant_is_refused(model, rows, problem):
    with pytest.raises(RowError, match=problem):
        model.score(rows)


texts = st.none() | st.text(max_size=2) | st.integers(0, 9)
rows = st.fixed_dictionaries(
    {},
    optional={
        "campaign": texts,
        "site": texts,
        "tags": st.lists(texts, max_size=4),
        "floor": st.none() | st.floats(width=32),
        "time": st.integers(0, 10**9),
    },
)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.sampled_from([1, 5]).flatmap(lambda n: st.lists(rows, min_size=n, max_size=n)), rows)
def test_shared_fields_are_as_if_each_row_had_them(candidates, request):
    request = {"time": 5} | request
    one_by_one = [encode([request | candidate]) for candidate in candidates]
    for name, tensor in encode(candidates, request).items():
        np.testing.assert_equal(tensor, np.concatenate([each[name] for each in one_by_one]))


def test_a_bidder_spells_values_as_the_learner_read_them():
    scalars = [
        None,
        "",
        "NA",
        " é😀 ",
        "4.0",
        4,
        4.0,
        -0.0,
        2.5,
        1e-7,
        1e19,
        2**70,
        True,
        "a, b|'c'",
    ]
    numbers = [None, "", "1.5", 3, 0.1, 16_777_217, True]
    features = [{"site": value, "tags": value} for value in scalars]
    features += [{"tags": [value, "z"]} for value in scalars]
    features += [{"floor": number} for number in numbers]
    events = [{"id": "a", "time": 1_700_000_000, "features": each} for each in features]
    table = {"features": ["site"], "multi_valued": ["tags"], "numeric": ["floor"]}
    decoder = Decoder(Sources(impressions=table, clicks={}), Kind.IMPRESSION)
    records, count = [json.dumps(event).encode() for event in events], len(events)
    learned, rejected = decoder.decode(records, range(count), [1_700_000_000_000_000] * count, "")
    assert not rejected
    tensors = encode(events)
    assert [list(map(spelled, row)) for row in tensors["categorical"][:, 1:]] == [
        [site or "", *[*(tags or []), "", "", ""][:3]]
        for site, tags in learned.select("features.site", "features.tags").rows()
    ]
    np.testing.assert_equal(tensors["numeric"][:, 0], learned["features.floor"].to_numpy())


def test_an_impression_event_can_be_scored_as_it_is():
    event = {"id": "a", "time": 9, "campaign": "c", "features": {"site": "s", "floor": 2}}
    flat = {"time": 9, "campaign": "c", "site": "s", "floor": 2}
    np.testing.assert_equal(encode([event]), encode([flat]))
    np.testing.assert_equal(encode([{}], event), encode([flat]))


@pytest.mark.parametrize("absent", [{"numeric": (), "timed": False}, {"categorical": ()}])
def test_a_version_may_lack_inputs(tmp_path, absent):
    make_version(**absent).write(tmp_path)
    assert Model.load(tmp_path).score([{"site": "a"}, {"floor": 1}]).p_click.shape == (2,)


def test_of_a_backtests_output_the_newest_version_is_loaded(tmp_path):
    for number in (9, 10):
        altered(VERSION, version=number).write(tmp_path / "models" / str(number))
    assert Model.load(tmp_path).version == Model.load(tmp_path / "models").version == 10


@pytest.mark.parametrize("problem", broken_versions(2))
def test_a_bad_version_is_refused(tmp_path, problem):
    broken_versions(2)[problem].write(tmp_path)
    with pytest.raises(VersionError, match=problem):
        Model.load(tmp_path)


def test_it_loads_where_no_temporary_file_can_be_written(tmp_path, monkeypatch):
    VERSION.write(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert Model.load(tmp_path).version == 3


def test_a_bidder_imports_nothing_heavy():
    code = "import sys, bidloop.bidder, bidloop.bidder.scoring.follower; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert {"onnxruntime", "kafka"} <= modules
    assert not modules & {"faust", "river", "numba", "rocksdict", "polars", "pyarrow", "onnx"}
