"""A worker's CPU and disk under traffic that comes as it happens, and with none.

python -m benchmarks.traffic [--rates 0 10 1000 20000] [--seconds S]

One worker has all roles and the default settings, but for windows that are short enough to fill
during the warm-up. The events are simulated, with 24 fields. Up to 1,000 a second each is a JSON
record. Beyond that they are packed, since the sender would otherwise take a core.
"""

import argparse
import time

import polars as pl
import psutil

from benchmarks.kafka_bench import kafka_bench
from bidloop.cli.console import print_table
from bidloop.config import load_config
from bidloop_contract.events.kinds import Kind
from bidloop_contract.kafka.cluster import open_producer
from streams.decoding.codec import encode
from streams.decoding.packing import send_packed
from streams.files import open_logs
from tests.support.live import Loop, events_read, folder_bytes, simulated

TICK_S, WARM_UP_S, MOST_AS_JSON = 0.05, 90, 1000
WINDOWS = {"click_window": "10s", "memory": "20s", "grace": "2s"}


class Sender:
    """Sends a log's impressions over and over, each with its click and its orders."""

    def __init__(self, config, frames, rate):
        self._config, self._frames, self._rate = config, frames, rate
        self._producer, self._started = open_producer(config.kafka), time.time()
        self._shown = self.sent = 0

    def run_for(self, seconds):
        end, shown = time.time() + seconds, self._frames[Kind.IMPRESSION]
        while (now := time.time()) < end:
            due = int((now - self._started) * self._rate) - self.sent
            if due > 0:
                turn, first = divmod(self._shown, len(shown))
                ids = shown["id"][first : first + due]
                self._shown += len(ids)
                for kind, frame in self._frames.items():
                    own = frame.filter(pl.col("row").is_between(first, first + len(ids), "left"))
                    stamps = dict.fromkeys(("time", "received"), int(now * 1e6))
                    self._send(
                        kind, own.drop("row").with_columns(pl.col("id") + f"-{turn}", **stamps)
                    )
            time.sleep(TICK_S)

    def _send(self, kind, frame):
        kafka, self.sent = self._config.kafka, self.sent + len(frame)
        if self._rate > MOST_AS_JSON:
            send_packed(self._producer, kafka.topic(f"{kind}s"), frame, kafka.partitions)
        elif len(frame):
            values = encode(frame, kind, self._config.feature_names())
            for id_, value in zip(frame["id"], values, strict=True):
                self._producer.send(kafka.topic(f"{kind}s"), value, id_.encode())


def frames_of(config, folder):
    """Each event has the `row` of its impression."""
    pieces = [piece.frames for piece in open_logs(load_config(config), folder)]
    frames = {kind: pl.concat(own[kind] for own in pieces if kind in own) for kind in Kind}
    rows = frames[Kind.IMPRESSION].select("id").with_row_index("row").unique("id")
    return {kind: frame.join(rows, on="id").sort("row") for kind, frame in frames.items()}


def line(address, folder, config, frames, rate, seconds):
    with Loop(address, folder, config, quick=False, join=WINDOWS) as loop:
        worker = loop.start()
        loop.wait_until()
        sender, process = (
            Sender(loop.config, frames, rate or 10),
            psutil.Process(worker.process.pid),
        )
        sender.run_for(WARM_UP_S if rate else WARM_UP_S / 20)
        time.sleep(0 if rate else WARM_UP_S)
        cpu, written = worker.cpu_seconds(), process.io_counters().write_bytes
        sender.run_for(seconds) if rate else time.sleep(seconds)
        cpu, written = worker.cpu_seconds() - cpu, process.io_counters().write_bytes - written
        waited = (sender.sent - events_read(loop.status())) / rate if rate else 0
        sizes = written / seconds, folder_bytes(loop.config.state.dir), worker.memory()
    megabytes = (f"{size / 1e6:,.2f}" for size in sizes)
    return [f"{rate:,}", f"{cpu / seconds:.1%}", *megabytes, f"{waited:.0f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=int, nargs="+", default=[0, 10, 1000, 20_000])
    parser.add_argument("--seconds", type=int, default=60)
    with kafka_bench(parser) as (options, address, folder):
        config = simulated(folder / "logs", 100_000, days=0.25, fields=24, format="parquet")
        frames = frames_of(config, folder)
        lines = [
            line(address, folder / str(rate), config, frames, rate, options.seconds)
            for rate in options.rates
        ]
    header = ["events a second", "of a core", "MB written a second", "MB on disk", "MB of memory"]
    print_table([*header, "seconds until joined"], lines)


if __name__ == "__main__":
    main()
