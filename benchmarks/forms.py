"""What each form of the same simulated impressions takes to read, beside JSON, in CPU time.

python -m benchmarks.forms [--rows N]
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import polars as pl

from benchmarks.reading import BATCH, cpu_seconds
from bidloop.config import load_config
from bidloop.simulator import simulate
from bidloop_contract.config.kafka import KafkaSettings
from bidloop_contract.events.kinds import Kind
from streams.decoding.codec import Decoder
from streams.decoding.registry import Registry
from streams.files import open_logs
from tests.support.forms import FILE_FORMS, write_form
from tests.support.registry import FakeRegistry
from tests.support.s3 import local_s3


def show(what, seconds, peer, rows):
    print(f"{what}:")
    for form, own in seconds.items():
        print(f"  {form}: {own / rows * 1e6:.1f} µs a row, {own / seconds[peer]:.2f} times {peer}")


def read_files(config, files, folder):
    table = config.impressions.model_copy(update={"files": (files,)})
    alone = config.model_copy(update={"impressions": table, "clicks": None, "conversions": None})
    return cpu_seconds(lambda: sum(1 for _ in open_logs(alone, folder)))


def read_records(config, records, registry):
    decoder, now = Decoder(config, Kind.IMPRESSION, registry=registry), time.time_ns() // 1000

    def decode():
        for start in range(0, len(records), BATCH):
            batch = records[start : start + BATCH]
            assert not registry or registry.fetch(batch)
            frame, _ = decoder.decode(batch, range(len(batch)), [now] * len(batch), "")
            assert len(frame) == len(batch)

    return cpu_seconds(decode)


def main(rows, folder):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    path = simulate("retail", folder, impressions=rows, days=2, fields=24, format="parquet")
    config, frame = load_config(path), pl.read_parquet(folder / "impressions.parquet")
    with local_s3() as s3:
        files = {form: write_form(form, frame, folder, "shown", s3) for form in FILE_FORMS}
        seconds = {form: read_files(config, name, folder) for form, name in files.items()}
        parts = len(s3.find("bucket"))
    show(f"Files, in {parts} partitions on S3 and in Delta", seconds, "jsonl", len(frame))

    frame = frame.head(50_000)
    seconds = {"plain JSON": read_records(config, frame.write_ndjson().encode().splitlines(), None)}
    with FakeRegistry() as server:
        registry = Registry(KafkaSettings(registry=server.url))
        for form in ("json", "avro", "protobuf"):
            seconds[form] = read_records(config, server.encoded(form, frame, form), registry)
    show("Records", seconds, "plain JSON", len(frame))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().rows, Path(scratch))
