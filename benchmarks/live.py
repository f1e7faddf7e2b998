"""Events per CPU-second of the live agents on a real broker, beside two peers on the same topics.

python -m benchmarks.live [--impressions N] [--partitions P] [--packed] [--peers]

Each of three roles has a process. Its CPU time counts all its threads, from when it
has handled the log's first minutes (and so has loaded its code) until it has caught up. The
broker's own time counts for nobody.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from kafka import KafkaAdminClient

from benchmarks.kafka_bench import kafka_bench
from bidloop.cli.console import print_table
from bidloop.simulator import START
from bidloop_contract.durations import MINUTE
from tests.support.live import Loop, events_read, simulated

PEERS = Path(__file__).parent / "peers"
ROLES = "joiner", "learner", "recorder"
FAUST_EVENTS = 30_000
STREAMS_CPU_SECONDS = 30


def agents(loop, packed):
    """The events, each role's CPU seconds and memory, and the CPU seconds of sending."""
    workers = {role: loop.start("--role", role) for role in ROLES}
    loop.replay(until=START + 20 * MINUTE)
    warm = events_read(loop.wait_until(events_read))
    for worker in workers.values():
        worker.freeze()  # the rest waits for them as a backlog
    started = sum(os.times()[2:4])
    loop.command("replay", *["--packed"] * packed)
    sending = sum(os.times()[2:4]) - started
    before = {role: worker.cpu_seconds() for role, worker in workers.items()}
    for worker in workers.values():
        worker.thaw()
    events = events_read(loop.wait_until(seconds=1800)) - warm
    loop.wait_until(lambda s: not any(p["lag"] for p in s["parts"] if "recorder" in p["name"]))
    used = {role: (w.cpu_seconds() - before[role], w.memory()) for role, w in workers.items()}
    for worker in workers.values():
        worker.kill()
    return events, used, sending


def rate_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return float(done.stdout.split()[-1])


def plain_faust(kafka, folder):
    place = kafka.brokers[0], kafka.prefix, kafka.partitions, folder / "faust"
    return rate_of(sys.executable, "-m", "benchmarks.peers.faust_table", *place, FAUST_EVENTS)


def kafka_streams(kafka, folder, events):
    """Only a left join labels what was not clicked, as the joiner does."""
    goal = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
    maven = ["mvn", "-q", "-B", "-f", PEERS / "pom.xml", goal, f"-DoutputDirectory={folder}/jars"]
    subprocess.run(maven, check=True, stdout=sys.stderr)
    admin = KafkaAdminClient(**kafka.client_options())
    shape = {"num_partitions": kafka.partitions, "replication_factor": 1}
    admin.create_topics({kafka.topic("joined"): shape})
    admin.close()
    java = "java", "-cp", f"{folder}/jars/*", PEERS / "WindowedJoin.java"
    place = kafka.brokers[0], kafka.prefix, folder / "streams"
    return {
        f"Kafka Streams, {join} join": rate_of(*java, *place, join, events, STREAMS_CPU_SECONDS)
        for join in ("left", "inner")
    }


def measure(address, folder, options):
    config = simulated(folder / "logs", options.impressions, days=0.25, fields=24, format="parquet")
    tables = {
        "kafka": {"partitions": options.partitions, "session_timeout": "5m"},
        "state": {"checkpoint_every": "5m"},
        "publish": {"every": "never"},
    }
    with Loop(address, folder, config, **tables) as loop:
        events, used, sending = agents(loop, options.packed)
    whole, joining = events / sum(cpu for cpu, _ in used.values()), events / used["joiner"][0]
    rows = [["All agents", whole, ""]]
    rows += [[f"The {r}, in {size >> 20} MiB", events / cpu, ""] for r, (cpu, size) in used.items()]
    rows += [["bidloop replay", events / sending, ""]]
    if options.peers:
        rate = plain_faust(loop.kafka, folder)
        rows += [["Plain Faust, a Table and River's LR", rate, f"all agents: {whole / rate:.1f}"]]
        for name, rate in kafka_streams(loop.kafka, folder, events).items():
            rows += [[name, rate, f"the joiner: {joining / rate:.1f}"]]
    print_table(
        ["", "events per CPU-second", "bidloop over it"],
        [[name, f"{rate:,.0f}", ratio] for name, rate, ratio in rows],
    )
    form = "packed" if options.packed else "one to a record"
    print(f"{events:,} simulated events of 24 fields, {form}, in {options.partitions} partitions.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=1_500_000)
    parser.add_argument("--partitions", type=int, default=4)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--packed", action="store_true", help="many events to a record")
    choice.add_argument("--peers", action="store_true", help="these need Java 17 and Maven")
    with kafka_bench(parser) as (options, address, folder):
        measure(address, folder, options)


if __name__ == "__main__":
    main()
