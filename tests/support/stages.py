"""The joiners and the learner, driven over a config's logs in any batches and partitions."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from agents.joiner.counts import Counts
from agents.joiner.stage import Joiner
from agents.learner.feedback import converters_of, is_scored
from agents.learner.stage import Learner
from bidloop.backtests import run_backtest
from bidloop.config import load_config
from bidloop_contract.store import Store
from online_models.shards.server import ParameterServer
from streams.files import open_logs
from streams.kafka.partitioning import partition_of


def variant(config, extra, name="variant"):
    """A config beside this one, with more tables."""
    path = config.with_name(f"{name}.toml")
    path.write_text(f"{config.read_text()}\n{extra}")
    return path


def backtest(config_path, out, cluster=None, progress=None):
    config = load_config(config_path)
    with tempfile.TemporaryDirectory() as scratch:
        logs = open_logs(config, Path(scratch), for_each=cluster.map if cluster else map)
        return run_backtest(config, logs, out, progress, report=False, cluster=cluster)


def read_logs(config_path):
    """The plan, and all events of each kind."""
    config = load_config(config_path)
    with tempfile.TemporaryDirectory() as scratch:
        logs = open_logs(config, Path(scratch))
        slices = list(logs)
    frames = {
        kind: pl.concat([s.frames[kind] for s in slices if kind in s.frames], how="diagonal")
        for kind in config.kinds()
    }
    return config.plan(timed=logs.timed), frames


@dataclass
class Run:
    learner: Learner
    counts: Counts = field(default_factory=Counts)
    predictions: list = field(default_factory=list)
    snapshots: list = field(default_factory=list)


def drive(plan, frames, *, partitions=1, batches=1, restarts=0.0, seed=0, prepare=None):
    """Each joiner moves at its own pace, and batches are split and sent twice."""
    rng = np.random.default_rng(seed)
    first = min(frame["received"].min() for frame in frames.values())
    last = max(frame["received"].max() for frame in frames.values())
    run = Run(Learner(plan, partitions, servers=(servers := ParameterServer())))
    if plan.model.delay == "oracle":
        run.learner.converters = _look_ahead(plan, frames, last)
    if prepare:
        prepare(run.learner)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stores = [stack.enter_context(Store(folder / str(p))) for p in range(partitions)]
        joiners = [Joiner(plan.joining, store, p) for p, store in enumerate(stores)]
        shares = [
            {kind: f.filter(partition_of(f["id"], partitions) == p) for kind, f in frames.items()}
            for p in range(partitions)
        ]
        marks = [
            [first - 1, *np.sort(rng.integers(first, last, batches - 1)), last] for _ in stores
        ]
        for batch in range(batches):
            for joiner, share, times in zip(joiners, shares, marks, strict=True):
                due = pl.col("received").is_between(times[batch], times[batch + 1], closed="right")
                for kind, frame in share.items():
                    joiner.push(kind, frame.filter(due))
                    joiner.set_watermark(kind, times[batch + 1])
                for piece in joiner.advance().split(5000) * 2:
                    run.learner.push(piece)
            _learn(run)
            if rng.random() < restarts:
                run.learner = Learner.from_bytes(
                    plan, run.learner.to_bytes(), (), servers, own=True
                )
        run.counts = sum((joiner.counts for joiner in joiners), Counts())
    run.predictions = np.concatenate(run.predictions)
    return run


def _look_ahead(plan, frames, last):
    with tempfile.TemporaryDirectory() as folder, Store(folder) as store:
        joiner = Joiner(plan.joining, store)
        for kind, frame in frames.items():
            joiner.push(kind, frame)
            joiner.set_watermark(kind, last)
        return converters_of([joiner.advance()])


def _learn(run):
    for step in run.learner.advance():
        if step.work:
            made = step.work.predictions
            entries = np.empty(
                len(made), [("scored_at", "i8"), ("predictions", "f4", made.shape[1:])]
            )
            entries["scored_at"] = step.work.rows.due[is_scored(step.work.rows)]
            entries["predictions"] = made
            run.predictions.append(entries)
        if step.snapshot:
            run.snapshots.append(step.snapshot)
