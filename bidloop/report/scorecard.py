"""How well one head's predictions met their labels: overall, by decile, period and campaign.

Rows have `label`, `scored_at`, `campaign` and a column of predictions for each model.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bidloop.report.outcomes import Array, Rows, select
from bidloop_contract.durations import DAY, HOUR, MINUTE, SECOND
from online_models.metrics import Z_95, Calibration, Mean, RankCounts, ScoreBins, log_losses

Json = dict[str, Any]

ONLINE, INCUMBENT = "online", "incumbent"
OFF_BY = 1.1
"""A campaign or a decile is off if it misses by this factor and then by three standard errors."""

_STEPS = (SECOND, 10 * SECOND, MINUTE, 10 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY)
_MOST_PERIODS = 40
_POSITIVES_PER_PERIOD = 100
_LARGEST_KEPT, _OFF_KEPT = 40, 20


class Positives:
    """The first of two passes: keeps the positives, and the span of time that the rows cover."""

    def __init__(self, models: Sequence[str]) -> None:
        self.models = models
        self.rows, self.first, self.last = 0, 2**63, -(2**63)
        self._found: list[Rows] = []

    def add(self, rows: Rows) -> None:
        rows = select(rows, ~np.isnan(rows[ONLINE]))
        if len(times := rows["scored_at"]):
            self.rows += len(times)
            self.first = min(self.first, int(times.min()))
            self.last = max(self.last, int(times.max()))
            kept = {name: rows[name] for name in ("scored_at", *self.models)}
            self._found.append(select(kept, rows["label"]))

    def found(self) -> Rows:
        names = "scored_at", *self.models
        return {name: np.concatenate([part[name] for part in self._found]) for name in names}


class Score:
    """One model on the rows that it predicted, paired there with the online model."""

    def __init__(self, positives: Array) -> None:
        self.ranks = RankCounts(positives[~np.isnan(positives)])
        self.rows, self.actual, self.predicted, self.loss = 0, 0, 0.0, 0.0
        self.excess = Mean()

    def add(self, label: Array, predictions: Array, losses: Array) -> None:
        self.ranks.add_negatives(predictions[~label])
        self.rows += len(label)
        self.actual += int(np.count_nonzero(label))
        self.predicted += float(predictions.sum(dtype=np.float64))
        self.loss += float(losses.sum())

    def result(self) -> Json:
        result: Json = describe(Calibration(self.rows, self.predicted, self.actual)) | {
            "log_loss": self.loss / self.rows,
            "constant_log_loss": _entropy(self.actual / self.rows),
            "auc": self.ranks.auc(),
            "pr_auc": self.ranks.pr_auc(),
        }
        if self.excess.count > 1:
            result["against_online"] = {
                "online_log_loss": self.loss / self.rows - self.excess.value,
                "difference": self.excess.value,
                "margin": Z_95 * self.excess.standard_error,
            }
        return result


class Scorecard:
    """The second pass, over the same rows."""

    def __init__(self, positives: Positives, timed: bool) -> None:
        found = positives.found()
        self._span = positives.first, positives.last
        self._origin = 0 if timed else positives.first
        self._step = _period_length(positives, len(found[ONLINE]), timed)
        self._scores = {model: Score(found[model]) for model in positives.models}
        self._found = found
        shown = [model for model in (ONLINE, INCUMBENT) if model in positives.models]
        self._periods: dict[str, dict[int, Score]] = {model: {} for model in shown}
        self._bins = {model: ScoreBins(2) for model in shown}
        self._campaigns: dict[str, Array] = {model: np.zeros((3, 1)) for model in shown}

    def add(self, rows: Rows) -> None:
        rows = select(rows, ~np.isnan(rows[ONLINE]))
        rows = rows | {"losses": log_losses(rows["label"], rows[ONLINE])}
        for model, score in self._scores.items():
            own = {name: rows[name] for name in ("label", "scored_at", "campaign", "losses", model)}
            own = select(own, ~np.isnan(rows[model]))
            label, predicted = own["label"], own[model]
            losses = own["losses"] if model == ONLINE else log_losses(label, predicted)
            score.add(label, predicted, losses)
            if model != ONLINE:
                score.excess.add(losses - own["losses"])
            if model in self._bins and len(label):
                self._break_down(model, own, losses)

    def result(self, campaigns: Sequence[str | None]) -> Json:
        scores = {model: score.result() for model, score in self._scores.items() if score.rows}
        for model in scores.keys() & self._bins.keys():
            rows, (predicted, actual) = self._bins[model].quantiles(10)
            groups = zip(rows, predicted, actual, strict=True)
            scores[model]["deciles"] = [_describe_group(_calibration(each)) for each in groups]
            scores[model]["periods"] = [
                {"start": self._origin + period * self._step} | score.result()
                for period, score in sorted(self._periods[model].items())
            ]
        spans = {"first": self._span[0], "last": self._span[1], "period_length": self._step}
        return {**spans, **scores.pop(ONLINE), **scores, "campaigns": self._by_campaign(campaigns)}

    def _break_down(self, model: str, rows: Rows, losses: Array) -> None:
        label, predicted = rows["label"], rows[model]
        for score, part in self._by_period(model, rows["scored_at"]):
            score.add(label[part], predicted[part], losses[part])
        sums = predicted.astype(np.float64), label.astype(np.float64)
        self._bins[model].add(predicted, *sums)
        known = self._campaigns[model].shape[1]
        totals = np.array([np.bincount(rows["campaign"], each, known) for each in (None, *sums)])
        totals[:, :known] += self._campaigns[model]
        self._campaigns[model] = totals

    def _by_period(self, model: str, times: Array) -> Iterator[tuple[Score, slice | Array]]:
        first, last = (self._period_of(int(time)) for time in (times.min(), times.max()))
        periods, scores = None if first == last else self._period_of(times), self._periods[model]
        for period in range(first, last + 1):
            part = slice(None) if periods is None else np.flatnonzero(periods == period)
            if len(times[part]):
                if period not in scores:
                    inside = self._period_of(self._found["scored_at"]) == period
                    scores[period] = Score(self._found[model][inside])
                yield scores[period], part

    def _period_of(self, time: Any) -> Any:
        return (time - self._origin) // self._step

    def _by_campaign(self, names: Sequence[str | None]) -> Json:
        sums, theirs = self._campaigns[ONLINE], self._campaigns.get(INCUMBENT, np.zeros((3, 0)))
        codes = [code for code in np.flatnonzero(sums[0]).tolist() if code]
        codes.sort(key=lambda code: (-sums[1:, code].max(), names[code]))
        tallies = [(code, _calibration(sums[:, code])) for code in codes]
        off = [(code, tally) for code, tally in tallies if _is_off(tally)]
        listed = []
        for code, tally in dict(tallies[:_LARGEST_KEPT] + off[:_OFF_KEPT]).items():
            listed.append({"name": names[code]} | _describe_group(tally))
            if code < theirs.shape[1] and theirs[0, code]:
                listed[-1][INCUMBENT] = describe(_calibration(theirs[:, code]))
        return {"count": len(tallies), "off": len(off), "listed": listed}


def describe(tally: Calibration) -> Json:
    low, high = tally.interval()
    return {
        "rows": tally.rows,
        "actual": tally.actual,
        "predicted": tally.predicted,
        "ratio": tally.ratio,
        "ratio_interval": [low, high] if tally.actual else None,
    }


def _describe_group(tally: Calibration) -> Json:
    return describe(tally) | {"off": _is_off(tally)}


def _calibration(sums: Any) -> Calibration:
    rows, predicted, actual = sums
    return Calibration(int(rows), float(predicted), int(actual))


def _is_off(tally: Calibration) -> bool:
    low, high = tally.interval(z=3)
    is_enough = max(tally.actual, tally.predicted) >= 5  # or the interval is too narrow
    return is_enough and (low > OFF_BY or high < 1 / OFF_BY)


def _period_length(positives: Positives, count: int, timed: bool) -> int:
    periods = min(max(count // _POSITIVES_PER_PERIOD, 4), _MOST_PERIODS)
    least = (positives.last - positives.first) // periods + 1
    if not timed:
        return least
    return next((step for step in _STEPS if step >= least), math.ceil(least / DAY) * DAY)


def _entropy(rate: float) -> float:
    """The log loss of always predicting the rate."""
    return -sum(share * math.log(share) for share in (rate, 1 - rate) if share > 0)
