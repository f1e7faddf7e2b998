"""`bidloop.backtest`: the backtest for a notebook, on frames or on files."""

import os
import shutil
import tempfile
import tomllib
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from bidloop.backtests import run_backtest
from bidloop.config import load_config, parse_config
from bidloop.config.inference import guess_config
from bidloop_contract.errors import InputError
from bidloop_contract.events.feature_text import text_of
from bidloop_contract.events.kinds import Kind
from streams.files import open_logs


@dataclass(frozen=True)
class Backtest:
    """What a backtest wrote."""

    out: Path
    """The folder. Unless you chose it, it is removed with this object."""
    summary: dict[str, Any] = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    """The config's tables, as given or guessed."""

    @property
    def predictions(self) -> pl.DataFrame:
        return pl.read_parquet(self.out / "predictions.parquet", glob=False)

    @property
    def report(self) -> Path:
        return self.out / "report.html"


def backtest(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    impressions: Any = None,
    clicks: Any = None,
    conversions: Any = None,
    out: str | os.PathLike[str] | None = None,
) -> Backtest:
    """Run the whole loop, as `bidloop backtest` does.

    Raises `bidloop.InputError` if the logs or the config cannot be used.

    Parameters
    ----------
    config
        The path of a config, or its tables as a dict. By default it is guessed, as by `bidloop
        init`.
    impressions, clicks, conversions
        Each is a pandas or polars frame, or paths, and takes the place of its table's `files`.
    out
        The folder for the results. By default a temporary one, which goes with the result.

    Examples
    --------
    >>> shown = pl.DataFrame({"site": ["news", "games"] * 100, "clicked": [True, False] * 100})
    >>> config = {"impressions": {"features": ["site"], "clicked": "clicked"}}
    >>> result = backtest(config, impressions=shown)
    >>> result.summary["events"]["click"]["used"], len(result.predictions)
    (100, 200)
    """
    given = dict(zip(Kind, (impressions, clicks, conversions), strict=True))
    logs = {kind: _as_log(kind, log) for kind, log in given.items() if log is not None}
    frames = {kind: log for kind, log in logs.items() if isinstance(log, pl.DataFrame)}
    folder, name = Path.cwd(), "config"
    if config is None:
        if not logs:
            raise InputError("Give a config, or impressions, clicks and conversions.")
        tables = tomllib.loads(guess_config(known=logs).text)
    elif isinstance(config, Mapping):
        tables = dict(config)
    else:
        path = Path(config)
        if not logs:
            load_config(path)
        folder, name, tables = path.parent.absolute(), str(path), _tables_in(path)
    for kind, log in logs.items():
        files = log if isinstance(log, list) else []
        tables[f"{kind}s"] = {**tables.get(f"{kind}s", {}), "files": files}
    settings = parse_config(tables, folder=folder, name=name)

    with tempfile.TemporaryDirectory(prefix="bidloop-") as scratch:
        timeline = open_logs(settings, Path(scratch), frames=frames)
        result = Backtest(Path(out or tempfile.mkdtemp(prefix="bidloop-")), {}, tables)
        if not out:
            weakref.finalize(result, shutil.rmtree, result.out, ignore_errors=True)
        result.summary.update(run_backtest(settings, timeline, result.out))
    for warning in result.summary["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return result


def _tables_in(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: the config cannot be read: {error}.") from None


def _as_log(kind: Kind, log: Any) -> pl.DataFrame | list[str]:
    if isinstance(log, pl.DataFrame | pl.LazyFrame):
        return log.lazy().collect()
    if type(log).__module__.startswith("pandas") and hasattr(log, "columns"):
        return _from_pandas(kind, log)
    paths = list(log) if isinstance(log, list | tuple) else [log]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(f"{kind}s has to be a pandas or polars frame, a path or a list of paths.")
    return [p if "://" in p else str(Path(p).expanduser().absolute()) for p in map(str, paths)]


def _from_pandas(kind: Kind, frame: Any) -> pl.DataFrame:
    """A named index counts as columns, and a column of mixed objects as text."""
    import pyarrow as pa

    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    if not frame.columns.is_unique:
        raise InputError(f"the {kind}s frame has two columns of the same name.")
    columns = []
    for name, column in frame.items():
        try:
            columns.append(pl.Series(str(name), pa.array(column, from_pandas=True)))
        except (pa.ArrowException, OverflowError, pl.exceptions.PolarsError):
            cells = zip(column, column.isna(), strict=True)
            text = [None if absent else text_of(cell) for cell, absent in cells]
            columns.append(pl.Series(str(name), text, pl.String))
    return pl.DataFrame(columns)
