"""What each field is worth: the loss that the online models would have without it.

Each field is left out by one challenger. A second pass tries leaving out together those that seem
needless, since of two fields that say the same, each seems so.
"""

from collections.abc import Callable, Sequence
from typing import Any

from agents.joiner.stage import scratch_joiner
from agents.learner.contest import MEASURES, NEGLIGIBLE
from agents.learner.stage import Learner
from bidloop.backtests.user_logs import UserLogs
from bidloop.config import Config
from bidloop_contract.errors import InputError
from online_models.layout import IndexSource
from streams.creatives.catalogue import Catalogue
from streams.features import CAMPAIGN
from streams.files import Timeline

CALENDAR = "calendar"

Json = dict[str, Any]


def measure_gains(
    config: Config, logs: Timeline, most: int, progress: Callable[[float], None]
) -> Json:
    """docs/history.md describes the result. It stops after about `most` scored events."""
    layout = config.plan(timed=logs.timed).layout
    names = [f.name for f in layout.fields if f.source <= IndexSource.NUMBER and f.name != CAMPAIGN]
    names += [CALENDAR] if layout.having(IndexSource.HOUR) else []
    if not names:
        raise InputError("The config lists no features.")
    scored, trials = _gains(config, logs, [[name] for name in names], most, progress)
    if not (judged := [head for head in MEASURES if all(head in own for own in trials)]):
        raise InputError("Too few clicks or conversions have closed labels to judge a field by.")
    fields = dict(zip(names, trials, strict=True))
    drop = sorted((n for n in names if not _helps(fields[n])), key=lambda n: _most(fields[n]))
    together = None
    if len(drop) > 1:  # the longest run of them, least useful first, that can go at once
        runs = [drop[:count] for count in range(len(drop), 0, -1)]
        trials = _gains(config, logs, runs, most, lambda share: None)[1]
        pairs = list(zip(runs, trials, strict=True))
        drop, together = next((pair for pair in pairs if not _helps(pair[1])), pairs[-1])
    for name, own in fields.items():
        unsure = _most(own, "high") > NEGLIGIBLE
        own["verdict"] = "keep" if _helps(own) else "twin" if name not in drop else "drop"
        own["sure"] = own["verdict"] != "drop" or not unsure
    ranked = sorted(fields, key=lambda name: -_most(fields[name]))
    return {
        "scored": scored,
        "heads": judged,
        "fields": {name: fields[name] for name in ranked},
        "drop": drop,
        "without_those": together,
    }


def _helps(gains: Json) -> bool:
    """Shown to help, and by enough to matter."""
    return any(
        gains[h]["low"] > 0 and gains[h]["gain"] > NEGLIGIBLE for h in MEASURES if h in gains
    )


def _most(gains: Json, key: str = "gain") -> float:
    return float(max(gains[head][key] for head in MEASURES if head in gains))


def _gains(
    config: Config,
    logs: Timeline,
    left_out: Sequence[Sequence[str]],
    most: int,
    progress: Callable[[float], None],
) -> tuple[int, list[Json]]:
    """How many rows were scored, and by measure what each of these sets of fields gains."""
    calendar = {CALENDAR: ["time.hour", "time.weekday"]}
    ignored = ([own for name in names for own in calendar.get(name, [name])] for names in left_out)
    changes = {
        "model": config.model.model_copy(update={"delay": "buckets"}),
        "publish": config.publish.model_copy(update={"every": None}),
        "challengers": {
            str(number): {"ignore": [*config.features.ignore, *names]}
            for number, names in enumerate(ignored)
        },
    }
    plan, scored = config.model_copy(update=changes).plan(timed=logs.timed), 0
    learner = Learner(plan, 1)
    if plan.creatives:
        learner.know(Catalogue(plan.creatives, plan.missing).read())
    with scratch_joiner(plan.joining) as joiner:
        for piece in UserLogs(config, logs):
            learner.push(joiner.take(piece))
            scored += sum(len(step.work.predictions) for step in learner.advance() if step.work)
            progress(min(max(piece.progress, scored / most), 1))
            if scored >= most:
                break
    return scored, [
        {
            head: {
                "gain": own[head]["difference"],
                "low": own[head]["low"],
                "high": own[head]["high"],
            }
            for head in MEASURES
            if own[head]
        }
        for own in learner.summary()["challengers"].values()
    ]
