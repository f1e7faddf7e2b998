"""What is left of a person once an event is read: a pseudonym, and the slots of personal fields."""

from collections.abc import Callable

import numpy as np
import polars as pl

from agents.joiner.plan import JoinPlan
from bidloop_contract.arrays import Array
from bidloop_contract.events.kinds import feature_column
from bidloop_contract.profiles.pseudonyms import NOBODY, REFUSED, Pseudonyms
from streams.frames import slot_column
from streams.hashing import murmur3


def depersonalised(plan: JoinPlan, frame: pl.DataFrame) -> pl.DataFrame:
    """The frame without `user` and personal features. It gives the models the same slots."""
    if plan.pseudonyms:
        users = pl.Series("pseudonym", pseudonyms_of(frame, plan.pseudonyms))
        frame = frame.with_columns(users)
    for name, blur in plan.personal.items():
        if (column := feature_column(name)) in frame:
            reduced = _reduced(name, blur, frame[column])
            if reduced.name != column and reduced.name in frame:  # some rows came reduced
                reduced = frame[reduced.name].zip_with(frame[reduced.name].is_not_null(), reduced)
            frame = frame.drop(column).with_columns(reduced)
    return frame.drop("user") if "user" in frame else frame


def pseudonyms_of(frame: pl.DataFrame, pseudonyms: Pseudonyms) -> Array:
    """Each row's pseudonym, NOBODY or REFUSED."""
    users = np.full(frame.height, NOBODY, np.uint64)
    if "user" in frame:
        users = by_distinct(frame["user"], lambda ids: pseudonyms.of_all(ids.cast(pl.Binary)))
    if "pseudonym" in frame:
        users = np.where(users == NOBODY, frame["pseudonym"].fill_null(NOBODY).to_numpy(), users)
    if "consent" in frame:
        users[~frame["consent"].fill_null(True).to_numpy()] = REFUSED
    return users


def by_distinct(texts: pl.Series, convert: Callable[[pl.Series], Array]) -> Array:
    """Convert each distinct text once. Null gives 0."""
    distinct = texts.drop_nulls().unique()
    numbers = pl.Series(convert(distinct))
    if not len(distinct):
        return np.zeros(len(texts), numbers.to_numpy().dtype)
    found = texts.replace_strict(distinct, numbers, default=0, return_dtype=numbers.dtype)
    return found.to_numpy(writable=True)


def _reduced(name: str, blur: int | tuple[float, ...], values: pl.Series) -> pl.Series:
    if isinstance(blur, tuple):
        numbers, edges = values.to_numpy(), np.array(blur, np.float32)
        floors = np.append(np.nextafter(edges[:1], -np.inf), edges)
        floors = floors[edges.searchsorted(numbers, "right")]
        return pl.Series(values.name, np.where(np.isnan(numbers), np.nan, floors), pl.Float32)
    if not isinstance(values.dtype, pl.List):
        return pl.Series(slot_column(name), _slot_codes(blur, values))
    distinct = values.explode().drop_nulls().unique()
    codes = pl.Series(_slot_codes(blur, distinct))
    each = pl.element().replace_strict(distinct, codes, default=0, return_dtype=pl.UInt32)
    return values.list.eval(each).alias(slot_column(name))


def _slot_codes(size: int, texts: pl.Series) -> Array:
    """A whole hash would give a small set of values, such as addresses, away. 0 is missing."""
    hashes = murmur3(texts)
    return np.where(hashes == 0, 0, hashes % size + size).astype(np.uint32)
