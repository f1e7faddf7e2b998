"""The estimators that users import, beside Vowpal Wabbit from its cache and River's FM.

Each scores a row and then learns it. "From hashes" is how the learner calls the estimator, and
includes finding each value's weights. "From text" is its `learn_many` on the first rows as strings,
always with 2^20 slots, since it then has weights for all of them.
Vowpal Wabbit's start-up is taken off. Of three rounds the quickest counts, for it as for us.
"""

import argparse
import re
import time

import numpy as np
import polars as pl
from river import facto

from benchmarks.backtests import (
    NOT_FEATURES,
    joined_rows,
    logs_bench,
    logs_in,
    river_rate,
    timed,
    vw_text,
)
from bidloop.cli.console import print_table
from online_models import KalmanFM, KalmanLR
from online_models.kalman import Loss, steps_of
from online_models.layout import Field, IndexSource, Layout
from online_models.metrics import log_loss
from online_models.slot_table import SlotTable
from online_models.teacher import Link
from streams.hashing import murmur3

BATCH = 16_384
TEXT_ROWS = 200_000
ROUNDS = range(3)
LOSS = Loss(int(Link.LOGISTIC), 1.0, False)


def from_text(model, frame, labels):
    started = time.process_time()
    for start in range(0, len(frame), BATCH):
        model.learn_many(frame[start : start + BATCH], labels[start : start + BATCH])
    return len(frame) / (time.process_time() - started)


def from_hashes(model, frame, labels):
    """Rows per CPU-second, and the log loss."""
    fields = [Field(name, IndexSource.HASHED, model.size // frame.width) for name in frame.columns]
    table, scores = SlotTable(Layout.of(fields)), []
    features = np.column_stack([*map(murmur3, frame)]).view(table.layout.record)[:, 0]
    priors, started = model.priors(frame.width, frame.width), time.process_time()
    for start in range(0, len(frame), BATCH):
        batch = features[start : start + BATCH]
        times, sighted = np.zeros(len(batch), np.int64), np.ones(len(batch), np.bool_)
        rows = table.look_up(batch, times, sighted, texts=np.empty(len(batch), []))
        model.reserve(len(table.slot_of))
        steps = steps_of(np.arange(len(batch)), labels[start : start + BATCH].to_numpy())
        scores.append(model.test_then_train(rows, steps, priors, LOSS, keys=table.key_of)[:, 0])
    rate = len(frame) / (time.process_time() - started)
    return rate, log_loss(labels.to_numpy(), Link.LOGISTIC.predict(np.concatenate(scores)))


def vowpal_wabbit(text, count, bits):
    cache = text.with_suffix(f".{bits}.cache")
    vw = "vowpalwabbit", "--loss_function=logistic", "-b", bits, "-d", text, "--cache_file", cache
    if not cache.exists():
        timed(*vw)
    whole, idle = timed(*vw), timed(*vw, "--examples", 1)
    return count / (whole.cpu - idle.cpu), float(re.findall(r"e loss = ([\d.]+)", whole.output)[0])


def measure(folder, count):
    config = logs_in(folder, count, days=2)
    rows = joined_rows(config).collect()
    frame, labels, lines = rows.select(pl.exclude(NOT_FEATURES)), rows["clicked"], []
    few = frame[:TEXT_ROWS], labels[:TEXT_ROWS]
    for kind in (KalmanLR, KalmanFM):  # compiles
        from_text(kind(), frame[:100], labels[:100])
        from_hashes(kind(), frame[:100], labels[:100])
    river = river_rate(facto.FMClassifier(8, seed=0), config, 1500)
    for bits in (20, 27):
        vw, vw_loss = max(vowpal_wabbit(vw_text(config), len(rows), bits) for _ in ROUNDS)
        lines.append([f"Vowpal Wabbit LR, 2^{bits}", f"{vw:,.0f}", "", "", "", f"{vw_loss:.4f}"])
        for name, kind, peer in (("LR", KalmanLR, vw), ("FM", KalmanFM, river)):
            rate, loss = max(from_hashes(kind(2**bits), frame, labels) for _ in ROUNDS)
            rates = rate, max(from_text(kind(2**20), *few) for _ in ROUNDS)
            figures = [text for r in rates for text in (f"{r:,.0f}", f"{r / peer:,.1f}")]
            lines.append([f"bidloop {name}, 2^{bits}", *figures, f"{loss:.4f}"])
    lines.append(["River FM", f"{river:,.0f}", "", "", "", ""])
    print_table(["", "from hashes", "over peer", "from text", "over peer", "log loss"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=3_000_000)
    with logs_bench(parser) as (options, folder):
        measure(folder, options.impressions)


if __name__ == "__main__":
    main()
