"""Logs come out in order of arrival, with the outcomes on their rows as events."""

import random
import tempfile
import tomllib

import pytest

from bidloop_contract.config.sources import Sources
from bidloop_contract.errors import InputError
from streams.files import open_logs, ordering, text, timeline
from tests.support.examples import EXAMPLES, example_config
from tests.support.logs import read, sources_of, write_files

SECOND = 10**6
CLICKS = '[clicks]\nfiles = "c*"\ntime_format = "seconds"\nconverted_at = "at"\n'


@pytest.fixture
def spills(monkeypatch):
    """Shrinks every batch and limit, and lists the folders that sorting opens."""
    for module, name, small in [
        (text, "BLOCK_LINES", 40),
        (ordering, "MOST_HELD", 150),
        (ordering, "_STEP", 30),
        (timeline, "SLICE_ROWS", 35),
    ]:
        monkeypatch.setattr(module, name, small)
    opened, original = [], tempfile.TemporaryDirectory
    monkeypatch.setattr(
        tempfile, "TemporaryDirectory", lambda **kw: opened.append(original(**kw)) or opened[-1]
    )
    return opened


@pytest.mark.parametrize(
    ("disorder", "files", "on_disk"),
    [(0, 1, False), (8, 4, False), (5000, 1, True), (5000, 5, True)],
)
def test_any_disorder_gives_a_stable_sort(tmp_path, spills, disorder, files, on_disk):
    draw = random.Random(disorder + files)
    times = [n // 3 + draw.randint(0, disorder) + 1 for n in range(600)]
    rows = [(t, t + draw.randrange(90) if n % 5 == 0 else "", n) for n, t in enumerate(times)]
    size = len(rows) // files
    written = {
        f"c{n * 4}.csv": "time,at,n\n" + "".join(f"{t},{at},{k}\n" for t, at, k in part)
        for n in range(files)
        for part in [rows[n * size : (n + 1) * size]]
    }
    found = read(tmp_path, CLICKS + 'features = ["n"]', written)

    rows.sort(key=lambda row: row[0])
    ids = [
        f"{t * SECOND}-{[r[0] for r in rows[:at]].count(t):08}" for at, (t, *_) in enumerate(rows)
    ]
    assert found.column("click", "features.n") == [str(n) for *_, n in rows]
    assert found.column("click", "id") == ids
    orders = sorted((at, n, id) for (_, at, n), id in zip(rows, ids, strict=True) if at)
    assert found.column("conversion", "id") == [id for *_, id in orders]
    assert found.column("conversion", "received") == [at * SECOND for at, *_ in orders]
    assert bool(spills) == on_disk
    assert not list(tmp_path.glob("scratch/*"))
    assert max(len(frame) for piece in found.slices for frame in piece.frames.values()) < 50


def test_sorting_on_disk_keeps_every_column_as_it_was(tmp_path, spills, monkeypatch):
    config = CLICKS + 'features = ["site", "Site"]\nnumeric = ["x"]\nmulti_valued = ["tags"]'
    rows = [f"{n * 7 % 200 + 1},,s{n},S{n},{n / 3},{'a|b' * (n % 2)}" for n in range(200)]
    files = {
        "c1": "time,at,site,Site,x,tags\n" + "\n".join(rows),
        "c2": "time,at,site,Site,x,tags,user\n" + ",u\n".join([*rows, ""]),
    }
    on_disk = read(tmp_path, config, files)
    monkeypatch.setattr(ordering, "MOST_HELD", 1000)
    assert read(tmp_path, config).events() == on_disk.events()
    assert len(spills) == 1


def test_outcomes_on_an_impressions_row(tmp_path):
    config = """[impressions]
        files = "i.csv"
        time_format = "seconds"
        clicked = "click"
        converted = "bought"
        converted_at = "at"
        value = "paid"
    """
    lines = """id,time,received,click,bought,at,paid
        a,10,12,1,yes,50,9.5
        b,11,11,0,no,-1,
        c,20,60,TRUE,1,30,
        d,21,21,1,1,4102444800,1
        e,22,22,1,1,,1
        f,23,23,maybe,0,,
    """
    found = read(tmp_path, config, {"i.csv": lines})
    assert found.column("impression", "id") == ["b", "a", "d", "c"]
    assert found.column("click", "id") == ["a", "d", "c"]
    assert found.events()["conversion"] == [
        {"id": "a", "time": 50 * SECOND, "received": 50 * SECOND, "value": 9.5},
        {"id": "c", "time": 30 * SECOND, "received": 60 * SECOND},
    ]
    assert [(r.position, r.kind, r.reason) for r in found.rejections] == [
        (5, "conversion", "future"),
        (6, "impression", "invalid"),
        (7, "impression", "invalid"),
    ]


def test_without_a_time_rows_are_numbered_across_files(tmp_path):
    config = '[impressions]\nfiles = "i*"\nclicked = "y"\nconverted = "z"\nfeatures = ["campaign"]'
    files = {"i2": "y,z,campaign\n0,0,a\n1,1,b", "i10": "y,z,campaign,timestamp\n1,0,c,5"}
    found = read(tmp_path, config, files)
    assert found.column("impression", "campaign") == ["a", "b", "c"]
    assert [found.column(kind, "received") for kind in found.frames] == [[1, 2, 3], [2, 3], [2]]


def test_a_click_stands_alone_if_it_has_a_feature(tmp_path):
    table = 'time_format = "seconds"\nfeatures = ["os"]\n'
    config = f'[impressions]\nfiles = "i"\n{table}[clicks]\nfiles = "c"\n{table}'
    config += 'feature_columns = { os = "system" }\nid = ["request", "imp"]'
    files = {"i": "id,time,os\nr:1,1,x", "c": "request,imp,time,system\nr,1,2,\nr,2,3,y"}
    found = read(tmp_path, config, files)
    assert found.column("click", "id") == ["r:1", "r:2"]
    assert found.column("click", "has_features") == [False, True]


def test_a_log_ends_at_its_last_good_row(tmp_path, spills):
    lines = "".join(f"a{n},{n},\n" for n in range(1, 120)) + ",500,\n" * 50
    assert read(tmp_path, CLICKS, {"c": "id,time,at\n" + lines}).slices[-1].until == 119 * SECOND


def test_logs_can_be_read_again_unless_they_change(tmp_path):
    write_files(tmp_path, {"c": "time,at\n5,\n6,9\n"})
    logs = open_logs(sources_of(CLICKS, tmp_path), tmp_path)
    assert [piece.until for piece in logs] == [piece.until for piece in logs] == [9 * SECOND]
    write_files(tmp_path, {"c": "time,at\n1,\n6,9\n"})
    with pytest.raises(InputError, match="changed while it was being read"):
        list(logs)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("talkingdata", {"click": (100_000, 100_000), "conversion": (227, 227)}),
        (
            "ipinyou",
            {"impression": (24_000, 23_999), "click": (4999, 4513), "conversion": (177, 145)},
        ),
        ("criteo", {"impression": (10_000, 10_000), "click": (2182, 2182)}),
    ],
)
def test_the_public_logs_have_these_rows_and_ids(tmp_path, public_data, name, counts):
    found = read(tmp_path, example_config(name, public_data, tmp_path).read_text())
    assert {kind: (len(f), f["id"].n_unique()) for kind, f in found.frames.items()} == counts
    assert found.rejections == []


def test_the_examples_for_criteos_long_logs_read_made_up_rows(tmp_path):
    names = [
        "timestamp",
        "uid",
        "campaign",
        "conversion",
        "conversion_timestamp",
        "conversion_id",
        "click",
        "cost",
    ]
    attribution = [[*names, *(f"cat{n}" for n in range(1, 10))]]
    attribution += [
        [0, 7, 3, 0, -1, -1, 0, 1e-5, *range(9)],
        [2, 8, 3, 1, 99, 5, 1, 2e-5, *range(9)],
    ]
    conversions = [[0, "", *range(8), *"abcdefghi"], [2, 99, *[""] * 8, *"abcdefghi"]]
    for name, rows in (("criteo-attribution", attribution), ("criteo-conversions", conversions)):
        config = (EXAMPLES / f"{name}.toml").read_text().partition("[join]")[0]
        (table,) = Sources.model_validate(tomllib.loads(config)).tables().values()
        found = read(
            tmp_path, config, {table.files[0]: "\n".join("\t".join(map(str, r)) for r in rows)}
        )
        assert found.column(table.kind, "time") == [0, 2 * SECOND]
        assert found.column("conversion", "time") == [99 * SECOND]
