"""Rows that lack what the model was trained on are counted, and the mistake is named."""

import json

import pytest

from bidloop.bidder import Bidder, Campaign, MemoryLedger, Model, Request
from bidloop.http.scoring.metrics import Metrics
from tests.support.stages import backtest

CONFIG = """
[impressions]
files = "log.jsonl"
clicked = "clicked"
features = ["site", "country", "deal"]
numeric = ["floor"]
"""
WHOLE = {"site": "a", "country": "nzl", "floor": 0.5, "unrelated": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    rows = [
        WHOLE | {"campaign": "c", "clicked": n % 3 == 0, "deal": "d" if n % 2 else None}
        for n in range(600)
    ]
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "bidloop.toml").write_text(CONFIG)
    backtest(folder / "bidloop.toml", folder / "out")
    return folder / "out"


def test_a_whole_row_says_nothing_and_a_rare_field_is_not_missed(folder, caplog):
    model = Model.load(folder)
    assert model.manifest.usual == ["campaign", "site", "country", "floor"]
    model.score([{"campaign": "c"}] * 9, shared=WHOLE)
    model.score([{"campaign": "c", "features": WHOLE}])
    assert not model.missing_fields and not caplog.text


def test_lacking_and_misspelt_fields_are_counted_and_named_once(folder, caplog):
    model, row = Model.load(folder), WHOLE | {"campaign": "c"}
    for _ in range(2):
        model.score([row, row | {"site": None}, row | {"floor": ""}])
        model.score([row | {"Deals": "d"}])
    assert model.missing_fields == {"site": 2, "floor": 2, "deal": 2}
    assert len(caplog.records) == 3
    assert 'lacks "site"' in caplog.text and "'Deals' and not \"deal\"" in caplog.text
    metrics = Metrics()
    metrics.note_model(model)
    assert b"bidloop_serve_missing_fields_total 6.0" in metrics.render()


def test_a_bidder_counts_its_requests_and_not_its_own_probes(folder):
    model = Model.load(folder)
    campaigns = [Campaign(name=str(n), target_roas=1, daily_budget=9) for n in range(90)]
    bidder = Bidder(model, campaigns, MemoryLedger(), sample=[{}])
    bidder.decide(Request("a", WHOLE))
    assert not model.missing_fields
    bidder.decide(Request("b", {"site": "a", "floor": 1}))
    assert list(model.missing_fields) == ["country"]
