"""Log loss on public logs with default settings, beside the best of many for Vowpal Wabbit.

Every learner scores a row and then learns its label at once.
"""

import argparse
import math
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import vowpalwabbit
from river import linear_model

from bidloop.cli.console import print_table
from online_models.metrics import log_loss
from tests.support.examples import example_config
from tests.support.stages import backtest

VW_SETTINGS = [
    "",
    *(f"-l {rate}" for rate in (0.02, 0.05, 0.1, 0.2, 1, 2, 4)),
    *(f"--adaptive -l {rate}" for rate in (0.05, 0.1, 0.5, 2)),
    *(f"--ftrl --ftrl_alpha {alpha}" for alpha in (0.02, 0.05, 0.1, 0.5, 1, 2)),
    "--coin",
]

Rows = list[list[str]]


def criteo(data: Path) -> tuple[list[Rows], np.ndarray]:
    """Numbers in two usual bucketings: the square of the logarithm, and octaves."""
    lines = [line.split("\t") for line in (data / "criteo/sample.train").read_text().splitlines()]
    spellings = []
    for bucket in (lambda n: int(math.log(n) ** 2), lambda n: 2 + int(math.log2(n))):
        spellings.append(
            [
                [
                    f"c{at}_{bucket(int(cell)) if at <= 13 and cell and int(cell) > 2 else cell}"
                    for at, cell in enumerate(line[1:], 1)
                ]
                for line in lines
            ]
        )
    return spellings, np.array([line[0] == "1" for line in lines])


def talkingdata(data: Path) -> tuple[list[Rows], np.ndarray]:
    """With and without the hour and the weekday."""
    clicks = pl.read_csv(data / "talkingdata/train_sample.csv", try_parse_dates=True)
    time = pl.col("click_time")
    clicks = clicks.sort(time, maintain_order=True)
    clicks = clicks.with_columns(hour=time.dt.hour(), weekday=time.dt.weekday())
    names = ["app", "device", "os", "channel", "hour", "weekday"]
    rows = [[f"{name}_{row[name]}" for name in names] for row in clicks.iter_rows(named=True)]
    return [[row[:4] for row in rows], rows], clicks["is_attributed"].to_numpy() == 1


def vw_loss(rows: Rows, labels: np.ndarray, settings: str, folder: Path) -> float:
    lines = (f"{1 if y else -1} | {' '.join(row)}\n" for row, y in zip(rows, labels, strict=True))
    (folder / "rows.vw").write_text("".join(lines))
    common = ["-d", str(folder / "rows.vw"), "--loss_function=logistic", "-b22", "--quiet"]
    with vowpalwabbit.Workspace(arg_list=common + settings.split()) as learner:
        return learner.get_sum_loss() / learner.get_weighted_examples()


def river_loss(rows: Rows, labels: np.ndarray) -> float:
    model, predicted = linear_model.LogisticRegression(), []
    for x, y in zip((dict.fromkeys(row, 1) for row in rows), labels.tolist(), strict=True):
        predicted.append(model.predict_proba_one(x)[True])
        model.learn_one(x, y)
    return log_loss(labels, predicted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds criteo/ and talkingdata/")
    data, table = parser.parse_args().data.resolve(), []
    logs = {
        "criteo": (criteo, "p_click", "buckets"),
        "talkingdata": (talkingdata, "p_conversion", "oracle"),
    }
    for name, (read, column, delay) in logs.items():
        spellings, labels = read(data)
        losses = []
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for kind in ("fm", "lr"):
                tables = f'[model]\nkind = "{kind}"\ndelay = "{delay}"\n[publish]\nevery = "never"'
                backtest(example_config(name, data, folder, tables), folder / "out")
                predicted = pl.read_parquet(folder / "out" / "predictions.parquet")[column]
                losses.append(log_loss(labels, predicted.to_numpy()))
            tried = [(vw_loss(r, labels, s, folder), s) for r, s in product(spellings, VW_SETTINGS)]
        losses += [min(tried)[0], min(loss for loss, settings in tried if not settings)]
        losses.append(min(river_loss(rows, labels) for rows in spellings))
        table.append([name, min(tried)[1], *(f"{loss:.5f}" for loss in losses)])
    header = ["log", f"VW's best of {len(tried)}", "FM", "LR", "VW best", "VW default", "River LR"]
    print_table(header, table, left=2)


if __name__ == "__main__":
    main()
