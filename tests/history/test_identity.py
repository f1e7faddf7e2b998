"""Links between devices: how they are made and ended, and what they serve."""

import json
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest

import bidloop
from agents.profiler.identity.linker import Linker
from bidloop.config import parse_config
from bidloop_contract.config.identity import IdentitySettings
from bidloop_contract.durations import DAY, HOUR
from bidloop_contract.events.kinds import Kind
from bidloop_contract.profiles.acts import Act
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE, Pseudonyms
from bidloop_contract.store import Store
from state.profiles import ProfileStore
from streams.activity import Activity, Credit
from tests.support.history import KEY, bought, clicked, files_holding, prepared, shown
from tests.support.history import bidloop as run
from tests.support.households import IDENTITY, TABLES, market, pairs_of
from tests.support.live import to_toml

HOME, OFFICE, ACCOUNT, OTHER_ACCOUNT = range(1000, 1004)
PHONE, LAPTOP, TABLET = 2, 3, 4
T0 = 20_000 * DAY


@pytest.fixture(autouse=True)
def user_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)


@contextmanager
def linker_in(folder):
    with Store(folder) as store:
        yield Linker(IdentitySettings(**IDENTITY), ProfileStore(store)), store


@pytest.fixture
def linker(tmp_path):
    with linker_in(tmp_path) as (own, _):
        yield own


def at(device, key, hours, act=Act.SIGNAL):
    due = T0 + np.array(hours, ndmin=1) * HOUR + device
    return Activity.of(np.full(len(due), device), act, due, key=key)


def login(device, hour, account=ACCOUNT):
    return at(device, account, hour, Act.LOGIN)


def see(linker, *sightings):
    linker.add(Activity.concat(sightings))


def person(linker, device, hour):
    members = linker.links.person(device, T0 + hour * HOUR + HOUR // 2).members
    return {own: member.confidence for own, member in members.items()}


def test_a_login_links_from_when_it_is_known_until_it_expires(linker):
    see(linker, login(PHONE, 0), login(LAPTOP, 5), login(LAPTOP, 300))
    assert person(linker, PHONE, 4) == {PHONE: 1}
    assert person(linker, PHONE, 5) == person(linker, LAPTOP, 719) == {PHONE: 1, LAPTOP: 1}
    assert (person(linker, PHONE, 720), person(linker, LAPTOP, 720)) == ({}, {LAPTOP: 1})


def test_a_device_with_two_logins_is_nobodys(linker):
    see(linker, login(PHONE, 0), login(TABLET, 1), login(LAPTOP, 2, OTHER_ACCOUNT))
    see(linker, login(TABLET, 3, OTHER_ACCOUNT), login(TABLET, 4), login(PHONE, 5))
    assert [person(linker, own, 6) for own in (PHONE, LAPTOP, TABLET)] == [
        {PHONE: 1},
        {LAPTOP: 1},
        {},
    ]


def test_a_login_that_many_use_links_nobody(linker):
    see(linker, *(login(device, device) for device in range(10, 40)))
    assert len(person(linker, 10, 19)) == 10
    assert not any(person(linker, device, 40) for device in range(10, 40))


def test_an_address_of_their_own_links_two_devices_once_they_have_used_it_enough(linker):
    see(linker, at(PHONE, HOME, range(0, 40, 2)), at(LAPTOP, HOME, range(1, 40, 2)))
    assert person(linker, PHONE, 2) == {}
    assert person(linker, PHONE, 40) == {PHONE: 0.9, LAPTOP: 0.9}
    see(linker, at(PHONE, HOME, range(40, 800, 8)))
    assert len(person(linker, PHONE, 700)) == 2 and person(linker, PHONE, 800) == {}


@pytest.mark.parametrize(
    "sightings",
    [
        [at(device, OFFICE, range(40)) for device in range(2, 6)],
        [at(device, OFFICE, range(40) if device < 4 else 0) for device in range(2, 40)],
        [at(PHONE, HOME, range(40)), at(LAPTOP, HOME, range(100, 140))],
        [
            at(PHONE, HOME, range(140)),
            at(LAPTOP, OFFICE, range(130)),
            at(LAPTOP, HOME, range(130, 135)),
        ],
        [
            login(PHONE, 0),
            login(LAPTOP, 0, OTHER_ACCOUNT),
            *(at(d, HOME, range(40)) for d in (2, 3)),
        ],
    ],
    ids=["an office", "a carrier", "an address that moved on", "a guest", "two logins"],
)
def test_what_links_nobody(linker, sightings):
    see(linker, *sightings)
    assert LAPTOP not in person(linker, PHONE, 140)


def test_a_guess_joins_a_login_and_gives_way_to_another(linker):
    see(linker, login(PHONE, 0), login(TABLET, 0), *(at(d, HOME, range(1, 30)) for d in (2, 3)))
    see(linker, login(TABLET, 31))
    assert person(linker, TABLET, 31) == {PHONE: 1, TABLET: 1, LAPTOP: 0.9}
    see(linker, login(LAPTOP, 32, OTHER_ACCOUNT))
    assert person(linker, PHONE, 32) == {PHONE: 1, TABLET: 1}


@pytest.mark.parametrize(("couples", "is_linked"), [(0, True), (1, False)])
def test_logins_calibrate_the_confidence(linker, couples, is_linked):
    devices = range(10, 130)
    logins = [login(d, 0, 5000 + (d if couples else d // 2)) for d in devices]
    see(linker, *logins, *(at(d, 2000 + d // 2, range(1, 200, 4)) for d in devices))
    see(linker, *(at(d, HOME, range(210, 230)) for d in (PHONE, LAPTOP)))
    assert (LAPTOP in person(linker, PHONE, 230)) == is_linked
    best = linker.summary()["grades"][-1]
    assert best["precision"] == pytest.approx(1 - couples, abs=1e-9)
    assert 0.1 < best["interval"][1] - best["interval"][0] < 0.3


def test_links_are_symmetric_and_the_same_in_any_batches_with_any_sweeps(tmp_path):
    rng, count = np.random.default_rng(0), 12_000
    devices, due = rng.integers(10, 130, count), T0 + np.sort(rng.integers(100 * DAY, size=count))
    devices += (due - T0) // (40 * DAY) * 60 * (devices % 5 == 0)
    is_login = (rng.random(count) < 0.05) & (devices % 7 < 3)
    keys = np.where(rng.random(count) < 0.8, 1000 + devices // 2, rng.integers(2000, 2400, count))
    keys = np.where(is_login, 5000 + devices // 3 + (rng.random(count) < 0.03), keys)
    sightings = Activity.of(devices, np.where(is_login, Act.LOGIN, Act.SIGNAL), due, key=keys)
    found = []
    for step in (count, 137):
        with linker_in(tmp_path / str(step)) as (linker, store):
            for start in range(0, count, step):
                linker.expire(int(due[start]), 50)
                linker.add(sightings[start : start + step])
                store.commit()
            persons = {d: linker.links.person(d, int(due[-1])).members for d in range(260)}
            found.append((persons, linker.summary()))
            assert all(persons[other] == own for own in persons.values() for other in own)
            for later in (33, 33, 35):
                linker.expire(int(due[-1]) + later * DAY, 10_000)
                store.commit()
            assert [key[:1] for key, _ in store.scan(b"")] == [b"C"]
    assert found[0] == found[1] and sum(len(own) > 1 for own in found[0][0].values()) > 10


def test_an_erased_device_is_in_no_record(tmp_path):
    gone = 0x1122334455667788
    with linker_in(tmp_path) as (linker, store):
        own = Activity.concat([login(PHONE, 0), at(PHONE, HOME, range(30))])
        own.user[:] = gone
        see(linker, own, login(TABLET, 0), at(LAPTOP, HOME, range(30)))
        assert person(linker, LAPTOP, 30).keys() == {gone, LAPTOP, TABLET}
        linker.erase(gone, T0 + 31 * HOUR)
        store.commit()
        assert person(linker, LAPTOP, 31) == {}
        assert not any(gone.to_bytes(8) in key + value for key, value in store.scan(b""))


ON_THE_PHONE = shown("1h", "a", user="phone", account="ann", ip="10.1.1.1"), clicked("61m", "a")


def order_of(*events, **tables):
    return prepared(*events, **tables)[Kind.CONVERSION].row(0, named=True)


def test_an_order_on_another_device_goes_to_the_click_only_with_identity_and_consent():
    order = {"user": "laptop", "campaign": "shoes", "account": "ann"}
    assert (
        order_of(*ON_THE_PHONE, bought("3h", **order), identity=IDENTITY)["credit"] == Credit.CLICK
    )
    assert order_of(*ON_THE_PHONE, bought("3h", **order))["credit"] == Credit.NOTHING
    later = (
        bought("3h", **order | {"account": None}),
        shown("4h", "b", user="laptop", account="ann"),
    )
    assert order_of(*ON_THE_PHONE, *later, identity=IDENTITY)["credit"] == Credit.NOTHING
    refused = shown("2h", "b", user="laptop", account="ann", consent=False)
    inherits = clicked("121m", "b", user="laptop", account="ann")
    found = order_of(*ON_THE_PHONE, refused, inherits, later[0], identity=IDENTITY)
    assert found["credit"] == Credit.NOTHING


def test_history_is_the_persons_from_when_the_link_is_known():
    laptop = [
        shown(f"{n}h", f"b{n}", user="laptop", account="ann" if n == 3 else None) for n in (2, 3, 4)
    ]
    rows = prepared(*ON_THE_PHONE, *laptop, identity=IDENTITY, history={})[Kind.IMPRESSION]
    rows = rows.filter(pl.col("id").str.starts_with("b")).sort("id")
    assert rows["features.history.views_7d"].round(1).to_list() == [None, 1, 3]
    assert rows["features.history.since_click"].to_list() == [None, None, 179 * 60]
    alone = [shown("1h", "a"), clicked("61m", "a"), *(shown(f"{n}h", f"b{n}") for n in (2, 3, 4))]
    theirs = prepared(*alone, history={})[Kind.IMPRESSION].filter(id="b4")
    for name in (name for name in rows.columns if name.startswith("features.history.")):
        ours, wanted = rows[name].to_list()[-1], theirs[name].to_list()[0]
        assert ours == (pytest.approx(wanted, rel=1e-3) if isinstance(wanted, float) else wanted), (
            name
        )


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"identity": {}}, "name a login, some signals or both"),
        ({"identity": {"signals": ["country"]}}, "cannot be a feature"),
        ({"identity": {"signals": ["ip", "adress"]}}, '"adress", which no log has'),
    ],
)
def test_a_table_that_cannot_work(tables, message):
    with pytest.raises(bidloop.InputError, match=message):
        prepared(*ON_THE_PHONE, **tables)


@pytest.fixture
def town(tmp_path):
    world, tables = market(150, days=8, visits=4, logins=0.5, seed=1), dict(TABLES)
    for name, frame in world.logs().items():
        frame.write_csv(tmp_path / f"{name}.csv")
        tables[name] = tables[name] | {"files": [f"{name}.csv"]}
    tables |= {"identity": IDENTITY, "history": {}, "publish": {"every": "never"}}
    (tmp_path / "bidloop.toml").write_text(to_toml(tables))
    spelled = [f"u{Pseudonyms(KEY).of(user):016x}" for user in world.devices["user"]]
    return (
        tmp_path / "bidloop.toml",
        world.devices.with_columns(pseudonym=pl.Series(spelled)),
        world,
    )


def links_of(config, devices):
    said = run("identity", config, "--out", file := config.parent / "out" / "links.csv")
    return pl.read_csv(file).join(devices.rename({"person": "truth"}), "pseudonym"), said


def test_the_command_the_report_audiences_and_forgetting(town):
    config, devices, _ = town
    links, said = links_of(config, devices)
    certain, found = pairs_of(links.filter(confidence=1), "person"), pairs_of(links, "person")
    true = pairs_of(devices, "person")
    assert len(certain) > 30 and certain <= true and len(found) > len(certain)
    assert len(found & true) >= 0.9 * len(found) and "1.00" in said

    result = bidloop.backtest(config, out=config.parent / "out")
    assert "Links between devices" in result.report.read_text()
    assert sum(own["checks"] for own in result.summary["identity"]["grades"]) > 0
    for raw in (b"address-", b"account-", b"device-1"):
        assert not files_holding(result.out, raw)

    run("audiences", config, "clickers", "--rule", "clicks_7d > 1")
    members = pl.read_csv(config.parent / "audiences" / "clickers.csv")["pseudonym"]
    inside = links.group_by("person").agg(pl.col("pseudonym").is_in(members.implode()).mean())
    assert set(inside["pseudonym"]) == {0, 1}

    (one, its_other), *_, (another, and_its_other) = sorted(certain)
    guessed = links.filter(pl.col("confidence") < 1).filter(pl.len().over("person") == 2)
    guess, its_match = sorted(pairs_of(guessed, "person"))[0]
    account = f"account-{devices.filter(user=another)['person'][0]}"
    run("forget", config, one, account, guess, "--offline")
    gone = {one, its_other, another, and_its_other, guess}
    listed = (config.parent / "audiences" / "forgotten.txt").read_text()
    forgotten = {
        user for user, own in devices.select("user", "pseudonym").rows() if own[1:] in listed
    }
    assert gone <= forgotten and its_match not in forgotten
    assert not gone & {*links_of(config, devices)[0]["user"]}


def test_an_experiment_says_how_many_people_it_split(town):
    config, *_ = town
    cells = (
        '[experiment]\nname = "t"\ncells = [{name = "a", share = 0.5}, {name = "b", share = 0.5}]'
    )
    config.write_text(f"{config.read_text()}\n{cells}\n")
    warnings = json.loads(run("experiment", "report", config, "--json"))["warnings"]
    assert any("are split over cells" in own for own in warnings)


def test_without_the_table_no_signal_is_read():
    assert "signals" not in prepared(*ON_THE_PHONE)[Kind.IMPRESSION]
    assert not parse_config({}, folder=".").plan().joining.has_signals
