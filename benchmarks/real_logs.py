"""Log loss on public logs with default settings, beside the peers that a good team would run.

The rows after the first conversion window are cut in two. The peers' settings are chosen on the
first half, as bidloop's defaults were, and the second half judges. Intervals are 95%, paired, over
20 stretches of it. `pairs` is a made-up log with an effect between two large fields.
"""

import argparse
import tempfile
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import bidloop
from benchmarks.market import interval
from benchmarks.peers.boosting import Boosting
from benchmarks.peers.rows import Rows
from benchmarks.peers.wabbit import best_of
from bidloop_contract.durations import DAY
from online_models.metrics import log_losses
from tests.support.examples import example_config
from tests.support.pairs import pair_config, pair_rows

DELAYED, INSTANT = ("criteo-search", "ga4", "airbnb"), ("criteo", "talkingdata", "pairs")
BASELINES = ("oracle", "mature", "fnw", "es-dfm", "naive")
STRETCHES = 20


class Log:
    def __init__(self, name, data, folder):
        self.name, self._folder = name, folder
        if name == "pairs":
            self._config = pair_config(pair_rows(200_000, strength=1.5, seed=1), folder)
        else:
            self._config = example_config(name, data, folder)
        self.rows = rows = Rows.of(self._config, instant=name in INSTANT)
        self.start = int(rows.time[0] + rows.window) // DAY * DAY + 2 * DAY if rows.window else 0
        self.first, self.judged = np.array_split(np.flatnonzero(rows.time >= self.start), 2)

    def kept(self, name, make):
        """Predictions by what made them. A run that has been made is not made again."""
        if not (file := self._folder / f"{self.name}-{name}.parquet").exists():
            pl.DataFrame(make()).write_parquet(file)
        return {own.name: own.to_numpy() for own in pl.read_parquet(file)}

    def peers(self):
        rows, made = self.rows, {}
        boosting = Boosting(rows, self.first)
        if rows.window:
            made["LightGBM, daily"] = boosting.predict(self.start, DAY, corrected=False)
            made["LightGBM, daily, corrected"] = boosting.predict(self.start, DAY, corrected=True)
        else:
            start = int(rows.time[self.judged[0]])
            every = int(rows.time[-1] - start) // STRETCHES + 1
            made["LightGBM"] = boosting.predict(start, every, corrected=False)
        for name, extra in (("Vowpal Wabbit", ""), ("Vowpal Wabbit, all pairs", "-q ff")):
            # Without delays it is quick, so it even gets its settings in hindsight.
            settings, own = best_of(rows, self.first if rows.window else self.judged, extra)
            made[f"{name} ({settings})"] = own
        return made

    def ours(self):
        runs = {"": {}}
        if self.name != "criteo":  # a log without time has no version until its end
            silent = dict.fromkeys(["click_weight", "conversion_weight", "value_weight"], 0)
            runs[", without the net"] = {"net": silent}
        if self.name == "pairs":
            runs[", cross named"] = {"features": {"crosses": [["viewer", "item"]]}}
            runs[", no search"] = {"features": {"found_crosses": 0}}
        for delay in BASELINES if self.rows.window else ():
            runs[f", {delay}"] = {"model": {"delay": delay}, "publish": {"every": "never"}}
        if self.name == "talkingdata":
            runs = {name: tables | {"model": {"delay": "oracle"}} for name, tables in runs.items()}
        return runs

    def predict(self, name, tables):
        online, served = self._backtest(tables)
        made = {} if name and served.count() else {f"bidloop online{name}": online}
        return made | (
            {f"bidloop served{name}": served.fill_null(online)} if served.count() else {}
        )

    def _backtest(self, tables):
        config = tomllib.loads(self._config.read_text())
        for table in filter(lambda own: "files" in own, config.values()):
            table["files"] = [str(self._folder / name) for name in table["files"]]
        config.pop("publish", None)
        made = bidloop.backtest(config | tables).predictions
        made = self.rows.ids.to_frame("id").join(made, "id", "left", maintain_order="left")
        head = "p_click" if "impressions" in config else "p_conversion"
        return made[head], made[f"served_{head}"]


def show(log, made, peers):
    labels = log.rows.labels
    losses = {name: log_losses(labels, own) for name, own in made.items()}
    best = min(peers, key=lambda name: losses[name][log.judged].mean())
    print(f"\n{log.name}: {len(log.judged):,} rows judged, {labels[log.judged].sum():,} positive")
    print("| | Log loss | Against the best peer | Predicted over actual | First half |")
    for name, own in losses.items():
        parts = np.array_split((own - losses[best])[log.judged], STRETCHES)
        gaps = np.array([part.mean() for part in parts]) / losses[best][log.judged].mean()
        ratio = made[name][log.judged].sum() / labels[log.judged].sum()
        cells = f"{own[log.judged].mean():.5f}", interval(gaps, "+.2%"), f"{ratio:.3f}"
        print(f"| {name} | {' | '.join(cells)} | {own[log.first].mean():.5f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with a folder for each public log")
    parser.add_argument("logs", nargs="*", default=[*DELAYED, *INSTANT])
    parser.add_argument("--keep", type=Path, help="a folder for predictions, to stop and go on")
    options = parser.parse_args()
    for name in options.logs:
        with tempfile.TemporaryDirectory() as scratch:
            log = Log(name, options.data.resolve(), (options.keep or Path(scratch)).resolve())
            peers = log.kept("peers", log.peers)
            made = dict(peers)
            for run, tables in log.ours().items():
                made |= log.kept(f"bidloop{run}", partial(log.predict, run, tables))
            show(log, made, peers)


if __name__ == "__main__":
    main()
