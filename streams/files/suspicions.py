"""What is read as it stands, but looks like the work of a spreadsheet or a slip in the config."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from bidloop_contract.events.feature_text import spelled
from streams.decoding.fields import Rows
from streams.decoding.layout import ColumnMapping
from streams.decoding.names import plain
from streams.decoding.times import read_times

_ROWS = 4000
_VALUES = 300
_ENOUGH = 20
_NO_SECONDS = r"\d+[-/.]\w+[-/.]\d+([ T]\d\d?:\d\d( ?[AP]M)?)?"
_OTHER_NAMES = {
    "time": r".*(time|timestamp|date).*|ts|.*edat",
    "received": r"(received|arrived|arrival)(at|time|ts)",
    "campaign": r"campaign(id|name)",
    "event_id": r"(order|conversion|transaction)id",
    "value": r"revenue|amount|(order|conversion)(value|amount)",
    "currency": r"cur|currencycode",
}


def overlooked_columns(
    header: Sequence[str], absent: set[str], layout: ColumnMapping
) -> Iterator[str]:
    """Columns that seem to hold a field which the table is read without."""
    used = set(map(plain, layout.wanted()))
    for field, pattern in _OTHER_NAMES.items():
        if layout.columns.get(field) in absent and (field != "currency" or "value" not in absent):
            alike = (n for n in header if plain(n) not in used and re.fullmatch(pattern, plain(n)))
            if name := next(alike, None):
                yield (
                    f'is read without {field}. If "{name}" holds it, set {field} = "{name}", '
                    f'and if not, {field} = "".'
                )


def changed_values(rows: Rows, layout: ColumnMapping) -> Iterator[str]:
    categories = layout.columns_of(("campaign",), layout.names.categorical)
    always_there = set(layout.features.values()) - set(layout.preset.optional)
    filtered = layout.source.only or layout.source.skip
    for column, cells in rows.columns.items():
        if cells.null_count() == len(cells) >= _ENOUGH and column in always_there and not filtered:
            yield f'column "{column}" is empty in the first {len(cells):,} rows.'
        if cells.dtype != pl.String:
            continue
        if column in layout.id:
            signs: Callable[[list[str]], str | None] = _in_ids
        elif column in categories:
            signs = partial(_in_categories, name=column == layout.columns.get("campaign"))
        elif column == layout.columns.get("time"):
            signs = _in_times
        else:
            continue
        distinct = cells.head(_ROWS).drop_nulls().unique(maintain_order=True).head(_VALUES)
        values = [
            value for value in distinct.to_list() if value not in ("", *layout.source.missing)
        ]
        if values and (sign := signs(values)):
            yield f'column "{column}" {sign}'


def merged_orders(rows: Rows, layout: ColumnMapping) -> Iterator[str]:
    """With only a date and no id of their own, two equal orders cannot be told from a repeat."""
    time, value, event_id = map(layout.columns.get, ("time", "value", "event_id"))
    if not event_id or event_id in rows.columns:
        return
    if not (time and layout.id and {*layout.id, time, value} <= rows.columns.keys()):
        return
    alike = (*layout.id, *layout.columns_of(("event", "time", "value")))
    orders = pl.DataFrame({c: rows.columns[c] for c in alike if c in rows.columns})
    dated = read_times(rows.columns[time], replace(layout.times, day_end=True)).date_only
    if orders.filter(dated).drop_nulls(value).is_duplicated().any():
        yield (
            "has orders with the same auction, date and value, which count as one. If they "
            "are several, export their times or name their ids as event_id. If not, set "
            'event_id = "".'
        )


def _in_ids(values: list[str]) -> str | None:
    if any(re.fullmatch(r"-?\d+\.0", value) for value in values):
        return 'has ids that end in ".0". They are read without it.'
    long = [value for value in values if value.isdecimal() and len(value) > 16]
    if len(long) > 2 and not any(value[15:].strip("0") for value in long):
        return "has only zeros after the 15th digit, as when a spreadsheet has rounded the ids."
    return None


def _in_times(values: list[str]) -> str | None:
    coarse = all(re.fullmatch(_NO_SECONDS, value) for value in values)
    return "has times without seconds, so delays are coarse." if coarse else None


def _in_categories(values: list[str], name: bool) -> str | None:
    """What stays apart may be one value, and what counts as one may be two."""
    for value in () if name else values:
        if re.fullmatch(r"\d+\.[1-9]0", value) and value[:-1] in values:
            return f'has "{value}" and "{value[:-1]}", which count as one number.'
    values = list({spelled(value, name=name) for value in values})
    folded = {unicodedata.normalize("NFKC", value).casefold().strip(" .") for value in values}
    if len(folded) < len(values):
        return "has values that differ only in case, spaces or the like. Each counts by itself."
    if any("\xa0" in value or not unicodedata.is_normalized("NFC", value) for value in values):
        return "has no-break spaces or separate accents, which a bidder has to send likewise."
    return None
