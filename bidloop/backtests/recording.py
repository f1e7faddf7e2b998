"""A backtest's Parquet files: predictions as they were made, and the table of outcomes."""

from pathlib import Path

import pyarrow.parquet as pq

from agents.learner.steps import Work
from agents.plan import Plan
from agents.recorder import tables
from agents.recorder.serving import Serving
from agents.recorder.stage import Recorder
from bidloop_contract.store import Store
from state.outcome_files import OutcomeFiles
from streams.columns import order_of

_ROWS_AT_ONCE = 1 << 16


class Recording:
    def __init__(self, plan: Plan, out: Path, store: Store, serving: Serving) -> None:
        self._plan, self._store = plan, store
        self._recorder, self._files = (
            Recorder(plan, store, serving),
            OutcomeFiles(str(out / "outcomes")),
        )
        schema = tables.predictions(plan, self._recorder.scored).to_arrow().schema
        self._predictions = pq.ParquetWriter(
            out / "predictions.parquet",
            schema,
            use_dictionary=False,
            compression="none",
            write_statistics=schema.names[1:],
        )
        self._waiting: list[Work] = []
        self._rows = 0

    def add(self, work: Work) -> None:
        """The learner's steps are small, and each call of the recorder has a fixed cost."""
        self._waiting.append(work)
        self._rows += len(work.rows) + 64
        if self._rows >= _ROWS_AT_ONCE:
            self._record()

    def close(self) -> None:
        with self._predictions:
            self._record()
        self._files.write()
        self._recorder.save()
        self._store.commit()

    def _record(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting, self._rows = self._waiting, [], 0
        for table, rows in self._recorder.take(Work.concat(waiting)).items():
            self._files.add(table, rows)
        self._files.write(open_too=False)
        self._store.commit()
        if len(scored := self._recorder.scored):
            # The stages order an instant's rows by a hash, which means nothing to a reader.
            order = order_of(scored["scored_at"], scored["id"])
            self._predictions.write_table(tables.predictions(self._plan, scored)[order].to_arrow())
