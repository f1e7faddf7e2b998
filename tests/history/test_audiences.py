import re
from dataclasses import replace

import polars as pl
import pytest

from bidloop.simulator import WORLDS, simulate
from bidloop_contract.errors import InputError
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE, Pseudonyms
from tests.support.history import KEY, bidloop, files_holding

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    world = replace(WORLDS["people"], users=1500, fans=0.08, click_rate=0.15, verticals=5)
    folder = tmp_path_factory.mktemp("people")
    path = simulate(world, folder, impressions=120_000, days=6, seed=2, format="parquet")
    truth = pl.read_parquet(folder / "truth.parquet")
    worth = pl.col("p_click") * pl.col("p_conversion") * pl.col("value")
    users = truth.group_by("user").agg(pl.first("fan"), clicks=pl.sum("clicked"), worth=worth.sum())
    names = [f"u{Pseudonyms(KEY).of(user):016x}" for user in users["user"]]
    return path, users.with_columns(pseudonym=pl.Series(names)).sort("user")


def audience(people, name, *options):
    path, users = people
    bidloop("audiences", path, name, *options)
    written = path.with_name("audiences") / f"{name}.csv"
    assert re.fullmatch(r"pseudonym,score\n(u[0-9a-f]{16},[0-9.]+\n)*", written.read_text())
    return pl.read_csv(written).join(users, on="pseudonym")


def test_lookalikes_of_a_planted_group_are_three_times_as_dense_in_it(people, tmp_path):
    users = people[1]
    seeds = users.filter("fan").gather_every(2)
    seeds.select("user").write_csv(tmp_path / "seeds.csv")
    chosen = audience(people, "alike", "--like", tmp_path / "seeds.csv", "--size", "4%")
    others = users.join(seeds, on="user", how="anti")
    assert len(chosen) == round(0.04 * len(others)) and not {*chosen["user"]} & {*seeds["user"]}
    assert chosen["fan"].mean() > 3 * others["fan"].mean()


def test_the_valuable_are_truly_worth_more(people):
    chosen = audience(people, "best", "--valuable", "--size", "100")
    assert len(chosen) == 100 and chosen["worth"].mean() > 4 * people[1]["worth"].mean()


def test_a_forgotten_user_leaves_the_audiences_and_logs_do_not_bring_them_back(people):
    path, users = people
    chosen = audience(people, "clickers", "--rule", "clicks_7d > 0.01")
    assert {*chosen["user"]} == {*users.filter(pl.col("clicks") > 0)["user"]}
    gone = chosen.row(0, named=True)
    bidloop("forget", path, "-", "--offline", input=f"{gone['user']}\r\n")
    folder = path.with_name("audiences")
    assert not files_holding(folder, gone["pseudonym"].encode())
    assert not files_holding(folder, b"user-")
    assert len(audience(people, "clickers", "--rule", "clicks_7d > 0.01")) == len(chosen) - 1

    with pytest.raises(InputError, match="under another key"):
        bidloop("audiences", path, "again", "--valuable", env={KEY_VARIABLE: KEY + "!"})


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["=SUM(A1)", "--valuable"], "cannot name an audience"),
        (["../x", "--valuable"], "cannot name an audience"),
        (["x"], "Give one of"),
        (["x", "--rule", "spend > 1"], "--rule: a profile has no"),
        (["x", "--valuable", "--size", "0"], "--size"),
        (["x", "--like", "absent.csv"], "no such file"),
    ],
)
def test_bad_arguments_are_explained(people, words, said):
    with pytest.raises(InputError, match=said):
        bidloop("audiences", people[0], *words)
