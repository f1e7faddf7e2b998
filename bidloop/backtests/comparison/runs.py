"""Runs the backtest once for each method."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

from bidloop.backtests import run_backtest
from bidloop.backtests.comparison.entries import Contest, Labels
from bidloop.config import Config
from bidloop.report.goals import goal_parts
from bidloop.report.scorecard import Json
from bidloop_contract.durations import parse_duration
from bidloop_contract.errors import InputError
from online_models.settings import ModelSettings
from streams.files import Timeline, open_logs

COMPARISON_FORMAT = 1
_DELAYS = get_args(ModelSettings.model_fields["delay"].annotation)
_HEADS = {"p_click": "click", "p_conversion": "conversion"}


def compare(config: Config, progress: Callable[[float], None] | None = None) -> Json:
    """The config's own model beside its alternatives. docs/report.md describes the result."""
    with tempfile.TemporaryDirectory(prefix="bidloop-compare-") as name:
        scratch = Path(name)
        logs = open_logs(config, scratch / "logs")
        return _Comparison(config, logs, scratch, progress or (lambda _: None)).run()


class _Comparison:
    def __init__(
        self, config: Config, logs: Timeline, scratch: Path, progress: Callable[[float], None]
    ) -> None:
        self._config, self._logs, self._scratch, self._progress = config, logs, scratch, progress
        self._out = scratch / "run"
        self._shortened = False

    def run(self) -> Json:
        summary = self._backtest(self._config, 0, 0.2)
        window = summary["edges"][-1]
        view = goal_parts(summary)[0].judged
        if view and not view["whole_window"]:
            # Baselines predict a whole window or nothing, so all get one that the logs can test.
            self._shorten_window(parse_duration(view["edge"]))
            summary = self._backtest(self._config, 0.2, 0.4)
            view = goal_parts(summary)[0].judged
            if view and not view["whole_window"]:
                view = summary["metrics"]["conversion"]

        last = len(summary["edges"]) - 1
        wanted = [Labels("p_click")] if summary["metrics"]["click"] else []
        if view and view["whole_window"]:
            wanted.append(Labels("p_conversion", last, view["first"]))
        if not wanted:
            raise InputError(
                "No window closed before the logs ended, so there is nothing to compare. "
                "Give it longer logs, or shorter windows under [join]."
            )
        contests = {labels.head: Contest(labels, self._scratch) for labels in wanted}
        delays_matter = summary["timed"] and "p_conversion" in contests
        entries = self._enter_all(contests, delays_matter)
        results = {_HEADS[head]: contest.result() for head, contest in contests.items()}
        return {
            "format": COMPARISON_FORMAT,
            "window": summary["edges"][-1] if delays_matter else None,
            "configured_window": window if delays_matter else None,
            "warnings": summary["warnings"],
            "entries": [
                entry | {head: results.get(head, {}).get(name) for head in _HEADS.values()}
                for name, entry in entries.items()
                if any(name in result for result in results.values())
            ],
        }

    def _enter_all(self, contests: dict[str, Contest], delays_matter: bool) -> dict[str, Json]:
        own = self._config.model
        entries: dict[str, Json] = {
            "own": {"model": own.kind, "delay": own.delay},
            "served": {"model": "served net", "delay": own.delay},
            "incumbent": {"model": "present model", "delay": None},
        }
        for head, contest in contests.items():
            prefixes = {"own": "", "served": "served_", "incumbent": "incumbent_"}
            if head == "p_conversion" and self._shortened:
                del prefixes["incumbent"]  # it predicts the window that was configured
            contest.enter(self._out, prefixes)
        rivals = list(_rivals(own, delays_matter and self._config.plan().goals.is_plain))
        unpublished = self._config.publish.model_copy(update={"every": None})
        for done, model in enumerate(rivals):
            config = self._config.model_copy(update={"model": model, "publish": unpublished})
            self._backtest(config, *(0.4 + 0.6 * n / len(rivals) for n in (done, done + 1)))
            name = f"{model.kind}-{model.delay}"
            entries[name] = {"model": model.kind, "delay": model.delay}
            for contest in contests.values():
                contest.enter(self._out, {name: ""})
        return entries

    def _shorten_window(self, window: int) -> None:
        config = self._config.model_copy(update={"campaigns": ()})
        first = config.goal_heads().heads[0]
        buckets = {"buckets": tuple(edge for edge in first.edges if edge < window)}
        if first.goal:
            goal = config.goals[first.goal].model_copy(update=buckets | {"window": window})
            self._config = config.model_copy(update={"goals": config.goals | {first.goal: goal}})
        else:
            join = config.join.model_copy(update=buckets | {"conversion_window": window})
            self._config = config.model_copy(update={"join": join})
        self._shortened = True

    def _backtest(self, config: Config, start: float, end: float) -> dict[str, Any]:
        def progress(share: float) -> None:
            self._progress(start + share * (end - start))

        shutil.rmtree(self._out, ignore_errors=True)
        return run_backtest(config, self._logs, self._out, progress=progress, report=False)


def _rivals(own: ModelSettings, delays_matter: bool) -> Iterator[ModelSettings]:
    """Each differs from the config's model in one setting. A River model has no baselines."""
    ours = own.model_copy(update={"river": None, "river_arguments": {}})
    for kind in ("fm", "lr"):
        if kind != own.kind:
            yield ours.model_copy(update={"kind": kind})
    kind = "fm" if own.kind == "river" else own.kind
    for delay in _DELAYS if delays_matter else ():
        if delay != own.delay:
            yield ours.model_copy(update={"kind": kind, "delay": delay})
