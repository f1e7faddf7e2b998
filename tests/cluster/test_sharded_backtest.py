"""A backtest on a Dask cluster gives what one process gives, whatever becomes of the workers."""

import os
import signal
import subprocess
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import polars as pl
import psutil
import pytest
from polars.testing import assert_frame_equal

from agents.cluster import DaskCluster
from agents.joiner.stage import Joiner
from agents.learner.servers import ParameterServers
from bidloop import InputError
from bidloop.config import load_config
from bidloop.simulator import WORLDS, simulate
from bidloop_contract.durations import DAY
from bidloop_contract.store import Store
from online_models.shards.runs import FACTS, Run
from online_models.shards.server import Hold, Push
from state.checkpoints import Checkpoints, DamagedCheckpointError
from tests.support.dask_cluster import RunningCluster
from tests.support.kafka import free_port, wait_for
from tests.support.live import BIDLOOP, outcome
from tests.support.many_values import many_values
from tests.support.stages import backtest, variant

pytestmark = pytest.mark.slow

TABLES = '[features]\nworking_set = 8000\n[publish]\nevery = "4h"\n'


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with RunningCluster(tmp_path_factory.mktemp("dask"), 3) as running:
        yield running


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    config = variant(many_values(folder, days=0.5, files=4)[0], TABLES)
    return config, folder / "alone", backtest(config, folder / "alone")


def sharded(running, config, out, progress=None):
    with DaskCluster(running.address) as cluster:
        return backtest(config, out, cluster, progress)


def assert_same_files(out, expected):
    assert_frame_equal(*(pl.read_parquet(own / "predictions.parquet") for own in (out, expected)))
    for table in (expected / "outcomes").iterdir():
        tables = (pl.read_parquet(own / "outcomes" / table.name) for own in (out, expected))
        assert_frame_equal(*(own.sort("closed_at", "id") for own in tables))
    rejected = ((own / "rejected.csv").read_text().splitlines() for own in (out, expected))
    assert sorted(next(rejected)) == sorted(next(rejected))
    assert not list(out.glob(".spools*"))


def closing_labels(config, folder, scratch):
    """What a live joiner that starts from the backtest gives, as its open windows close."""
    plan = load_config(config).plan().joining
    with ExitStack() as stack:
        places = sorted(folder.glob("state/joiner/part-*")) or [folder / "state" / "joiner"]
        joiner = Joiner(plan, stack.enter_context(Store(scratch)))
        joiner.adopt([stack.enter_context(Store(place)) for place in places], 1)
        for kind in plan.kinds:
            joiner.set_watermark(kind, joiner.clock + DAY)
        return joiner.advance().examples.to_bytes()


def test_a_worker_that_is_killed_costs_no_data(running, alone, tmp_path):
    config, folder, expected = alone

    def kill_once_it_serves(_):
        if len(running.workers) == 3 and any(tmp_path.glob("out/state/weights/files/*")):
            running.kill_worker()

    summary = sharded(running, config, tmp_path / "out", kill_once_it_serves)
    assert len(running.workers) == 2 and summary["values"]["evicted"] > 20_000
    assert outcome(summary) == outcome(expected) and summary["versions"] == expected["versions"]
    assert_same_files(tmp_path / "out", folder)
    labels = closing_labels(config, tmp_path / "out", tmp_path / "a")
    assert len(labels) > 50_000 and labels == closing_labels(config, folder, tmp_path / "b")


def test_history_and_attribution_by_user(running, tmp_path):
    world = replace(WORLDS["people"], users=300, click_rate=0.2, conversion_rate=0.3, campaigns=9)
    config = simulate(world, tmp_path, impressions=4000, days=0.5)
    orders = pl.read_csv(tmp_path / "conversions.csv", infer_schema=False)
    shown = pl.read_csv(tmp_path / "impressions.csv").select("id", "user", "campaign").unique("id")
    orders = orders.drop("user", "campaign", strict=False).join(shown, "id", maintain_order="left")
    orders.with_columns(id=None).write_csv(tmp_path / "conversions.csv")
    config = variant(config, '[publish]\nevery = "never"\n')
    assert load_config(config).history
    summary, expected = sharded(running, config, tmp_path / "out"), backtest(config, tmp_path / "a")
    assert outcome(summary) == outcome(expected) and summary["events"]["conversion"]["used"] > 30
    assert_same_files(tmp_path / "out", tmp_path / "a")


def write_orders(folder, *currencies):
    (folder / "clicks.csv").write_text("id,time,site\na,1736121600,x\nb,soon,y\nc,1736121700,z\n")
    for number, currency in enumerate(currencies):
        rows = f"id,time,value,currency\n{'ac'[number % 2]},173612180{number},5,{currency}\n"
        (folder / f"orders-{number:02d}.csv").write_text(rows)
    (folder / "orders.toml").write_text(
        '[clicks]\nfiles = ["clicks.csv"]\nfeatures = ["site"]\n'
        '[conversions]\nfiles = ["orders-*.csv"]\n[publish]\nevery = "never"\n'
    )
    return folder / "orders.toml"


def test_bad_rows_are_counted_once(running, tmp_path):
    config = write_orders(tmp_path, "USD", "USD")
    summary, expected = sharded(running, config, tmp_path / "out"), backtest(config, tmp_path / "a")
    assert outcome(summary) == outcome(expected)
    assert summary["events"]["click"]["dropped"]["invalid"] == 1
    assert_same_files(tmp_path / "out", tmp_path / "a")


def test_currencies_that_only_two_workers_see_together_are_refused(running, tmp_path):
    """Of so many files, only every other one is sampled before the work is shared."""
    running.resize(2)
    config = write_orders(tmp_path, *["USD", "EUR"] * 5)
    (tmp_path / "orders-10.csv").write_text((tmp_path / "orders-00.csv").read_text())
    (tmp_path / "orders-11.csv").write_text((tmp_path / "orders-01.csv").read_text())
    with pytest.raises(InputError, match="several currencies"):
        sharded(running, config, tmp_path / "out")


def test_a_server_that_lacks_the_folder_is_no_damaged_checkpoint(running, tmp_path, monkeypatch):
    """A relative path means another folder to the workers."""
    monkeypatch.chdir(tmp_path)
    files, rows = Checkpoints("weights", "learner"), Run(np.ones(1, "u8"), np.zeros(1, FACTS), {})
    name = files.put_file(rows.to_bytes())
    with DaskCluster(running.address) as cluster:
        servers = ParameterServers(files, cluster)
        for request in (Hold([name]), Push([], rows, 0, -1, [], 9)):
            with pytest.raises(OSError, match="does not see the learner's files"):
                servers.ask({0: request})
        with pytest.raises(DamagedCheckpointError):
            servers.ask({0: Hold(["00"])})


def test_a_scheduler_that_goes_away_is_a_clear_error(running, alone, tmp_path, monkeypatch):
    monkeypatch.setattr("agents.cluster._CONNECTING_S", 2)
    with pytest.raises(OSError, match=f"cluster on {running.address} cannot be used"):
        sharded(running, alone[0], tmp_path / "out", lambda _: running.scheduler.kill())
    assert not list(tmp_path.glob("out/.spools*"))
    with pytest.raises(OSError, match="cannot be used"):
        DaskCluster(f"tcp://127.0.0.1:{free_port()}")
    with pytest.raises(InputError, match="scheduler's address"):
        DaskCluster("127.0.0.1:port")


def test_a_local_cluster_keeps_to_loopback_and_ends_on_ctrl_c(alone, tmp_path):
    command = [*BIDLOOP, "backtest", alone[0], "--out", tmp_path, "--workers", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        wait_for(lambda: any(tmp_path.glob(".spools/examples*")), "the first examples")
        family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
        places = {
            c.laddr.ip for own in family for c in own.net_connections() if c.status == "LISTEN"
        }
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60)[1].decode().strip() == "Aborted!"
    assert places == {"127.0.0.1"} and not list(tmp_path.glob(".spools*"))
    assert not psutil.wait_procs(family, timeout=10)[1]
