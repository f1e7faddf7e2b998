"""The report on a plain table: a row per user, with a cell and an outcome."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unicodedata import normalize

import polars as pl

from bidloop.experiments.findings import Findings, lift_of, thin_data_warning
from bidloop.experiments.qini import uplift_of
from bidloop.experiments.sequential import ALPHA, Cells, Moments, split_warning
from bidloop_contract.errors import InputError
from bidloop_contract.models.experiment import MAX_CELLS
from bidloop_contract.models.uplift import MAX_FIELDS
from streams.files.files import listed
from streams.files.plain_table import LINE, read_table


@dataclass(frozen=True)
class Question:
    """The command's options, under their own names."""

    cell: str
    control: str
    outcome: str
    covariate: str | None = None
    user: str | None = None
    split: Mapping[str, float] = field(default_factory=dict)
    missing: str = "stop"
    features: tuple[str, ...] = ()
    numeric: tuple[str, ...] = ()
    alpha: float = ALPHA


def report_table(path: Path, asked: Question, **dialect: Any) -> Findings:
    _check_roles(asked)
    warnings: list[str] = []
    measures = [asked.outcome, *filter(None, [asked.covariate])]
    labels = [asked.cell, *filter(None, [asked.user]), *asked.features]
    numbers = list(dict.fromkeys([*measures, *asked.numeric]))
    frame = read_table(path, labels, numbers, warnings.append, **dialect)
    frame = _complete(frame, asked, path, warnings)
    names = _cell_names(frame, asked, path, warnings)
    if asked.user:
        frame = _by_user(frame, asked, asked.user, path)
    if asked.covariate:  # any value is fair here, so long as it does not depend on the cell
        frame = frame.with_columns(frame[asked.covariate].fill_null(strategy="mean").fill_null(0))
    users = {name: frame.filter(frame[asked.cell] == name) for name in names}
    moments = {name: Moments.of(own[measures].to_numpy()) for name, own in users.items()}
    cells = Cells(moments, measures, asked.covariate)
    found = {n: lift_of(cells, n, asked.control, asked.outcome, asked.alpha) for n in names}
    for name in names[1:]:
        if asked.covariate:
            found[name]["variance_removed"] = cells.variance_removed(asked.outcome)
        if asked.features or asked.numeric:
            pair = pl.concat([users[asked.control], users[name]])
            treated, outcome = (pair[asked.cell] == name).to_numpy(), pair[asked.outcome].to_numpy()
            fields = asked.features, asked.numeric
            found[name]["uplift"] = uplift_of(pair, *fields, treated, outcome, asked.alpha)
    doubts = [
        thin_data_warning(frame[asked.outcome].to_numpy(), f'"{asked.outcome}"'),
        _split_doubt({name: len(own) for name, own in users.items()}, asked.split),
        _covariate_doubt(moments, measures, asked),
    ]
    warnings = list(dict.fromkeys([*warnings, *filter(None, doubts)]))
    return Findings(path.name, asked.control, asked.outcome, asked.alpha, found, warnings)


def _check_roles(asked: Question) -> None:
    before = {asked.covariate, *asked.numeric}  # a covariate can be a feature too
    roles = Counter(filter(None, [asked.cell, asked.outcome, asked.user, *asked.features, *before]))
    if twice := [column for column, count in roles.items() if count > 1]:
        raise InputError(f'The column "{twice[0]}" is named by two options. Give it one role.')
    if len(asked.features) + len(asked.numeric) > MAX_FIELDS:
        raise InputError(f"Uplift takes at most {MAX_FIELDS} features.")


def _complete(
    frame: pl.DataFrame, asked: Question, path: Path, warnings: list[str]
) -> pl.DataFrame:
    if asked.missing == "zero":
        frame = frame.with_columns(frame[asked.outcome].fill_null(0))
    for column in filter(None, [asked.cell, asked.user, asked.outcome]):
        empty = frame[column].is_null()
        if not empty.any():
            continue
        if asked.missing != "skip":
            zero = ", or --missing zero to read them as 0" if column == asked.outcome else ""
            raise InputError(
                f'{path}, line {frame[LINE].filter(empty)[0]}, column "{column}": there is no '
                f"value, in {empty.sum():,} of {len(frame):,} rows. Add --missing skip to leave "
                f"such rows out{zero}."
            )
        warnings.append(f'Rows with no value in "{column}" are left out: {empty.sum():,}.')
        frame = frame.filter(~empty)
    return frame


def _cell_names(frame: pl.DataFrame, asked: Question, path: Path, warnings: list[str]) -> list[str]:
    """The control first."""
    names, where = frame[asked.cell].unique(), f'{path}, column "{asked.cell}"'
    if len(names) > MAX_CELLS:
        raise InputError(
            f"{where}: it has {len(names):,} values, and an experiment has at most {MAX_CELLS} "
            "cells. Check --cell."
        )
    if asked.control not in names:
        raise InputError(
            f'{where}: no row has "{asked.control}". Set --control to one of: '
            f"{listed(sorted(names))}."
        )
    if len(names) == 1:
        raise InputError(f"{where}: every row is in the control, so there is nothing to compare.")
    plain = {name: " ".join(normalize("NFKC", name).casefold().split()) for name in names}
    alike, sizes = Counter(plain.values()), dict(frame[asked.cell].value_counts(name=LINE).rows())
    if twins := sorted(name for name in names if alike[plain[name]] > 1):
        warnings.append(f"Cells that differ only in spelling are kept apart: {listed(twins)}.")
    if lone := sorted(name for name in names if sizes[name] == 1):
        warnings.append(f"A cell of one row may be a total or a slip: {listed(lone)}.")
    return [asked.control, *sorted(set(names) - {asked.control})]


def _by_user(frame: pl.DataFrame, asked: Question, user: str, path: Path) -> pl.DataFrame:
    """Outcomes add up. All else comes from a user's first row."""
    others = [name for name in frame.columns if name not in (user, asked.outcome)]
    plain = frame.rename({name: str(at) for at, name in enumerate(frame.columns)})  # no patterns
    at = dict(zip(frame.columns, plain.columns, strict=True))
    cell = pl.col(at[asked.cell])
    strays = plain.filter(cell != cell.first().over(at[user]))
    if len(strays):
        raise InputError(
            f'{path}, line {strays[at[LINE]][0]}, column "{asked.cell}": an earlier row has this '
            f"user in another cell, as with {strays[at[user]].n_unique():,} users in all. Each "
            "user must stay in one cell."
        )
    summed = plain.group_by(at[user], maintain_order=True).agg(
        pl.col(at[asked.outcome]).sum(), *(pl.col(at[name]).first() for name in others)
    )
    return summed.rename({number: name for name, number in at.items()})


def _split_doubt(users: Mapping[str, int], split: Mapping[str, float]) -> str | None:
    if not split:
        return None
    if lacking := [name for name in users if name not in split]:
        raise InputError(f"--split gives no share for: {listed(lacking)}. Name every cell.")
    return split_warning(users, {name: part / sum(split.values()) for name, part in split.items()})


def _covariate_doubt(
    moments: Mapping[str, Moments], measures: list[str], asked: Question
) -> str | None:
    if not asked.covariate:
        return None
    plain, alpha = Cells(moments, measures), ALPHA / 5 / len(moments)
    for name in moments.keys() - {asked.control}:
        difference = plain.lift(name, asked.control, asked.covariate)
        if plain.estimate(difference, asked.covariate).verdict(alpha) != "undecided":
            return (
                f'The cells differ in "{asked.covariate}" by more than chance. If it was measured '
                "after the experiment began, it hides the effect: leave out --covariate."
            )
    return None
