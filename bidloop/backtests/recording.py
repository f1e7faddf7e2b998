"""A backtest's Parquet files: predictions as they were made, and the table of outcomes."""

from collections.abc import Callable
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from agents.learner.steps import Work
from agents.plan import Plan
from agents.recorder import tables
from agents.recorder.serving import Serving
from agents.recorder.stage import Recorder
from bidloop_contract.store import Store
from state.outcome_files import OutcomeFiles
from streams.columns import order_of


class Recording:
    def __init__(
        self,
        plan: Plan,
        out: Path,
        store: Store,
        serving: Serving,
        write: Callable[[pl.DataFrame], None],
        partition: int = 0,
    ) -> None:
        """`write` gets the predictions with their `scored_at`, at least once."""
        self._plan, self._store, self._write = plan, store, write
        self._recorder = Recorder(plan, store, serving)
        self._files = OutcomeFiles(str(out / "outcomes"), partition)
        self._write_scored()

    def record(self, work: Work) -> None:
        for table, rows in self._recorder.take(work).items():
            self._files.add(table, rows)
        self._files.write(open_too=False)
        self._store.commit()
        self._write_scored()

    def close(self) -> None:
        self._files.write()
        self._recorder.save()
        self._store.commit()

    def _write_scored(self) -> None:
        scored = self._recorder.scored
        # The stages order an instant's rows by a hash, which means nothing to a reader.
        order = order_of(scored["scored_at"], scored["id"])
        frame = tables.predictions(self._plan, scored)
        self._write(frame.with_columns(scored_at=pl.Series(scored["scored_at"]))[order])


class PredictionsFile:
    """The first frame gives it its columns, and may be empty."""

    def __init__(self, out: Path) -> None:
        self._path = out / "predictions.parquet"
        self._file: pq.ParquetWriter | None = None

    def write(self, frame: pl.DataFrame) -> None:
        table = frame.drop("scored_at").to_arrow()
        self._file = self._file or pq.ParquetWriter(
            self._path,
            table.schema,
            use_dictionary=False,
            compression="none",
            write_statistics=table.schema.names[1:],
        )
        if len(table):
            self._file.write_table(table)

    def close(self) -> None:
        if self._file:
            self._file.close()
