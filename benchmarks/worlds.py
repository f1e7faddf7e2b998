"""Conversion models on a simulated world: the logs are joined once, and learned many times."""

import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from agents.joiner.stage import scratch_joiner
from agents.learner.feedback import converters_of, is_scored
from agents.learner.stage import Learner
from bidloop.config import parse_config
from bidloop.simulator import START, World, simulate
from bidloop_contract.durations import DAY
from streams.files import open_logs


@dataclass(frozen=True)
class Logs:
    config: Path
    truth: pl.DataFrame
    """Of the clicks, with `day` since the log began and the campaign's `age` in days."""


def clicked_logs(world: World, folder: Path, conversions: int, days: int, seed: int) -> Logs:
    """Logs with about so many conversions. Impressions that nobody clicked teach the conversion
    models nothing, and are left out to save time."""
    impressions = int(conversions / world.click_rate / world.conversion_rate)
    config = simulate(
        world, folder, impressions=impressions, days=days, seed=seed, format="parquet"
    )
    clicked = pl.scan_parquet(folder / "clicks.parquet").select("id")
    shown = pl.scan_parquet(folder / "impressions.parquet")
    kept = shown.join(clicked, on="id", how="semi", maintain_order="left").collect()
    kept.write_parquet(folder / "impressions.parquet")
    time, launched = (pl.col(name).dt.epoch("us") for name in ("time", "launched"))
    truth = pl.scan_parquet(folder / "truth.parquet").filter("clicked")
    days_in = {"day": (time - START) / DAY, "age": (time - launched) / DAY}
    return Logs(config, truth.with_columns(**days_in).collect())


class Joined:
    """`tables` replace keys of the simulator's config, such as features={"hierarchy": []}."""

    def __init__(self, logs: Logs, **tables: dict) -> None:
        self._logs = logs
        self._tables = tomllib.loads(logs.config.read_text()) | {"publish": {"every": "never"}}
        for name, keys in tables.items():
            self._tables[name] = self._tables.get(name, {}) | keys
        config = self._config({})
        plan = config.plan()
        with (
            tempfile.TemporaryDirectory() as scratch,
            scratch_joiner(plan.joining, keep_ids=True) as joiner,
        ):
            self._batches = list(map(joiner.take, open_logs(config, Path(scratch))))

    def predict(self, **model: object) -> pl.DataFrame:
        """The truth, beside the `p` and `worth` predicted with these [model] settings."""
        learner = Learner(self._config(model).plan(), partitions=1)
        if model.get("delay") == "oracle":
            learner.converters = converters_of(self._batches)
        ids, made = [], []
        for batch in self._batches:
            learner.push(batch)
            for work in (step.work for step in learner.advance() if step.work):
                ids.append(work.rows.id[is_scored(work.rows)])
                made.append(work.predictions[:, 1:3])
        p, worth = np.concatenate(made).astype(np.float64).T
        predicted = pl.DataFrame({"id": np.concatenate(ids).astype(str), "p": p, "worth": worth})
        return self._logs.truth.join(predicted, on="id")

    def _config(self, model: dict):
        return parse_config(self._tables | {"model": model}, folder=self._logs.config.parent)


def log_loss(rows: pl.DataFrame, predicted: str = "p") -> float:
    """Its expectation under the true rates, which is less noisy than that of the labels."""
    true, p = rows["p_conversion"].to_numpy(), rows[predicted].to_numpy().clip(1e-9, 1 - 1e-9)
    return float(-(true * np.log(p) + (1 - true) * np.log1p(-p)).mean())


def conversions_ratio(rows: pl.DataFrame) -> float:
    return rows["p"].sum() / rows["p_conversion"].sum()


def revenue_ratio(rows: pl.DataFrame) -> float:
    return (rows["p"] * rows["worth"]).sum() / (rows["p_conversion"] * rows["value"]).sum()
