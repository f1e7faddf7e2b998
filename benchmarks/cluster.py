"""Many values, and more than one process. All logs are made up.

`values` learns fields of ids in a whole backtest, on `--workers` or in one process.
`noise` adds a field of a million values without effect to the retail market.
`trainers` and `stages` take that market as it is.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from agents.cluster import DaskCluster
from agents.joiner.stage import scratch_joiner
from agents.learner.servers import ParameterServers
from agents.learner.stage import Learner
from agents.learner.steps import Gathering
from agents.recorder.serving import Serving
from benchmarks.backtests import backtest, logs_bench, logs_in, start_up
from bidloop.backtests.recording import PredictionsFile, Recording
from bidloop.backtests.versions import Versions
from bidloop.bidder import Model
from bidloop.config import load_config
from bidloop.simulator import simulate
from bidloop_contract.store import Store
from state.checkpoints import Checkpoints
from streams.files import open_logs
from streams.hashing import murmur3
from tests.support.many_values import many_values
from tests.support.stages import variant

ID_FIELDS, SLOTS = [f"id{number}" for number in range(20)], 50_000_000


def logs_of_ids(folder, values):
    """Returns the config, and how many of the ids have a slot to themselves or are its first."""
    rows = int(-SLOTS * np.log1p(-values / len(ID_FIELDS) / SLOTS) * 1.002)
    config, _ = many_values(folder, rows, sites=20_000, devices=10, days=rows / 750_000, files=1)
    ids = {name: pl.col("id") + name[2:].rjust(2, "0") for name in ID_FIELDS}
    for number, part in enumerate(
        pl.read_parquet(first := folder / "impressions-0.parquet").iter_slices(rows // 8 + 1)
    ):
        part.with_columns(**ids).write_parquet(first.with_stem(f"impressions-{number}"))
    columns = (pl.read_parquet(folder / "impressions-*", columns=[n])[n] for n in ID_FIELDS)
    distinct = sum(pl.Series(murmur3(column) % SLOTS).n_unique() for column in columns)
    sizes = ", ".join(f"{name} = {SLOTS}" for name in ID_FIELDS)
    text = config.read_text().replace('"device"]', f'"device", {json.dumps(ID_FIELDS)[1:]}')
    config.write_text(
        f"{text}[features]\nsizes = {{ {sizes} }}\ncapacity = {2 * values}\n"
        '[publish]\nevery = "1d"\n'
    )
    return config, rows, distinct


def values(folder, options):
    config, rows, distinct = logs_of_ids(folder, options.values)
    out, started, peaks = folder / "out", time.perf_counter(), Counter()
    command = [sys.executable, "-m", "bidloop", "backtest", config, "--out", out]
    with psutil.Popen(command + ["--workers", str(options.workers)] * bool(options.workers)) as run:
        while run.poll() is None:
            with suppress(psutil.Error):
                for own in (run, *run.children(recursive=True)):
                    used = own.memory_info()
                    peaks[own.pid] = np.maximum(peaks[own.pid], [used.rss, used.rss - used.shared])
            time.sleep(0.1)
    seconds, summary = time.perf_counter() - started, json.loads((out / "summary.json").read_text())
    stored = sum(file.stat().st_size for file in out.glob("state/weights/files/*"))
    print(f"{distinct:,} values in {rows:,} rows: {seconds:.0f} s, {summary['values']}")
    print(f"{rows / seconds:,.0f} rows and {distinct / seconds:,.0f} new values a second")
    print(
        f"{stored / distinct:.0f} bytes a value. Peak GB (less mapped files), the learner's first:",
        end=" ",
    )
    print(*(f"{rss / 1e9:.2f} ({own / 1e9:.2f})" for rss, own in peaks.values() if rss > 1e8))
    version = summary["versions"][-1]
    model = Model.load(out / "models" / str(version["version"]))
    shown = pl.read_parquet(folder / "impressions-7.parquet").tail(20_000)
    asked = shown.select("campaign", "site", "device", pl.col("time").dt.epoch("s"))
    served = model.score(asked.with_columns(pl.lit("new").alias(n) for n in ID_FIELDS).to_dicts())
    ratio = served["p_click"].mean() / shown["truth"].mean()
    print(f"The last version: {version['size']}. Served over true: {ratio:.3f}")
    with ExitStack() as stack:
        cluster = options.workers and stack.enter_context(DaskCluster(workers=options.workers))
        files, data = Checkpoints(str(out / "state"), "weights"), out / "state" / "learner.bin"
        plan, started = load_config(config).plan(), time.perf_counter()
        servers = ParameterServers(files, cluster or None)
        learner = Learner.from_bytes(plan, data.read_bytes(), (), servers)
        restored = time.perf_counter()
        files.save({"learner.bin": learner.to_bytes()}, (0,), {}, learner.runs())
        saving = time.perf_counter() - restored
        print(f"Restore: {restored - started:.1f} s. Checkpoint: {saving:.1f} s")


def click_losses(folder):
    """Expected under the true rates, in the second half: the online and the served model's."""
    made = pl.read_parquet(folder / "out" / "predictions.parquet")
    rows = pl.read_parquet(folder / "truth.parquet").join(made.tail(len(made) // 2), "id")
    true, predicted = pl.col("p_click"), pl.col("p_click_right", "served_p_click").cast(pl.Float64)
    losses = -(predicted.log() * true + (1 - predicted).log() * (1 - true))
    return rows.select(losses.mean()).row(0)


def noise(folder, options):
    config = simulate("retail", folder, impressions=1_500_000, days=3, seed=1, format="parquet")
    shown = pl.read_parquet(folder / "impressions.parquet")
    shown = shown.with_columns(noise=(pl.col("id").hash(1) % 2_000_000).cast(pl.String))
    shown.write_parquet(folder / "impressions.parquet")
    config.write_text(config.read_text().replace("features = [", 'features = ["noise", ', 1))
    text = config.read_text().partition("[features]\n")
    config.write_text(f"{text[0]}[features]\nsizes = {{ noise = {2**26} }}\n{text[2]}")
    print(f"{shown['noise'].n_unique():,} values of noise")
    for tables in (
        "",
        '[net]\nslimming = 0\n[publish]\nmax_size = "1GB"',
        '[publish]\nevery = "30m"',
    ):
        backtest(variant(config, tables))
        size = json.loads((folder / "out" / "summary.json").read_text())["versions"][-1]["size"]
        online, served = click_losses(folder)
        print(f"{tables!r}: {size}. Served against online: {served / online - 1:+.3%}", flush=True)


def trainers(folder, options):
    config, runs = logs_in(folder, options.impressions, 0.25), {}
    start_up(folder)
    for count in (1, 4, 16):
        timing = backtest(variant(config, f"[cluster]\ntrainers = {count}"))
        runs[count] = click_losses(config.parent)[0], timing.clock, timing.cpu
        loss, clock, cpu = np.divide(runs[count], runs[1])
        print(f"| {count} | {loss - 1:+.2%} | {clock:.2f} | {cpu:.2f} |")


def stages(folder, options):
    """One after the other in one thread, as the backtest would run them."""
    config, spent = load_config(logs_in(folder, options.impressions, 0.25, "2h")), Counter()
    start_up(folder, "2h")

    @contextmanager
    def stage(name):
        started = time.process_time()
        yield
        spent[name] += time.process_time() - started

    plan, serving = config.plan(), Serving()
    with ExitStack() as stack:
        out = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        joiner = stack.enter_context(scratch_joiner(plan.joining, keep_ids=True))
        store = stack.enter_context(Store(out / "log", journaled=False))
        recording = Recording(plan, out, store, serving, PredictionsFile(out).write)
        gathering, versions = Gathering(recording.record), Versions(plan, out, serving.add)
        learner = Learner(plan, 1)
        with stage("read"):
            pieces = list(open_logs(config, out))
        for piece in pieces:
            with stage("join"):
                batch = joiner.take(piece)
            with stage("learn"):
                learner.push(batch)
                steps = list(learner.advance())
            for step in steps:
                with stage("record"):
                    step.work and gathering.add(step.work)
                with stage("publish"):
                    step.snapshot and versions.consider(step.snapshot, learner.clock)
    shares = {name: seconds / spent.total() for name, seconds in spent.items()}
    serial = shares["learn"] + shares["publish"]
    print(*(f"{name} {share:.0%}," for name, share in shares.items()), end=" ")
    print(f"of {spent.total() / options.impressions * 1e6:.1f} µs an impression")
    for cores in (16, 128):  # the workers run beside the learner
        print(f"{cores} cores: {1 / max(serial, (1 - serial) / (cores - 1)):.1f} times as fast")


def main() -> None:
    parts = {part.__name__: part for part in (values, noise, trainers, stages)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--values", type=int, default=10_000_000)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--impressions", type=int, default=1_500_000)
    with logs_bench(parser) as (options, folder):
        parts[options.part](folder, options)


if __name__ == "__main__":
    main()
