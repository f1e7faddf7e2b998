"""What each field is worth: the log loss that the online models lose without it.

One join feeds a learner for the whole config and one for each field left out, so all are judged
on the same labels. A second pass tries leaving out together those that seem needless, since of
two fields that say the same, each seems so.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from agents.joiner.stage import scratch_joiner
from agents.learner.stage import Learner
from agents.learner.steps import Work
from agents.plan import Plan
from bidloop.backtests.user_logs import UserLogs
from bidloop.config import Config
from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError
from online_models.layout import IndexSource
from streams.examples import Examples
from streams.features import CAMPAIGN
from streams.files import Timeline
from streams.frames import Logs

CALENDAR = "calendar"
HEADS = ("click", "conversion")
NEGLIGIBLE = 0.0005
"""A field is kept if it may lower a head's log loss by this share."""
_MOST_BLOCKS = 40
_FEWEST_POSITIVES = 30

Json = dict[str, Any]


def measure_gains(
    config: Config, logs: Timeline, most: int, progress: Callable[[float], None]
) -> Json:
    """docs/history.md describes the result. It stops after about `most` scored events."""
    plan = config.plan(timed=logs.timed)
    plan = replace(
        plan,
        model=plan.model.model_copy(update={"delay": "buckets"}),
        publish=plan.publish.model_copy(update={"every": None}),
    )
    names = [
        f.name for f in plan.layout.fields if f.source <= IndexSource.NUMBER and f.name != CAMPAIGN
    ]
    names += [CALENDAR] if plan.layout.having(IndexSource.HOUR) else []
    if not names:
        raise InputError("The config lists no features.")
    prepared = UserLogs(config, logs)
    whole, *trials = _run(plan, prepared, [[], *([name] for name in names)], most, progress)
    judged = [head for head in HEADS if whole.losses[head].positives >= _FEWEST_POSITIVES]
    if not judged:
        raise InputError(
            f"Fewer than {_FEWEST_POSITIVES} clicks or conversions have closed labels, which is "
            "too few to judge a field by."
        )

    def gains(trial: _Trial) -> Json:
        return {head: trial.losses[head].over(whole.losses[head]) for head in judged}

    fields = {name: gains(trial) for name, trial in zip(names, trials, strict=True)}
    drop = sorted(
        (name for name in names if not _helps(fields[name])), key=lambda n: _most(fields[n])
    )
    together = None
    if len(drop) > 1:  # the longest run of them, least useful first, that can go at once
        runs = [drop[:count] for count in range(len(drop), 0, -1)]
        for trial in _run(plan, prepared, runs, most, lambda share: None):
            drop, together = list(trial.without), gains(trial)
            if not _helps(together):
                break
    for name, own in fields.items():
        unsure = _most(own, "high") > NEGLIGIBLE
        own["verdict"] = "keep" if _helps(own) else "twin" if name not in drop else "drop"
        own["sure"] = own["verdict"] != "drop" or not unsure
    ranked = sorted(fields, key=lambda name: -_most(fields[name]))
    return {
        "scored": whole.scored,
        "heads": judged,
        "fields": {name: fields[name] for name in ranked},
        "drop": drop,
        "without_those": together,
    }


def _helps(gains: Json) -> bool:
    """Shown to help, and by enough to matter."""
    return any(gains[h]["low"] > 0 and gains[h]["gain"] > NEGLIGIBLE for h in HEADS if h in gains)


def _most(gains: Json, key: str = "gain") -> float:
    return float(max(gains[head][key] for head in HEADS if head in gains))


class _Losses:
    """Sums over equal runs of labels. Neighbours share a model, so single labels would overstate
    how sure the result is."""

    def __init__(self) -> None:
        self.sums, self.positives = np.zeros(_MOST_BLOCKS), 0
        self._count, self._block = 0, 1

    def add(self, predicted: Array, happened: Array) -> None:
        chance = np.clip(np.where(happened, predicted, 1 - predicted), 1e-9, 1)
        while self._count + len(chance) > self._block * _MOST_BLOCKS:
            self.sums = np.pad(self.sums.reshape(-1, 2).sum(axis=1), (0, _MOST_BLOCKS // 2))
            self._block *= 2
        blocks = (self._count + np.arange(len(chance))) // self._block
        self.sums -= np.bincount(blocks, np.log(chance), _MOST_BLOCKS)
        self._count += len(chance)
        self.positives += int(happened.sum())

    def over(self, whole: "_Losses") -> Json:
        """How much more this loses, as a share, with a 95% interval."""
        used = -(-self._count // self._block)
        shares = (self.sums - whole.sums)[:used] * used / whole.sums.sum()
        reach = stdtrit(used - 1, 0.975) * shares.std(ddof=1) / np.sqrt(used)
        gain = float(shares.mean())
        return {"gain": gain, "low": float(gain - reach), "high": float(gain + reach)}


@dataclass
class _Trial:
    without: Sequence[str]
    learner: Learner
    losses: dict[str, _Losses]
    scored: int = 0

    def note(self, work: Work) -> None:
        rows, shown = work.rows, work.impressions
        self.scored += len(work.scored.positions)
        predicted = shown.entries["predictions"][:, 0].astype(np.float64)
        self.losses["click"].add(predicted, rows.clicked[shown.positions])
        for head, closing in work.buckets.items():
            bucket, converted_in = (
                rows.bucket[closing.positions],
                rows.converted_in[closing.positions],
            )
            hazards = closing.entries[head.name][np.arange(len(bucket)), bucket].astype(np.float64)
            # A bucket that had never closed has no prediction yet, in any trial.
            known = (converted_in >= bucket) & (hazards > 0) & (not head.of_views)
            self.losses["conversion"].add(
                -np.expm1(-hazards[known]), (converted_in == bucket)[known]
            )


def _run(
    plan: Plan,
    logs: Logs,
    left_out: Sequence[Sequence[str]],
    most: int,
    progress: Callable[[float], None],
) -> list[_Trial]:
    trials = [_Trial(names, Learner(plan, 1), {h: _Losses() for h in HEADS}) for names in left_out]
    with scratch_joiner(plan.joining) as joiner:
        for piece in logs:
            batch = joiner.take(piece)
            for trial in trials:
                rows = _without(batch.examples, trial.without)
                trial.learner.push(replace(batch, examples=rows))
                for work in _works(trial.learner):
                    trial.note(work)
            progress(min(max(piece.progress, trials[0].scored / most), 1))
            if trials[0].scored >= most:
                break
    return trials


def _works(learner: Learner) -> Iterator[Work]:
    return (step.work for step in learner.advance() if step.work)


def _without(rows: Examples, names: Sequence[str]) -> Examples:
    """As if these fields were always missing. So they also leave the crosses that they are in."""
    features = rows.features.copy()
    for group, missing in (("hash", 0), ("number", np.nan)):
        for name in set(names).intersection(features[group].dtype.names or ()):
            features[group][name] = missing
    time = np.zeros_like(rows.time) if CALENDAR in names else rows.time
    return replace(rows, features=features, time=time)
