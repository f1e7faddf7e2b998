"""The kernels alone, beside Vowpal Wabbit from its cache and River's FM, on the same rows.

Each scores a row and then learns it. Ours start from the features' hashes in memory, so they
include finding each slot's row of weights. Vowpal Wabbit's start-up is taken off. Of three
rounds the quickest counts, for it as for us.
"""

import argparse
import re
import time

import numpy as np
import polars as pl
from river import facto

from agents.joiner.text_hashes import murmur3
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
from online_models.estimators import steps_of
from online_models.kalman import Loss
from online_models.layout import Field, Layout, Source
from online_models.metrics import log_loss
from online_models.slot_table import SlotTable
from online_models.teacher import Link

BATCH = 16_384
ROUNDS = range(3)
LOSS = Loss(int(Link.LOGISTIC), 1.0, False)


def ours(model, codes, labels, bits):
    """Rows per CPU-second with and without the look-up, and the log loss."""
    width = codes.shape[1]
    size = (1 << bits) // width
    table = SlotTable(Layout.of([Field(str(n), Source.HASHED, size) for n in range(width)]))
    priors, scores, looking, learning = model.priors(width, width), [], 0.0, 0.0
    for start in range(0, len(codes), BATCH):
        batch, started = codes[start : start + BATCH], time.process_time()
        times, sighted = np.zeros(len(batch), np.int64), np.ones(len(batch), np.bool_)
        rows = table.look_up(batch, times, sighted, names=np.empty((len(batch), 0), "S1"))
        model.reserve(len(table.slot_of))
        found = time.process_time()
        steps = steps_of(np.arange(len(batch)), labels[start : start + BATCH])
        scores.append(model.run(rows, steps, priors, LOSS)[:, 0])
        looking, learning = looking + found - started, learning + time.process_time() - found
    loss = log_loss(labels, Link.LOGISTIC.predict(np.concatenate(scores)))
    return len(codes) / (looking + learning), len(codes) / learning, loss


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
    codes = np.column_stack([murmur3(column) for column in rows.select(pl.exclude(NOT_FEATURES))])
    labels, lines = rows["clicked"].to_numpy(), []
    for model in (KalmanLR(0), KalmanFM(0)):  # compiles
        ours(model, codes[:100], labels[:100], 20)
    river = river_rate(facto.FMClassifier(8, seed=0), config, 1500)
    for bits in (20, 27):
        vw, vw_loss = max(vowpal_wabbit(vw_text(config), len(rows), bits) for _ in ROUNDS)
        lines.append([f"Vowpal Wabbit LR, 2^{bits}", f"{vw:,.0f}", "", "", "", f"{vw_loss:.4f}"])
        for name, kind, peer in (("LR", KalmanLR, vw), ("FM", KalmanFM, river)):
            *rates, loss = max(ours(kind(0), codes, labels, bits) for _ in ROUNDS)
            figures = [text for r in rates for text in (f"{r:,.0f}", f"{r / peer:,.1f}")]
            lines.append([f"bidloop {name}, 2^{bits}", *figures, f"{loss:.4f}"])
    lines.append(["River FM", f"{river:,.0f}", "", "", "", ""])
    print_table(["", "rows per CPU-s", "over peer", "less look-up", "over peer", "log loss"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=3_000_000)
    with logs_bench(parser) as (options, folder):
        measure(folder, options.impressions)


if __name__ == "__main__":
    main()
