"""What the models learn from creatives' vectors, and what users see of it."""

import json

import numpy as np
import polars as pl
import pytest

import bidloop
from agents.learner.stage import Learner
from bidloop.bidder import (
    AdIndex,
    Bidder,
    Campaign,
    FirstGuess,
    MemoryLedger,
    Model,
    Request,
    Route,
)
from bidloop.config import parse_config
from online_models.content.regression import Evidence, Regression
from streams.creatives.catalogue import Catalogue
from tests.support.creatives import IMPRESSIONS, losses, market_rows, write_vectors
from tests.support.history import bidloop as run
from tests.support.live import simulated

RUN, UNSHOWN = 150, 30
CLASSES = np.arange(RUN + UNSHOWN) % 3
ROWS = market_rows(CLASSES[:RUN], np.zeros(RUN, int), 120_000, days=12, rate=0.2, seed=2)
TABLES = {
    "impressions": IMPRESSIONS,
    "publish": {"every": "2d"},
    "features": {"forget_after": "2d"},
}
NEW = [{"creative": f"creative-{number}"} for number in range(RUN, RUN + UNSHOWN)]


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    return write_vectors(tmp_path_factory.mktemp("catalogue") / "creatives.csv", CLASSES)


@pytest.fixture(scope="module")
def plain():
    return bidloop.backtest(TABLES, impressions=ROWS)


@pytest.fixture(scope="module")
def informed(catalogue):
    return bidloop.backtest(TABLES | {"creatives": {"files": str(catalogue)}}, impressions=ROWS)


def best_class(audience):
    own = ROWS.filter(audience=audience).with_columns(
        kind=pl.col("creative").str.extract(r"(\d+)").cast(int) % 3
    )
    return own.group_by("kind").agg(pl.mean("true")).sort("true")["kind"][-1]


def test_a_new_creative_starts_from_those_like_it(plain, informed):
    for column in ("p_click", "served_p_click"):
        without, (whole, first) = (losses(ROWS, o.predictions, column) for o in (plain, informed))
        assert first < without[1] / 2 and whole < without[0]
    assert informed.summary["creatives"]["listed"] == RUN + UNSHOWN
    assert "What content adds" in informed.report.read_text()
    assert "What content adds" not in plain.report.read_text()


def test_content_that_says_nothing_costs_nothing(plain, tmp_path):
    noise = write_vectors(tmp_path / "c.csv", np.random.default_rng(0).permutation(CLASSES))
    result = bidloop.backtest(TABLES | {"creatives": {"files": str(noise)}}, impressions=ROWS)
    ours, theirs = (losses(ROWS, own.predictions, "p_click")[0] for own in (result, plain))
    assert ours < 1.001 * theirs
    assert result.summary["creatives"]["heads"]["p_click"]["foretold"] < 0.1


def test_the_bidder_and_retrieval_choose_among_unshown_creatives_by_audience(informed):
    model = Model.load(informed.out)
    creatives = [own["creative"] for own in NEW]
    shoes = Campaign(name="campaign-1", target_roas=1, daily_budget=1e6, creatives=creatives)
    requests = [{"audience": f"audience-{number}", "site": "site-1"} for number in range(6)]
    index = AdIndex(model, [own | {"campaign": shoes.name} for own in NEW], requests)
    wanted = [best_class(own["audience"]) for own in requests]
    assert len(set(wanted)) > 1
    with Bidder(FirstGuess(model, 0.1, 0.1, 10), [shoes], MemoryLedger(), explore=0) as bidder:
        decisions = [
            bidder.decide(Request(str(number), own, routes=[Route("adx")]))
            for number, own in enumerate(requests)
        ]
    chosen = [int(own.creative.removeprefix("creative-")) % 3 for own in decisions]
    assert chosen == [index.rank(own, top=1).ads[0] % 3 for own in requests]
    assert np.equal(chosen, wanted).sum() >= 5


def test_explain_shows_what_content_adds(informed):
    def creative(name):
        row = [f"creative={name}", "audience=audience-1", "site=site-1", "campaign=campaign-1"]
        fields = json.loads(run("explain", informed.out, *row, "--json"))["fields"]
        return next(own for own in fields if own["field"] == "creative")

    unshown, shown = creative(f"creative-{RUN}"), creative(ROWS["creative"][-1])
    assert unshown["known"] and abs(unshown["adds"]["p_click"]) > 0.01
    assert unshown["content_adds"] == pytest.approx(unshown["adds"], abs=0.002)
    assert shown["content_adds"] != pytest.approx(shown["adds"], abs=0.002)
    assert "content_adds" not in creative("unheard-of")
    assert "of which by its content" in run("explain", informed.out, "creative=creative-1")


def test_a_draft_is_ranked_as_it_would_be_scored_in_the_catalogue(
    informed, plain, catalogue, tmp_path
):
    drafts = pl.read_csv(catalogue).tail(UNSHOWN).with_columns(id="new-" + pl.col("id"))
    drafts.write_csv(file := tmp_path / "drafts.csv")
    row = {"campaign": "campaign-1", "audience": "audience-2", "site": "site-3", "time": 1736200000}
    words = [f"{key}={value}" for key, value in row.items()]
    ranked = json.loads(run("rank", informed.out, file, *words, "--json"))
    rows = [{"creative": own["id"].removeprefix("new-")} for own in ranked]
    found = [own["p_click"] for own in ranked]
    assert found == sorted(found, reverse=True) and found[0] > 1.3 * found[-1]
    assert found == pytest.approx(
        Model.load(informed.out).score(rows, shared=row).p_click, rel=0.02
    )
    assert "Against their mean" in run("rank", informed.out, file, "campaign=campaign-1")
    with pytest.raises(bidloop.InputError, match=r"made without \[creatives\]"):
        run("rank", plain.out, file)
    file.write_text("id,vector\na,1 2\n")
    with pytest.raises(bidloop.InputError, match="same kinds of content"):
        run("rank", informed.out, file)


def test_what_a_removed_creative_taught_stays(informed, catalogue, tmp_path):
    pl.read_csv(catalogue).tail(UNSHOWN).write_csv(tmp_path / "few.csv")
    plan = parse_config(TABLES | {"creatives": {"files": "few.csv"}}, folder=tmp_path).plan()
    learner = Learner.from_bytes(plan, (informed.out / "state" / "learner.bin").read_bytes())
    assert learner.weights_sha256() == informed.summary["weights_sha256"]
    few = Catalogue(plan.creatives).read()
    assert learner.know(few) and not learner.know(few)
    learner.funnel.creatives.upkeep(10**9, 0)
    found = learner.summary()["creatives"]
    assert (found["listed"], found["heads"]["p_click"]["labelled"]) == (UNSHOWN, RUN)
    assert len(learner.final_snapshot().teacher.content.slots) == UNSHOWN


@pytest.mark.parametrize("model", [{"kind": "lr"}, {"factors": 4}])
def test_another_model_goes_on_with_the_content(informed, catalogue, model):
    tables = TABLES | {"creatives": {"files": str(catalogue)}}
    plan, other = (
        parse_config(t, folder=informed.out).plan() for t in (tables, tables | {"model": model})
    )
    learner = Learner.from_bytes(plan, (informed.out / "state" / "learner.bin").read_bytes())
    changed = learner.changed(other, ())
    changed.funnel.creatives.upkeep(10**9, 0)
    before, after = (own.funnel.click.content.notes.means[:, 0] for own in (learner, changed))
    assert np.corrcoef(before, after)[0, 1] > 0.9


def test_every_head_learns_and_ids_that_match_nothing_are_told(tmp_path):
    config = simulated(tmp_path, 30_000, days=2)
    (tmp_path / "c.csv").write_text("id,vector\nbanner-a,1 0\nbanner-b,0 1\n")
    config.write_text(config.read_text() + '\n[creatives]\nfiles = ["c.csv"]\n')
    with pytest.warns(UserWarning, match='No creative of the catalogue has run.*"banner-a"'):
        result = bidloop.backtest(config)
    assert list(result.summary["creatives"]["heads"]) == ["p_click", "p_conversion", "value"]
    ranked = json.loads(run("rank", result.out, tmp_path / "c.csv", "--json"))
    assert ranked[0].keys() == {"id", "p_click", "p_conversion", "value", "expected_value"}


def test_what_a_campaigns_creatives_share_is_not_put_down_to_their_content():
    rng, groups = np.random.default_rng(0), np.arange(400) // 40
    levels, vectors = rng.normal(0, 2, (10, 1))[groups], rng.normal(0, 1, (400, 2))
    vectors[:, :1] = levels + vectors[:, :1] / 2  # a house style, which by itself does nothing
    own = 0.5 * vectors[:, 1:] + rng.normal(0, 0.3, (400, 1))
    evidence = Evidence(own + levels / 2, np.ones(400), groups, levels / 2, group_variance=40.0)
    slopes = Regression.of({"v": vectors}, [evidence]).slopes["v"]
    assert slopes.ravel() == pytest.approx([0, 0.5], abs=0.1)
