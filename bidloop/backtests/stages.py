"""The stages around a backtest's learner, in its own process."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from agents.joiner.counts import Counts
from agents.joiner.stage import Joiner
from agents.plan import Plan
from agents.recorder.serving import Serving
from bidloop.backtests.recording import PredictionsFile, Recording
from bidloop_contract.store import Store
from streams.ahead import ahead
from streams.examples import ExampleBatch
from streams.frames import Logs, LogSlice


class LocalStages:
    partitions = 1

    def __init__(self, plan: Plan, logs: Logs, out: Path, stack: ExitStack) -> None:
        """`stack` closes what they open."""
        windows, log = (
            stack.enter_context(Store(out / "state" / name, journaled=False))
            for name in ("joiner", "recorder")
        )
        serving, predictions = Serving(), stack.enter_context(closing(PredictionsFile(out)))
        self._recording = Recording(plan, out, log, serving, predictions.write)
        self.record, self.serve = self._recording.record, serving.add
        self._joiner = Joiner(plan.joining, windows, keep_ids=True)
        self._joined = stack.enter_context(ahead(self._join(piece) for piece in logs))

    def batches(self) -> Iterator[tuple[LogSlice, ExampleBatch]]:
        return self._joined

    def finish(self) -> tuple[Counts, Counter[str]]:
        """Returns what became of the events, and the conversions by their names."""
        self._recording.close()
        return self._joiner.counts, self._joiner.event_names

    def _join(self, piece: LogSlice) -> tuple[LogSlice, ExampleBatch]:
        """The text of the events is several times their size, so it is let go here."""
        return replace(piece, frames={}), self._joiner.take(piece)
