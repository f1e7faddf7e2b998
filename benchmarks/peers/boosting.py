"""LightGBM, retrained on a schedule, on closed windows or on all clicks with corrected labels."""

from itertools import product

import lightgbm
import numpy as np
import polars as pl

from online_models.metrics import log_loss

_GRID = {"num_leaves": (4, 31), "cat_smooth": (10, 100), "half_life": (np.inf, 0.15)}
"""A half-life is a share of the log's length."""
_COMMON = {
    "objective": "cross_entropy", "learning_rate": 0.05, "feature_fraction": 0.7, "lambda_l2": 5,
    "min_data_per_group": 20, "max_cat_threshold": 128, "max_bin": 4095, "num_threads": 1,
    "deterministic": True, "force_col_wise": True, "verbosity": -1,
}  # fmt: skip
_MOST_TREES, _FEWEST_POSITIVES = 600, 5


class Boosting:
    def __init__(self, rows, tuned_on):
        """The settings and the number of trees are those that do best on the last third of the
        rows `tuned_on`, after learning all that came before."""
        self._rows = rows
        codes = rows.texts.select(  # frequent values get low codes, as LightGBM asks
            pl.struct(-pl.len().over(name).cast(pl.Int64).alias("n"), name)
            .rank("dense")
            .alias(name)
            for name in rows.texts.columns
        )
        numbers = [rows.numbers.to_numpy()] if rows.numbers.width else []
        self._matrix = np.hstack([codes.to_numpy(), *numbers]).astype(np.float32)
        trials = [
            self._try(dict(zip(_GRID, own, strict=True)), tuned_on[len(tuned_on) * 2 // 3 :])
            for own in product(*_GRID.values())
        ]
        _, self.settings = min(trials, key=lambda trial: trial[0])

    def predict(self, start, every, *, corrected):
        """From `start` on. A model is in service from the instant at which its data end.

        With `corrected`, a click whose window is open is labelled with the chance that it will
        still convert, by the last model and the delays of closed windows.
        """
        rows, made, model = self._rows, np.full(len(self._rows.time), np.nan), None
        for now in range(start, rows.time[-1] + 1, every):
            closed, known, end = rows.time.searchsorted([now - rows.window, now, now + every])
            labels = rows.labels[:closed].astype(float)
            if known == end:
                continue
            if labels.sum() < _FEWEST_POSITIVES:
                made[known:end] = (labels.sum() + 1) / (len(labels) + 2)
                continue
            if corrected and closed < known:
                model = model or self._train(self.settings, labels)
                ages, delays = (
                    now - rows.time[closed:known],
                    np.sort(rows.delay[:closed][labels > 0]),
                )
                p = model.predict(self._matrix[closed:known])
                to_come = p * (1 - delays.searchsorted(ages, "right") / len(delays))
                soft = np.where(rows.delay[closed:known] <= ages, 1, to_come / (to_come + 1 - p))
                labels = np.append(labels, soft)
            model = self._train(self.settings, labels)
            made[known:end] = model.predict(self._matrix[known:end])
        return made

    def _try(self, settings, held):
        labels = self._rows.labels
        judge = lightgbm.Dataset(self._matrix[held], labels[held])
        stop = [lightgbm.early_stopping(40, verbose=False)]
        model = self._train(settings | {"trees": _MOST_TREES}, labels[: held[0]], [judge], stop)
        loss = log_loss(labels[held], model.predict(self._matrix[held]))
        return loss, settings | {"trees": max(model.best_iteration, 20)}

    def _train(self, settings, labels, judges=None, callbacks=None):
        own, time = dict(settings), self._rows.time
        ages = (time[len(labels) - 1] - time[: len(labels)]) / (time[-1] - time[0])
        data = lightgbm.Dataset(
            self._matrix[: len(labels)],
            labels,
            weight=0.5 ** (ages / own.pop("half_life")),
            categorical_feature=list(range(self._rows.texts.width)),
        )
        for judge in judges or ():
            judge.set_reference(data)
        trees = own.pop("trees")
        return lightgbm.train(_COMMON | own, data, trees, judges, callbacks=callbacks)
