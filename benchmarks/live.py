"""Events per CPU-second of the live agents, one event to a record, on a real broker.

python -m benchmarks.live [--impressions N] [--partitions P]

The worker's CPU time counts all its threads, from when it has handled the log's first hour (and
so has loaded its code) until it has caught up. A bare aiokafka consumer that only parses the same
records with `json` is measured beside it. The broker's own time counts for neither.
"""

import argparse
import asyncio
import gc
import json
import os
import time

from aiokafka import AIOKafkaConsumer

from benchmarks.kafka_bench import kafka_bench
from bidloop.simulator import START
from streams.durations import HOUR
from tests.support.live import Loop, events_read, simulated


async def parse_only(loop, count):
    consumer = AIOKafkaConsumer(
        loop.kafka.topic("impressions"),
        **loop.kafka.client_options(),
        auto_offset_reset="earliest",
    )
    gc.disable()  # the worker tunes the collector too
    async with consumer:
        started, parsed = time.process_time(), 0
        while parsed < count:
            for records in (await consumer.getmany(timeout_ms=100)).values():
                parsed += len([json.loads(record.value) for record in records])
        return parsed / (time.process_time() - started)


def measure(address, folder, impressions, partitions):
    config = simulated(folder / "logs", impressions, days=1, fields=24, format="parquet")
    tables = {
        "kafka": {"partitions": partitions, "session_timeout": "10s"},
        "state": {"checkpoint_every": "5m"},
        "publish": {"every": "never"},
    }
    with Loop(address, folder, config, **tables) as loop:
        worker = loop.start()
        loop.replay(until=START + HOUR)
        warm = events_read(loop.wait_until(events_read, seconds=400))
        worker.freeze()  # the rest waits for it as a backlog
        started = sum(os.times()[2:4])
        loop.command("replay")
        replay_seconds = sum(os.times()[2:4]) - started
        before = worker.cpu_seconds()
        worker.thaw()
        events = events_read(loop.wait_until(seconds=900)) - warm
        rate = events / (worker.cpu_seconds() - before)
        memory = worker.memory()
        peer_rate = asyncio.run(parse_only(loop, min(impressions, 200_000)))
    print(f"{events:,} simulated events of 24 fields, {partitions} partitions, FM, no publishing")
    print(f"the agents:           {rate:9,.0f} events per CPU-second, in {memory >> 20} MiB")
    print(
        f"aiokafka + json only: {peer_rate:9,.0f}, so the agents reach {rate / peer_rate:.2f} of it"
    )
    print(f"bidloop replay:       {events / replay_seconds:9,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=2_000_000)
    parser.add_argument("--partitions", type=int, default=4)
    with kafka_bench(parser) as (options, address, folder):
        measure(address, folder, options.impressions, options.partitions)


if __name__ == "__main__":
    main()
