"""Keep what this release stores as tests/fixtures/format-<N>.

python -m scripts.freeze_formats

Run it at a release that has raised a stored format, and keep the older folders: a later release
must open each of them. It needs Java and Maven for a broker. The logs are simulated. The service
and the backtest stop halfway through them, with windows open, so that a test can go on.
"""

import json
import os
import shutil
import tempfile
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from bidloop.bidder import Pacer, Shader, SharedShader, SqliteLedger
from bidloop.simulator import START, WORLDS, simulate
from bidloop_contract.durations import DAY
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE
from state.migrations import STATE_FORMAT
from tests.support.history import KEY
from tests.support.kafka import Broker, wait_for
from tests.support.live import Loop, outcome, to_toml
from tests.support.stages import backtest
from tests.support.topics import save_topics

FIXTURE = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / f"format-{STATE_FORMAT}"
HALFWAY = START + DAY
LOGS = "impressions", "clicks", "conversions"
# RocksDB's own logs name this machine's paths, and are no part of the state.
CLUTTER = shutil.ignore_patterns("LOG*", "*.lock", "LOCK", "faust")


def make_logs(folder):
    world = replace(WORLDS["people"], users=150, click_rate=0.25, campaigns=6)
    config = simulate(world, folder / "logs", impressions=3000, days=2, seed=5, format="parquet")
    tables = tomllib.loads(config.read_text())
    tables["impressions"] |= {"features": ["advertiser", "vertical", "device", "placement"]}
    tables["impressions"].pop("multi_valued", None)
    tables |= {"publish": {"every": "8h"}, "net": {"sample": 500}}
    tables["features"] = {"hierarchy": [["campaign", "advertiser", "vertical"]]}
    tables["kafka"] = {"partitions": 2, "prefix": "frozen", "shading": True}
    (FIXTURE / "logs").mkdir(parents=True)
    for name in LOGS:
        shutil.copy(folder / "logs" / f"{name}.parquet", FIXTURE / "logs")
        tables[name]["files"] = [f"logs/{name}.parquet"]
    (FIXTURE / "bidloop.toml").write_text(to_toml(tables))
    return tables


def freeze_service(folder, tables):
    bids = np.random.default_rng(0).uniform(0.5, 6, 1500).tolist()
    settings = {"kafka": tables["kafka"], "state": {"checkpoint_every": "1h"}}
    with (
        Broker(folder / "kafka") as broker,
        Loop(broker.address, folder, FIXTURE / "bidloop.toml", **settings) as loop,
    ):
        loop.replay(until=HALFWAY)
        worker = loop.start()
        loop.wait_until(lambda status: status["version"])
        with SharedShader(broker.address, "frozen") as shader:
            for bid in bids:
                shader.learn({"site": "a"}, bid, bid >= 2)
            wait_for(lambda: shader.auctions == len(bids), "the shader")
        status = loop.wait_until()
        assert worker.stop() == 0
        loop.command("models get", "--out", FIXTURE / "model")
        save_topics(loop.kafka, FIXTURE / "topics.parquet")
    shutil.copytree(folder / "state-data", FIXTURE / "state", ignore=CLUTTER)
    events, weights = outcome(status)
    return {"events": events, "weights_sha256": weights, "version": status["version"]}


def freeze_backtest(folder):
    (folder / "logs").mkdir(parents=True)
    shutil.copy(FIXTURE / "bidloop.toml", folder)
    for name in LOGS:
        rows = pl.read_parquet(FIXTURE / "logs" / f"{name}.parquet")
        early = rows.filter(pl.col("received").dt.epoch("us") <= HALFWAY)
        early.write_parquet(folder / "logs" / f"{name}.parquet")
    backtest(folder / "bidloop.toml", folder / "out")
    shutil.copytree(folder / "out", FIXTURE / "backtest", ignore=CLUTTER)


def freeze_bidder():
    pacer = Pacer(SqliteLedger(FIXTURE / "ledger.sqlite"), "shoes", 100, 0, 1000, lease_share=0.1)
    for auction in range(30):
        pacer.sync(1)
        assert pacer.reserve(str(auction), 1, 1)
        pacer.settle(str(auction), 1)
    pacer.close(1)
    shader = Shader()
    for bid in np.random.default_rng(1).uniform(0.5, 6, 500).tolist():
        shader.learn({"site": "a"}, bid, bid >= 2)
    (FIXTURE / "shader.bin").write_bytes(shader.to_bytes())
    return {"spent": 30, "win_probability": shader.win_probability({"site": "a"}, 2.0)}


def main():
    os.environ[KEY_VARIABLE] = KEY
    shutil.rmtree(FIXTURE, ignore_errors=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = freeze_service(folder / "live", make_logs(folder)) | freeze_bidder()
        freeze_backtest(folder / "half")
        expected["whole"] = backtest(FIXTURE / "bidloop.toml", folder / "whole")["events"]
    (FIXTURE / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    print(FIXTURE)


if __name__ == "__main__":
    main()
