"""The served model against the online ones, and the gate's rates, on simulated markets.

Log losses are expected ones, under the simulator's true probabilities, so labels add no noise.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import polars as pl

from agents.learner.snapshots import Snapshot
from agents.publisher.stage import PublishDecision, Publisher
from bidloop.backtests import run_backtest
from bidloop.cli.console import print_table
from bidloop.config import load_config
from bidloop.simulator import HELD_OUT, START, simulate
from bidloop_contract.arrays import Array
from bidloop_contract.durations import DAY
from online_models.distillation.distiller import Distiller
from online_models.distillation.student import Student
from online_models.teacher import HEADS
from streams.files import open_logs

INTERACTIONS = ("additive", "two-way", "three-way")
FULL_WINDOW = pl.col("time").dt.epoch("us") > START + 7.25 * DAY


@dataclass(frozen=True)
class Run:
    rows: pl.DataFrame
    records: list[dict[str, Any]]

    def log_loss(self, column: str, rows: pl.Expr) -> float:
        """A conversion's counts by the chance of its click."""
        head = column.removeprefix("served_")
        p, truth = pl.col(column).cast(pl.Float64), pl.col(f"true_{head}")
        weight = pl.col("true_p_click") if head == "p_conversion" else pl.lit(1)
        losses = -weight * (truth * p.log() + (1 - truth) * (1 - p).log())
        return float(self.rows.filter(rows).select(losses.sum()).item())

    def served_change(self, head: str, rows: pl.Expr) -> str:
        return f"{self.log_loss(f'served_{head}', rows) / self.log_loss(head, rows) - 1:+.2%}"

    def ratio(self, prefix: str, *heads: str) -> float:
        """Predicted over true, per click, once a whole conversion window has closed."""

        def total(start: str) -> float:
            product = pl.col("true_p_click").cast(pl.Float64)
            for head in heads:
                product *= pl.col(start + head)
            return float(self.rows.filter(FULL_WINDOW).select(product.sum()).item())

        return total(prefix) / total("true_")


class Market:
    def __init__(self, world: str, folder: Path, impressions: int, days: float, seed: int) -> None:
        self._config = simulate(
            world, folder, impressions=impressions, days=days, seed=seed, format="parquet"
        )
        self._folder, self._tables = folder, self._config.read_text()

    def run(self, tables: str = "", features: str = "") -> Run:
        own = self._tables.replace("[features]", f"[features]\n{features}")
        self._config.write_text(f"{own}\n{tables}\n")
        config, out = load_config(self._config), self._folder / "out"
        with tempfile.TemporaryDirectory() as scratch:
            summary = run_backtest(config, open_logs(config, Path(scratch)), out, report=False)
        truth = pl.read_parquet(self._folder / "truth.parquet")
        truth = truth.select("id", *(pl.col(head).alias(f"true_{head}") for head in HEADS))
        rows = pl.read_parquet(out / "predictions.parquet").join(truth, on="id")
        return Run(rows.drop("id"), summary["versions"])


def quality(market: Market, world: str) -> None:
    fm, served = market.run(), pl.col("served_p_click").is_not_null()
    held = [record for record in fm.records if not record["published"]]
    conversions, revenue = HEADS[1:2], HEADS[1:]
    figures = {"Served against FM, clicks": fm.served_change("p_click", served)}
    if fm.rows.filter(FULL_WINDOW).height:
        figures |= {
            "The same, after the first window": fm.served_change("p_click", FULL_WINDOW),
            "Served against FM, conversions": fm.served_change("p_conversion", FULL_WINDOW),
            "Conversions over true, online": f"{fm.ratio('', *conversions):.3f}",
            "Conversions over true, served": f"{fm.ratio('served_', *conversions):.3f}",
            "Revenue over true, online": f"{fm.ratio('', *revenue):.3f}",
            "Revenue over true, served": f"{fm.ratio('served_', *revenue):.3f}",
        }
    figures["Held"] = f"{len(held)} of {len(fm.records)}"
    if world in INTERACTIONS:
        figures |= _without_found_crosses(market, fm)
    print_table(["Simulated", world], list(figures.items()))
    for record in held:
        print(f"Held at {record['time']}: {record['reason']}")


def _without_found_crosses(market: Market, default: Run) -> dict[str, str]:
    """Found crosses would do most of what the FM's factors and the net are there for."""
    off, served = "found_crosses = 0", pl.col("served_p_click").is_not_null()
    fm = market.run(features=off)
    lr = market.run('[model]\nkind = "lr"\n[publish]\nevery = "never"', off)
    with_fm, with_lr = (run.log_loss("p_click", pl.lit(value=True)) for run in (fm, lr))
    cost = fm.log_loss("served_p_click", served) / default.log_loss("served_p_click", served)
    return {
        "No found crosses: FM against LR, clicks": f"{with_fm / with_lr - 1:+.2%}",
        "No found crosses: served against FM": fm.served_change("p_click", served),
        "No found crosses: served against the default's": f"{cost - 1:+.2%}",
    }


def slimming(market: Market, world: str) -> None:
    slim, full = market.run(), market.run("[net]\nslimming = 0")
    rows = [["Last version, bytes", *(f"{_last_size(run):,}" for run in (full, slim))]]
    for head in HEADS[:2]:
        served = f"served_{head}", pl.col(f"served_{head}").is_not_null()
        cost = slim.log_loss(*served) / full.log_loss(*served) - 1
        rows.append([f"Log loss, {head}", "", f"{cost:+.3%}"])
    print_table([f"Simulated: {world}", "Whole", "Slimmed"], rows)


def _last_size(run: Run) -> int:
    return int([record for record in run.records if record["published"]][-1]["size"]["bytes"])


def _scaled(by: float, weights: Array, slots: Array, snapshot: Snapshot) -> Array:
    """Every row has one campaign."""
    return weights + np.log(by) * snapshot.teacher.layout.fields[0].holds(slots)


def _one_campaign_tripled(weights: Array, slots: Array, snapshot: Snapshot) -> Array:
    largest = np.bincount(snapshot.traffic.slots[-2000:, 0]).argmax()
    return weights + np.log(3) * (slots == largest)


PLANTS: dict[str, tuple[str, Callable[[Array, Array, Snapshot], Array]]] = {
    "Nothing planted": ("p_click", partial(_scaled, 1)),
    "Clicks 1.3 times too high": ("p_click", partial(_scaled, 1.3)),
    "Clicks halved": ("p_click", partial(_scaled, 0.5)),
    "Click weights doubled": ("p_click", lambda weights, *_: 2 * weights),
    "The largest campaign's clicks tripled": ("p_click", _one_campaign_tripled),
    "Conversions doubled": ("p_conversion", partial(_scaled, 2)),
}


def gate(market: Market, world: str, trials: int = 6) -> None:
    """At some cuts, a copy of the publisher is given a spoiled candidate."""
    held: dict[str, list[tuple[bool, bool]]] = defaultdict(list)
    consider, distil = Publisher.consider, Distiller.distil

    def with_trials(publisher: Publisher, snapshot: Snapshot) -> PublishDecision:
        tried = len(held[next(iter(PLANTS))])
        if snapshot.cause == "schedule" and snapshot.time > START + DAY // 2 and tried < trials:
            copy = partial(Publisher.from_bytes, publisher.plan, publisher.to_bytes())
            for name, (head, spoil) in PLANTS.items():
                with patch.object(Distiller, "distil", _spoiling(distil, head, spoil, snapshot)):
                    after = consider(copy(), snapshot)
                before = consider(copy(), _spoiled(snapshot, head, spoil))
                held[name].append((after.version is None, before.version is None))
        return consider(publisher, snapshot)

    with patch.object(Publisher, "consider", with_trials):
        records = market.run().records
    clicks, orders = (
        np.median([r["heads"].get(head, {}).get("positives", 0) for r in records])
        for head in HEADS[:2]
    )
    print(f"Simulated: {world}. A gate sees about {clicks:.0f} clicks and {orders:.0f} orders.")
    rows = [[n, *(f"{sum(c)} of {len(c)}" for c in zip(*held[n], strict=True))] for n in PLANTS]
    print_table(["Held", "Planted after distilling", "Planted in the online models"], rows)
    print(f"Sound candidates held: {sum(not r['published'] for r in records)} of {len(records)}")


def _spoiled(snapshot: Snapshot, head: str, spoil: Callable[..., Array]) -> Snapshot:
    teacher, scorer = snapshot.teacher, snapshot.teacher.heads[head]
    weights = spoil(scorer.weights, teacher.slots, snapshot).astype(np.float32)
    heads = {**teacher.heads, head: replace(scorer, weights=weights)}
    return replace(snapshot, teacher=replace(teacher, heads=heads))


def _spoiling(distil: Any, head: str, spoil: Callable[..., Array], snapshot: Snapshot) -> Any:
    def spoiled(*arguments: Any) -> Student:
        student: Student = distil(*arguments)
        weights = student.weights[:, list(student.links).index(head)]
        weights[:] = spoil(weights, student.slots, snapshot)
        return student

    return spoiled


def main() -> None:
    parts = {"quality": quality, "gate": gate, "slimming": slimming}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("worlds", nargs="*", default=[*INTERACTIONS, *HELD_OUT])
    parser.add_argument("--impressions", type=int, default=1_000_000)
    parser.add_argument("--days", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for world in options.worlds:
        with tempfile.TemporaryDirectory() as folder:
            market = Market(world, Path(folder), options.impressions, options.days, options.seed)
            parts[options.part](market, world)


if __name__ == "__main__":
    main()
