"""Business labels from a file, such as a CRM's export or a data vendor's segments."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from agents.joiner.activity import tags_of
from agents.joiner.privacy import pseudonyms_of
from bidloop.audiences.forgotten import read_forgotten
from bidloop.config import Config
from bidloop_contract.errors import InputError
from bidloop_contract.events.time_styles import TimeStyle
from bidloop_contract.profiles.acts import Act, plain_label
from bidloop_contract.profiles.pseudonyms import REFUSED, Pseudonyms
from bidloop_contract.profiles.rules import LABEL_NAME
from streams.activity import Activity
from streams.decoding import cells
from streams.decoding.times import NO_TIME, read_times
from streams.files.listing import find_files
from streams.files.paths import LogPath
from streams.files.plain_table import LINE, read_table


def read_labels(
    config: Config, pseudonyms: Pseudonyms, undated: int, warn: Callable[[str], None]
) -> Activity:
    """What the config's `label_files` say. A row without a time holds from `undated`."""
    assert config.history
    patterns = config.history.label_files
    paths = find_files(patterns, config.folder, "[history] label_files: ") if patterns else []
    parts = [_labels_in(path, pseudonyms, undated, warn) for path in paths]
    labels = Activity.concat([Activity.none(), *parts])
    forgotten = read_forgotten(config.history.audiences, pseudonyms)
    return labels[(labels.user > REFUSED) & ~np.isin(labels.user, forgotten)].sorted()


def users_in(table: pl.DataFrame, path: Path | str, pseudonyms: Pseudonyms) -> pl.Series:
    """The pseudonyms of a table's column `user`, spelled as the logs' readers spell it."""
    users, problems = cells.read_id(table["user"])
    _refuse(problems, table, path, "user")
    return pl.Series(pseudonyms_of(users.to_frame("user"), pseudonyms))


def _labels_in(
    file: LogPath, pseudonyms: Pseudonyms, undated: int, warn: Callable[[str], None]
) -> Activity:
    path = file.address
    table = read_table(file, ["user", "label"], [], warn, optional=["time"])
    written = table["label"].fill_null("")
    table = table.with_columns(written.replace({n: plain_label(n) for n in written.unique()}))
    if odd := [name for name in table["label"].unique() if not re.fullmatch(LABEL_NAME, name)]:
        row = table["label"].is_in(odd).arg_true()[0]
        _refuse(
            {row: "is no name: a letter, and up to 63 letters, digits, spaces, _ and -"},
            table,
            path,
            "label",
        )
    times = read_times(table["time"], TimeStyle())
    _refuse(times.problems, table, path, "time")
    due = np.where(times.micros == NO_TIME, undated, times.micros)
    users = users_in(table, path, pseudonyms).to_numpy()
    if nameless := np.count_nonzero(users <= REFUSED):
        warn(
            f"{Path(path).name}: {nameless:,} rows have no user, or a zeroed id, and are left out."
        )
    return Activity.of(users, Act.LABEL, due, campaign=tags_of(table, "label"))


def _refuse(problems: dict[int, str], table: pl.DataFrame, path: Path | str, column: str) -> None:
    if problems:
        row = min(problems)
        raise InputError(
            f'{path}, line {table[LINE][row]}, column "{column}": the value {problems[row]}.'
        )
