"""What an operator meets: a rollback, a rewind, a changed config, deleted offsets, a full disk."""

import shutil
import subprocess

import pytest
from kafka import KafkaAdminClient, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from agents.runtime.monitoring.metrics import METRICS
from bidloop.simulator import START
from bidloop_contract.durations import DAY, HOUR, format_time
from bidloop_contract.kafka.cluster import Cluster, client_options
from state.migrations.examples import read_example_batch
from tests.support.kafka import wait_for
from tests.support.live import Loop, outcome
from tests.support.needs import need

pytestmark = [pytest.mark.kafka, pytest.mark.slow, pytest.mark.long]


def delete_all(loop, name):
    """As retention would. Returns where each partition now starts."""
    with Cluster(loop.kafka) as cluster:
        ends = cluster.ends(cluster.partitions(loop.kafka.topic(name)))
    admin = KafkaAdminClient(**client_options(loop.kafka))
    admin.delete_records({TopicPartition(*partition): end for partition, end in ends.items()})
    admin.close()
    return [end for _, end in sorted(ends.items())]


def learned_without(loop, start, end):
    """The weights of a learner that is told from the outset to skip a range."""
    from agents.learner.stage import Learner

    learner = Learner(loop.config.plan(), loop.kafka.partitions)
    learner.skip(start, end)
    for record in loop.read("examples"):
        learner.push(read_example_batch(record.value, loop.config.plan().joining.record))
    list(learner.advance())
    return learner.weights_sha256()


@pytest.fixture
def loop(broker, tmp_path, funnel):
    with Loop(broker, tmp_path, funnel, kafka={"partitions": 2}) as loop:
        yield loop


def newer_than(version):
    return lambda status: (status["version"] or 0) > version


def test_a_rollback_outlives_its_publisher_and_new_versions_until_it_is_unpinned(loop):
    first = loop.start()
    loop.replay(until=START + DAY)
    good = loop.wait_until(newer_than(0))["version"]
    standby = loop.start("--role", "publisher")
    loop.replay(until=START + 2 * DAY)
    bad = loop.wait_until(newer_than(good))["version"]
    wait_for(lambda: standby.get("/readyz")[0] == 200, "the standby to join")
    assert not standby.said("is at work")

    metrics = {
        family.name: family for family in text_string_to_metric_families(first.get("/metrics")[1])
    }
    named = {f"bidloop_{name.removesuffix('_total')}" for name in METRICS}
    assert named - metrics.keys() == {"bidloop_feed_problem", "bidloop_challenger_loss_difference"}
    assert metrics["bidloop_model_version"].samples[0].value == bad
    assert first.get("/healthz") == (200, "ok\n")

    loop.command("models rollback", "--to", good)
    assert first.stop() == 0
    loop.start("--role", "joiner", "--role", "learner", "--role", "recorder")
    loop.replay()
    pinned = loop.wait_until(lambda status: standby.said("Published version"))
    assert (pinned["version"], pinned["pinned"]) == (good, good)
    assert f"Version {good} is pinned" in loop.command("status").stdout

    loop.command("models unpin")
    assert loop.wait_until(newer_than(bad))["problems"] == []
    assert loop.command("status").stdout.startswith("All is well: caught up")


def test_a_rewind_takes_a_range_out_of_the_weights_and_another_puts_it_back(loop):
    start, end = START + DAY + HOUR, START + 2 * DAY
    worker = loop.start()
    loop.replay(until=START + DAY)
    loop.wait_until(lambda status: status["clock"] == format_time(START + DAY))
    assert worker.stop() == 0  # which leaves a checkpoint
    worker = loop.start()
    loop.replay()
    whole = loop.wait_until(newer_than(0))

    loop.command("rewind", "--to", format_time(start), "--skip-until", format_time(end))
    rewound = loop.wait_until(lambda status: status["generation"] == 1)
    assert rewound["weights_sha256"] == learned_without(loop, start, end) != whole["weights_sha256"]
    assert rewound["version"] > whole["version"] and rewound["events"] == whole["events"]
    assert worker.said("The learner restored checkpoint") == 2

    loop.command("rewind", "--to", format_time(start))
    assert outcome(loop.wait_until(lambda status: status["generation"] == 2)) == outcome(whole)

    delete_all(loop, "examples")
    refusal = loop.command("rewind", "--to", format_time(start), status=2).stderr
    assert "No checkpoint from before" in refusal


def test_checkpoints_outlive_retention_and_a_true_loss_stops_until_it_is_accepted(loop):
    loop.configure(state={"checkpoints": "checkpoints"}, publish={"every": "never"})
    worker = loop.start()
    loop.replay(until=START + DAY)
    before = loop.wait_until(lambda status: status["clock"] == format_time(START + DAY))
    assert worker.stop() == 0
    shutil.rmtree(loop.config.state.dir)
    for name in ("impressions", "clicks", "conversions", "examples", "journal"):
        delete_all(loop, name)
    worker = loop.start()
    loop.replay(until=START + 2 * DAY)
    assert loop.wait_until()["events"]["click"]["used"] > before["events"]["click"]["used"]
    assert worker.stop() == 0

    read_until = delete_all(loop, "impressions")
    loop.replay(until=START + 3 * DAY)
    resumes_at = delete_all(loop, "impressions")
    worker = loop.start()
    assert worker.exit_status() == 2
    (problem,) = (text for text in loop.status()["problems"] if "--accept-loss" in text)
    losses = enumerate(zip(read_until, resumes_at, strict=True))
    assert any(f"Offsets {at} to {end - 1} of partition {n}" in problem for n, (at, end) in losses)

    loop.start("--accept-loss")
    loop.replay()
    status, whole = loop.wait_until(), loop.backtest()
    assert status["clock"] == format_time(whole["end"])
    assert status["events"]["click"]["read"] == whole["events"]["click"]["read"]
    assert status["events"]["impression"]["read"] < whole["events"]["impression"]["read"]


def test_safe_changes_apply_and_others_are_refused_with_the_way_forward(loop, broker, funnel):
    loop.configure(publish={"every": "never"})
    worker = loop.start()
    loop.replay(until=START + DAY)
    assert loop.wait_until()["version"] is None
    assert worker.stop() == 0

    loop.configure(join={"conversion_window": "3d"})
    refusal = loop.command("run", status=2).stderr
    assert 'join.conversion_window was "7d", and is now "3d"' in refusal and "apply" in refusal

    stranger = Loop(broker, loop.folder / "other", funnel, state={"dir": loop.config.state.dir})
    assert "belongs to another service" in stranger.command("run", status=2).stderr

    loop.configure(join={"conversion_window": "7d"}, publish={"every": "6h"})
    loop.start()
    loop.replay()
    assert outcome(loop.wait_until(newer_than(0))) == outcome(loop.backtest())


def test_a_full_disk_stops_the_worker_and_it_resumes_whole(loop):
    """The disk is a small tmpfs in a mount namespace of the test's own."""
    disk = loop.folder / "disk"
    disk.mkdir()
    mount = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount += ['mount -t tmpfs -o size=8m none "$0" && echo mounted && exec cat', disk]
    need(shutil.which("unshare") and shutil.which("nsenter"), "a small disk needs util-linux")
    with subprocess.Popen(mount, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        need(holder.stdout.readline(), "a small disk needs user namespaces")
        inside = [
            "nsenter",
            f"--target={holder.pid}",
            "--user",
            "--mount",
            "--preserve-credentials",
        ]
        loop.configure(state={"checkpoints": "checkpoints"})
        loop.replay(until=START + DAY // 4)
        worker = loop.start(disk=disk, wrapper=inside)
        loop.wait_until(lambda status: status["clock"])
        filling = subprocess.run(
            [*inside, "cp", "/dev/zero", disk / "ballast"], capture_output=True
        )
        assert filling.returncode == 1
        loop.replay()
        assert worker.exit_status() == 1
        assert (
            worker.said(f"The disk that holds {disk} is full") and "Traceback" not in worker.text()
        )

        subprocess.run(
            [*inside, "mount", "--options-mode=ignore", "-o", "remount,size=1g", disk], check=True
        )
        loop.start(disk=disk, wrapper=inside)
        assert outcome(loop.wait_until()) == outcome(loop.backtest())


def test_a_changed_setting_holds_from_one_moment_even_for_a_worker_that_reads_all_again(loop):
    from agents.learner.stage import Learner
    from streams.kafka.control import read_control

    loop.configure(publish={"every": "never"}, state={"checkpoint_every": "1h"})
    old_plan, worker = loop.config.plan(), loop.start()
    loop.replay(until=START + DAY)
    loop.wait_until(lambda status: status["clock"])
    straggler = {"id": "straggler", "time": START // 1000, "received": (START + DAY) // 1000}
    ahead = straggler | {"received": straggler["received"] + 300_000}
    loop.send("impressions", [ahead] * 4)  # fewer would not move the watermark so far
    loop.send("impressions", [straggler | {"received": straggler["received"] + 1000}])  # late
    loop.wait_until(lambda status: status["events"]["impression"]["late"])
    worker.kill()

    loop.configure(model={"campaign_drift": 0.01}, join={"reorder": "10m"})
    for _ in range(2):
        shutil.rmtree(loop.config.state.dir)
        worker = loop.start()
        worker.wait_until_it_says("The learner is at work")
        loop.replay()
        loop.set_watermark(START + 5 * DAY + len(loop.workers))
        status = loop.wait_until()
        worker.kill()

        with Cluster(loop.kafka) as cluster:
            (retune,) = read_control(cluster).retunes
        learner = Learner(old_plan, loop.kafka.partitions)
        for record in loop.read("examples"):
            learner.push(read_example_batch(record.value, old_plan.joining.record))
        unchanged = Learner.from_bytes(old_plan, learner.to_bytes())
        list(learner.advance(START + DAY))
        learner = Learner.from_bytes(loop.config.plan(), learner.to_bytes())
        list(learner.advance()), list(unchanged.advance())
        assert retune.after == START + DAY and status["events"]["impression"]["late"] >= 1
        assert status["weights_sha256"] == learner.weights_sha256() != unchanged.weights_sha256()
