"""Vowpal Wabbit, which scores each row as it comes and learns each label when it is known."""

import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import vowpalwabbit

from online_models.metrics import log_loss

SETTINGS = [
    "",
    *(f"-l {rate}" for rate in (0.02, 0.05, 0.1, 0.2, 1, 2, 4)),
    *(f"--adaptive -l {rate}" for rate in (0.05, 0.1, 0.5, 2)),
    *(f"--ftrl --ftrl_alpha {alpha}" for alpha in (0.01, 0.02, 0.05, 0.1, 0.5, 1, 2)),
    "--coin",
]
_BUCKETINGS = (lambda n: n.log() ** 2, lambda n: 2 + n.log(2))
"""The two usual ones for numbers: the square of the logarithm, and octaves."""


def best_of(rows, chosen_on, extra=""):
    """The settings that do best on these rows, and their predictions for all.

    The spelling of the features and the way to learn late labels are chosen first, under FTRL.
    """

    def loss(made):
        return log_loss(rows.labels[chosen_on], made[chosen_on])

    forms = product(_spellings(rows), {False, rows.window > 0})
    form = min(forms, key=lambda own: loss(*_predict(rows, *own, ["--ftrl --ftrl_alpha 0.1"])))
    made = _predict(rows, *form, [f"{settings} {extra}" for settings in SETTINGS])
    best = np.argmin([loss(own) for own in made])
    return SETTINGS[best] + ", fake negatives" * form[1], made[best]


def _predict(rows, spelled, repeats, all_settings):
    made = []
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "rows.vw"), Path(scratch, "scores")
        asked = _write(rows, spelled, repeats, data)
        for settings in all_settings:
            words = f"--loss_function=logistic -b22 --quiet {settings}".split()
            vowpalwabbit.Workspace(arg_list=["-d", str(data), "-p", str(out), *words]).finish()
            odds = np.exp(np.loadtxt(out)[asked])
            made.append(np.minimum(odds, 0.99) if repeats else odds / (1 + odds))
    return made


def _spellings(rows):
    calendar = {"hour", "weekday"} & {*rows.texts.columns}
    tables = [rows.texts, rows.texts.drop(calendar)] if calendar else [rows.texts]
    for texts, bucket in product(tables, _BUCKETINGS[: 1 + (rows.numbers.width > 1)]):
        numbers = rows.numbers.select(
            pl.when(n > 2).then(bucket(n)).otherwise(n).fill_nan(None).cast(pl.Int64).alias(name)
            for name in rows.numbers.columns
            for n in [pl.col(name)]
        )
        cells = [own.cast(pl.String).fill_null("").rank("dense") for own in (*texts, *numbers)]
        words = (pl.format(f"c{at}_{{}}", own) for at, own in enumerate(cells))
        yield pl.select(pl.concat_str(*words, separator=" ")).to_series()


def _write(rows, spelled, repeats, path):
    """Returns the lines that score. A label waits for its window, unless it `repeats`: then each
    click is a negative at once and comes again when it converts, so the odds are the chance."""
    each, positives = np.arange(len(spelled)), np.flatnonzero(rows.labels)
    if repeats:
        picks, waits = np.append(each, positives), np.append(0 * each, rows.delay[positives])
        labels = np.repeat(["-1", "1"], [len(each), len(positives)])
    else:
        picks, waits, labels = each, rows.window, np.where(rows.labels, "1", "-1")
    due = np.append(rows.time, rows.time[picks] + waits)
    order = np.argsort(due, kind="stable")
    lines = (
        pl.Series(np.append([""] * len(each), labels)) + " |f " + spelled[np.append(each, picks)]
    )
    path.write_text("\n".join(lines[order]) + "\n")
    return np.argsort(order)[: len(each)]
