"""Reading speed beside plain parsers, in CPU time, and the memory of sorting on disk.

python -m benchmarks.reading [--rows N]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
import psutil

from bidloop.config import load_config
from bidloop.simulator import simulate
from bidloop_contract.events.kinds import Kind
from streams.decoding.codec import Decoder, encode
from streams.files import open_logs

BATCH = 5000
READ = """
import sys, pathlib, bidloop.config, streams.files
path = pathlib.Path(sys.argv[1])
for _ in streams.files.open_logs(bidloop.config.load_config(path), path.parent): pass
"""


def cpu_seconds(work):
    """The better of two runs, since the first may compile."""
    times = []
    for _ in range(2):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def compare(what, rows, ours, peer_name, peer):
    own, other = (cpu_seconds(work) / rows * 1e6 for work in (ours, peer))
    print(f"{what}: {own:.1f} µs a row, {own / other:.2f} times {peer_name} ({other:.1f} µs)")


def peak_mebibytes(config_path):
    peak = 0
    with psutil.Popen([sys.executable, "-c", READ, config_path]) as process:
        while process.status() != psutil.STATUS_ZOMBIE:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, "reading")
    return peak >> 20


def main(rows, folder):
    config_path = simulate("retail", folder, impressions=rows, days=7, fields=24)
    config, log = load_config(config_path), folder / "impressions.csv"
    compare(
        "CSV to ordered events",
        rows,
        lambda: sum(1 for _ in open_logs(config, folder)),
        "polars' read_csv",
        lambda: pl.read_csv(log, infer_schema=False),
    )

    frame = next(s.frames for s in open_logs(config, folder) if s.frames)[Kind.IMPRESSION]
    records = encode(frame, Kind.IMPRESSION, config.feature_names())
    batches = [records[at : at + BATCH] for at in range(0, len(records), BATCH)]
    decoder, now = Decoder(config, Kind.IMPRESSION), time.time_ns() // 1000
    compare(
        "JSON records to events",
        len(records),
        lambda: [len(decoder.decode(b, range(len(b)), [now] * len(b), "")) for b in batches],
        "json.loads",
        lambda: [len(json.loads(record)) for record in records],
    )

    shuffled = pl.read_csv(log, infer_schema=False).sample(fraction=1, shuffle=True, seed=0)
    log.write_text(",".join(shuffled.columns) + "\n")
    for copies in range(1, 5):
        with log.open("ab") as file:
            shuffled.write_csv(file, include_header=False)
        if copies in (1, 4):
            size, peak = log.stat().st_size >> 20, peak_mebibytes(config_path)
            print(f"Shuffled, {copies * len(shuffled):,} rows in {size} MiB: peak of {peak} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().rows, Path(scratch))
