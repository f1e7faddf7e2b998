"""A live worker's memory and disk as twenty times the events pass at the same rate.

python -m benchmarks.endurance [--per-day N]

The conversion window is one day, so windows are full from the second day on. The worker has all
roles, publishes every 12 hours and is measured every second day, of forty: the most
memory while it takes those two days as a backlog, and what it holds once it has rested.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor, wait

from benchmarks.kafka_bench import kafka_bench
from bidloop.simulator import START, World, simulate
from bidloop_contract.durations import DAY
from tests.support.live import Loop, events_read, folder_bytes

DAYS = 40
REST_S = 10  # a worker gives freed memory back every 2 s, and may still be publishing


def catch_up(loop, until):
    loop.replay(until=until)
    status = loop.wait_until(seconds=900)
    time.sleep(REST_S)
    return events_read(status)


def with_peak_memory(worker, work, *arguments):
    with ThreadPoolExecutor(1) as pool:
        running, peak = pool.submit(work, *arguments), worker.memory()
        while wait([running], timeout=0.05).not_done:
            peak = max(peak, worker.memory())
    return running.result(), peak


def checkpoint_sizes(folder):
    """The MiB of each task, with its number of checkpoints. The outcomes lie there too."""
    return "  ".join(
        f"{task.name} {folder_bytes(task) >> 20} ({len([*task.glob('manifests/*')])})"
        for task in sorted(folder.glob("*/*"))
    )


def measure(address, folder, per_day, say=print):
    world = World(conversion_window="1d")
    config = simulate(
        world, folder / "logs", impressions=DAYS * per_day, days=DAYS, format="parquet"
    )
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
        worker, rested, peaks = loop.start(), [], []
        say("day  simulated events  rested MiB  peak MiB  disk MiB  checkpoints MiB")
        for day in range(2, DAYS + 1, 2):
            events, peak = with_peak_memory(worker, catch_up, loop, START + day * DAY)
            rested.append(worker.memory())
            peaks.append(peak)
            disk, kept = (folder_bytes(folder / name) for name in ("state-data", "checkpoints"))
            sizes = f"{rested[-1] >> 20:11} {peak >> 20:9} {disk >> 20:9} {kept >> 20:16}"
            say(f"{day:3} {events:17,} {sizes}  {checkpoint_sizes(folder / 'checkpoints')}")
    say(f"twenty times the events: {rested[-1] / rested[0]:.2f} times the memory when rested")
    say(f"and {peaks[-1] / peaks[0]:.2f} times at the peak")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-day", type=int, default=50_000, help="impressions")
    with kafka_bench(parser) as (options, address, folder):
        measure(address, folder, options.per_day)


if __name__ == "__main__":
    main()
