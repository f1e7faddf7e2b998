"""Cells: their settings, who is in which, and how a bidder bids for them."""

import hashlib
import json
import re
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from bidloop.bidder import Campaign, CellBidder, MemoryLedger, Model, Request, Route, Scores
from bidloop.bidder.budgeting.account import BudgetAccount
from bidloop.bidder.scoring.deployment import Deployment
from bidloop.config import parse_config
from bidloop_contract.errors import InputError
from bidloop_contract.models.experiment import Canary, Experiment, bucket
from bidloop_contract.models.uplift import Uplift
from tests.support.kafka import wait_for
from tests.support.versions import altered, make_version

DAY = 86_400
NOON = 100 * DAY + DAY // 2
UPLIFT = Uplift(1.0, 1.0, 1.0, 1.0, {"kind": {"loyal": (-0.88, 0.0)}}, (), 1000)


def experiment(*cells, **keys):
    listed = [{"name": f"c{at}", "share": 1 / len(cells)} | cell for at, cell in enumerate(cells)]
    return {"name": "spring", "cells": listed, **keys}


def user_in(design, cell):
    return next(user for user in map(str, range(999)) if design.cell_of(user).name == cell)


def test_the_documented_buckets_are_what_any_sha256_gives():
    page = (Path(__file__).parents[2] / "docs" / "experiments.md").read_text()
    vectors = re.findall(r"^\| `([\w-]+):(\S+)` \| `(\w+)` \| (\d+) \|", page, re.MULTILINE)
    assert len(vectors) >= 3
    for salt, key, digits, number in vectors:
        assert hashlib.sha256(f"{salt}:{key}".encode()).hexdigest()[:12] == digits
        assert bucket(salt, key) == int(digits, 16) % 10_000 == int(number)


def test_users_fall_into_cells_by_their_shares_and_anew_with_another_salt():
    cells = {"share": 0.1}, {"share": 0.9}
    one, other = (Experiment(**experiment(*cells, salt=salt)) for salt in "ab")
    pairs = Counter((one.cell_of(u).name, other.cell_of(u).name) for u in map(str, range(20_000)))
    assert pairs["c0", "c0"] == pytest.approx(200, abs=45)
    assert pairs["c0", "c1"] == pytest.approx(1800, abs=130)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (experiment({"share": 0.1}, {"share": 0.1}), "add up to 0.2"),
        (experiment({}, {}, {}), "multiple of 0.0001"),
        (experiment({"name": "a"}, {"name": "a"}), 'two cells are called "a"'),
        (experiment({"holdout": True}, {"holdout": True}), "only one"),
        (experiment({"budget": 1}, {}), "leave something"),
        (experiment({"budget": 0.3}, {"budget": 0.3}), "budgets add up to 0.6"),
        (experiment({}, {"value": "incremental"}), "set uplift"),
        (experiment({}, {"factor": 2}, enter_at="bid"), "bid differently"),
        (experiment({}, {"verson": 2}), 'Did you mean "version"'),
        (experiment({}, {}, start=datetime(2026, 1, 1)), "timezone"),
        (experiment({}, {}, features=["user"]), "cannot be a feature"),
    ],
)
def test_an_unsound_design_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        parse_config({"experiment": table}, folder=Path())


def test_a_folder_carries_its_cells_and_the_versions_that_they_name(tmp_path):
    design = Experiment(**experiment({"version": 1}, {}))
    for number in (1, 2):
        altered(make_version(number), experiment=design).write(tmp_path / "models" / str(number))
    model, users = Model.load(tmp_path), [user_in(design, name) for name in ("c0", "c1")]
    assert [model.assign("a", user).score([{}]).value[0] for user in users] == [1, 2]
    assert model.problem is None
    (tmp_path / "models" / "1" / "model.onnx").unlink()
    assert Model.load(tmp_path).assign("a", users[0]).version == 2
    assert 'cell "c0" lacks version 1' in Model.load(tmp_path).problem


class Flat:
    """In place of a Scorer: each impression is worth a tenth of the version's number."""

    def __init__(self, number):
        self.manifest = self.encoder = self.gaps = self
        self.version = number

    def encode(self, rows, shared):
        return len(rows)

    def run(self, count):
        outputs = {"p_click": 0.1, "p_conversion": 0.1, "value": 10 * self.version}
        outputs["expected_value"] = self.version / 10
        return Scores(self.version, {k: np.full(count, float(v)) for k, v in outputs.items()})


def deploy(design=None, canary=None, model=None):
    model = model or Model()
    model._swap(Deployment(Flat(2), {1: Flat(1), 3: Flat(3)}, canary, design))
    return model


def bidder_of(model, budget=1e6, **options):
    campaign = Campaign(name="shoes", target_roas=1, daily_budget=budget)
    return CellBidder(model, [campaign], MemoryLedger(), **options)


def ask(bidder, auction, user=None, at=NOON, **features):
    return bidder.decide(Request(str(auction), features, user, [Route(first_price=False)], at))


def test_each_cell_bids_with_its_version_and_policy_and_the_holdout_only_logs():
    cells = {"holdout": True}, {}, {"version": 1}, {"factor": 0.5}, {"value": "incremental"}
    design = Experiment(**experiment(*cells), uplift=UPLIFT.to_json())
    bidder = bidder_of(deploy(design))
    holdout, *others = (ask(bidder, n, user_in(design, f"c{n}"), kind="loyal") for n in range(5))
    assert [each.decision.value for each in others] == pytest.approx([0.2, 0.1, 0.1, 0.04])
    assert ask(bidder, 5, user_in(design, "c4"), kind="new").decision.value == pytest.approx(0.2)
    assert holdout.decision is None
    record = json.loads(json.dumps(holdout.record()))
    assert (record["cell"], record["withheld"]) == ("c0", True)
    assert record["bid"] == others[0].decision.bid
    assert bidder.won("0") is None
    assert bidder.won("2", 0.05) == others[1]
    assert bidder.won("2", 0.05) is None


def test_a_named_policy_changes_the_bidders_options():
    design = Experiment(**experiment({}, {"policy": "picky"}))
    bidder = bidder_of(deploy(design), policies={"picky": {"click_floor": 0.5}})
    placed = [ask(bidder, name, user_in(design, name)) for name in ("c0", "c1")]
    assert [each.decision is None for each in placed] == [False, True]
    with pytest.raises(TypeError, match="clik_floor"):
        bidder_of(Model(), policies={"picky": {"clik_floor": 0.5}})


def test_outside_its_dates_and_without_a_user_nobody_is_held_out():
    start, end = (datetime.fromtimestamp(NOON + s, UTC) for s in (0, 60))
    design = Experiment(**experiment({"holdout": True}, {}, start=start, end=end))
    bidder, user = bidder_of(deploy(design)), user_in(design, "c0")
    assert [ask(bidder, s, user, NOON + s).cell for s in (-1, 0, 59, 60)] == [
        None,
        "c0",
        "c0",
        None,
    ]
    assert all(ask(bidder, f"anonymous-{n}").decision for n in range(20))


def test_a_canary_takes_its_share_of_auctions_but_none_of_a_cell_with_its_own_version():
    design = Experiment(**experiment({"version": 1}, {}))
    model = deploy(design, Canary(version=3, share=0.2))
    fixed, free = (user_in(design, name) for name in ("c0", "c1"))
    marks = Counter(tuple(model.assign(str(n), free).marks().values()) for n in range(3000))
    assert marks.keys() == {(3, 3), (2, 3)}
    assert marks[3, 3] == pytest.approx(600, abs=70)
    assert all(model.assign(str(n), fixed).marks() == {"version": 1} for n in range(50))


def spend_over(bidder, start, end):
    spent = Counter()
    for at in range(start, end, 60):
        if (placement := ask(bidder, at, str(at), at)).decision:
            spent[bidder.won(str(at)).cell] += placement.decision.bid
    return spent


def test_cells_spend_their_shares_of_a_budget():
    design = Experiment(**experiment({"budget": 0.25}, {}))
    spent = spend_over(bidder_of(deploy(design), budget=20, lease_share=0.05), 100 * DAY, 101 * DAY)
    assert 4.5 < spent["c0"] <= 5
    assert 14 < spent["c1"] <= 15


def test_an_experiment_that_begins_at_noon_does_not_get_the_days_money_again():
    model = deploy()
    bidder = bidder_of(model, budget=20, lease_share=0.05)
    spent = spend_over(bidder, 100 * DAY, NOON)
    deploy(Experiment(**experiment({}, {})), model=model)
    spent += spend_over(bidder, NOON, 101 * DAY)
    assert spent.keys() == {None, "c0", "c1"}
    assert 19 < spent.total() <= 20


def test_with_threads_it_waits_for_a_model_and_hands_its_leases_back():
    model, ledger = Model(), MemoryLedger()
    campaign = Campaign(name="shoes", target_roas=1, daily_budget=1000)
    with CellBidder(model, [campaign], ledger, sync_s=0.02) as bidder:
        assert ask(bidder, "early", at=None).decision is None
        deploy(Experiment(**experiment({}, {})), model=model)
        wait_for(lambda: ask(bidder, "a", "ann", at=None).decision, "a bid", 20)
        assert bidder.won("a", 0.125)
    accounts = [BudgetAccount.of(own) for own in ledger.accounts.values() if "spent" in own]
    assert [(own.spent, own.leases) for own in accounts] == [(0.125, {})] * 2
