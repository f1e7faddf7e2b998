"""A live worker's memory and disk as ten times the events pass at the same rate.

python -m benchmarks.endurance [--per-day N]

The conversion window is one day, so windows are full from the second day on. The worker has all
roles, publishes every 12 hours and is measured every second day, of twenty.
"""

import argparse

from benchmarks.kafka_bench import kafka_bench
from bidloop.simulator import START, World, simulate
from streams.durations import DAY
from tests.support.live import Loop, events_read, folder_bytes


def measure(address, folder, per_day, say=print):
    world = World(conversion_window="1d")
    config = simulate(world, folder / "logs", impressions=20 * per_day, days=20, format="parquet")
    tables = {
        "kafka": {"partitions": 2, "session_timeout": "10s"},
        "state": {
            "checkpoints": "checkpoints",
            "checkpoint_every": "20s",
            "keep_checkpoints": "1d",
        },
        "publish": {"every": "12h"},
    }
    with Loop(address, folder, config, **tables) as loop:
        worker, memory = loop.start(), []
        say("day  simulated events  memory MiB  disk MiB  checkpoints MiB")
        for day in range(2, 21, 2):
            loop.replay(until=START + day * DAY)
            events = events_read(loop.wait_until(seconds=900))
            memory.append(worker.memory())
            disk, kept = (folder_bytes(folder / name) for name in ("state-data", "checkpoints"))
            say(f"{day:3} {events:17,} {memory[-1] >> 20:11} {disk >> 20:9} {kept >> 20:16}")
    say(f"ten times the events: {memory[-1] / memory[0]:.2f} times the memory")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-day", type=int, default=50_000, help="impressions")
    with kafka_bench(parser) as (options, address, folder):
        measure(address, folder, options.per_day)


if __name__ == "__main__":
    main()
