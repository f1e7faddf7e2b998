"""The output folder: what a backtest writes there, and the list of rejected rows."""

import csv
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from bidloop_contract.errors import InputError
from streams.frames import Rejection

_FILES = ("summary.json", "predictions.parquet", "rejected.csv", "report.html")
_FOLDERS = ("models", "outcomes", "state", ".spools", ".spools.leaving")
_MARK = ".bidloop-backtest"


def prepare(out: Path) -> None:
    """Make the folder, and remove what an earlier backtest left there, but nothing else."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        present = [name for name in (*_FILES, *_FOLDERS) if (out / name).exists()]
        if present and not (out / _MARK).exists():
            raise InputError(
                f"{out} holds {present[0]}, which a backtest would replace, and no backtest wrote "
                "it. Give --out another folder."
            )
        (out / _MARK).touch()
    except OSError as error:
        raise InputError(f"{out}: {error.strerror}. Give --out a folder to write to.") from None
    for name in present:
        shutil.rmtree(out / name) if name in _FOLDERS else (out / name).unlink()


class RejectedRows:
    def __init__(self, file: TextIO) -> None:
        self._writer = csv.writer(file)
        self._writer.writerow(["kind", "reason", "file", "line", "problem"])

    def note(self, rejections: Iterable[Rejection]) -> None:
        self._writer.writerows(
            [r.kind, r.reason, _as_text(r.source), r.position, _as_text(r.problem)]
            for r in rejections
        )


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
