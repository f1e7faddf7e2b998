"""How well devices are linked.

`grades` gives the simulated precision of each score, from which the default confidences come.
`real` runs on a public log of visits, `market` on simulated households, and `crowd` on one address.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import bidloop
from agents.profiler.identity.calibration import EDGES, grade_of
from agents.profiler.identity.evidence import Evidence
from bidloop.audiences.people import read_people
from bidloop.backtests.user_logs import UserLogs
from bidloop.config import parse_config
from bidloop.simulator import START
from bidloop_contract.durations import DAY
from bidloop_contract.events.kinds import Kind
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE, Pseudonyms
from bidloop_contract.store import Store
from state.profiles import ProfileStore
from streams.files import open_logs
from streams.hashing import keys_of
from tests.support.households import IDENTITY, TABLES, market, pairs_of

ZONES = {"Eastern": -4, "Central": -5, "Mountain": -6, "Pacific": -7, "Atlantic": -3}


def config_of(logs, folder, identity):
    tables = {name: own for name, own in TABLES.items() if name in (*logs, "join")}
    for name, frame in logs.items():
        frame.write_parquet(folder / f"{name}.parquet")
        tables[name] = tables[name] | {"files": [str(folder / f"{name}.parquet")]}
    return parse_config(tables | ({"identity": identity} if identity else {}), folder=folder)


def with_pseudonyms(devices):
    ids = devices["user"].cast(pl.Binary)
    return devices.with_columns(device=Pseudonyms.from_environment().of_all(ids))


def judged(found, true):
    right = len(found & true)
    return f"{len(found):,} | {right / max(len(found), 1):.1%} | {right / len(true):.1%}"


def linked_pairs(config, devices):
    """All pairs, those that logins gave, and what logins said of the others."""
    people, checked = read_people(config, live=False)
    people = people.join(with_pseudonyms(devices.select("user")), "device")
    return (
        pairs_of(people, "person"),
        pairs_of(people.filter(pl.col("login") > 0), "login"),
        checked,
    )


def grades(options, folder):
    matches = []
    for seed, visits in ((101, 2.0), (102, 6.0)):
        world = market(900, visits=visits, logins=0, seed=seed)
        config = config_of(world.logs(), folder, {"signals": ["ip"]})
        for piece in UserLogs(config, open_logs(config, folder), folder / str(seed)):
            end = piece.until
        person = dict(with_pseudonyms(world.devices).select("device", "person").iter_rows())
        with Store(folder / str(seed)) as store:
            evidence = Evidence(ProfileStore(store), config.identity.expire_after)
            for device in person:
                if match := evidence.best_match(device, evidence.device(device, end), end):
                    matches.append((grade_of(match.score), person[device] == person[match.device]))
    print("| Score from | Matches | Right |")
    for grade, edge in enumerate(EDGES):
        own = [right for found, right in matches if found == grade]
        print(f"| {edge} | {len(own)} | {np.mean(own):.0%} |")


def real(options, folder):
    """Times are local. Those of other zones than North America's are taken as New York's."""
    visits = pl.read_parquet(options.data / "cross-device" / "events.parquet")
    local = pl.format("{} {}", "date", "time").str.to_datetime("%m/%d/%Y %H:%M:%S", strict=False)
    hours = pl.col("zone").str.extract(r"(\w+)").replace_strict(ZONES, default=-4)
    visits = visits.with_columns(
        user=pl.format("{}-{}", "person", "device"),
        time=local - pl.duration(hours=hours),
        kind="device",
        clicked=False,
    )
    devices, visits = visits.select("user", "person").unique(), visits.drop_nulls("time")
    log = visits.select("user", "time", "ip", "kind", "clicked").sort("time")
    true = pairs_of(devices, "person")
    print(f"{len(true)} true pairs\n| | Pairs | Right | Of the true pairs |")
    for least in (0.7, 0.75):
        config = config_of({"impressions": log}, folder, {"signals": ["ip"], "confidence": least})
        print(f"| confidence = {least} | {judged(linked_pairs(config, devices)[0], true)} |")
    shared = pairs_of(log.filter(pl.col("ip") != "N/A"), "ip")
    print(f"| Any shared address | {judged(shared, true)} |")


def households(options, folder):
    print(
        "| Seed | Links by | Pairs | Right | Of the true pairs | Orders on another device: ", end=""
    )
    print("recovered | Orders given to a wrong click | Predicted over true conversions |")
    for seed in options.seeds:
        world = market(options.households, logins=options.logins, seed=seed)
        true, uses = pairs_of(world.devices, "person"), ({"login": "account"}, {"signals": ["ip"]})
        for name, identity in zip(
            ("nothing", "logins", "signals", "both"), (None, *uses, IDENTITY), strict=True
        ):
            config = config_of(world.logs(), folder, identity)
            found, certain, checked = (
                linked_pairs(config, world.devices) if identity else (set(), set(), {})
            )
            cells = (
                judged(found, true),
                *attribution(world, config, folder),
                calibration(world, config),
            )
            print(f"| {seed} | {name} | {' | '.join(cells)} |", flush=True)
        print(
            f"Of those, by signals: {judged(found - certain, true)}. Logins measured",
            *(checked[key] for key in ("precision", "interval")),
        )


def attribution(world, config, folder):
    """An order is recovered if it goes to a click by the person who placed it."""
    pieces = UserLogs(config, open_logs(config, folder))
    orders = pl.concat(
        [piece.frames[Kind.CONVERSION] for piece in pieces if Kind.CONVERSION in piece.frames],
        how="diagonal",
    )
    owners = world.impressions.join(world.devices, "user")
    clicks = owners.select(key=pl.Series(keys_of(owners["id"])), clicker="person")
    orders = orders.select("event_id", "key").join(
        world.orders.join(world.devices, "user"), "event_id"
    )
    orders = orders.join(clicks, "key", "left").with_columns(
        right=pl.col("clicker") == pl.col("person")
    )
    return (
        f"{orders.filter('another')['right'].fill_null(False).mean():.1%}",
        f"{1 - orders['right'].mean():.2%}",
    )


def calibration(world, config):
    """In the last third, on clicks."""
    tables = config._written | {"publish": {"every": "never"}}
    rows = world.impressions.filter("clicked").join(bidloop.backtest(tables).predictions, "id")
    rows = rows.filter(pl.col("time").dt.epoch() > START + 20 * DAY)
    return f"{rows['p_conversion'].sum() / rows['true'].sum():.2f}"


def crowd(options, folder):
    number = pl.int_range(options.devices)
    log = pl.select(
        user=pl.format("device-{}", number),
        time=(START + number * (DAY // options.devices)).cast(pl.Datetime("us")),
        ip=pl.lit("10.0.0.1"),
        kind=pl.lit("phone"),
        clicked=False,
    )
    config, started = (
        config_of({"impressions": log}, folder, {"signals": ["ip"]}),
        time.process_time(),
    )
    people, _ = read_people(config, live=False)
    each = (time.process_time() - started) / options.devices
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{len(people)} are linked. {each * 1e6:.0f} µs a device, and {peak:.2f} GB at the peak")


def main() -> None:
    parts = {"grades": grades, "real": real, "market": households, "crowd": crowd}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path, help="a folder with cross-device/")
    parser.add_argument("--households", type=int, default=1500)
    parser.add_argument("--logins", type=float, default=0.3, help="the share with an account")
    parser.add_argument("--devices", type=int, default=1_000_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    os.environ.setdefault(KEY_VARIABLE, "a made-up key for a benchmark")
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](options, Path(scratch))


if __name__ == "__main__":
    main()
