"""Each field of an event, read from the column that the layout names for it."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import polars as pl

from bidloop_contract.arrays import Array, Int64s
from bidloop_contract.config.history import PREFIX as HISTORY
from bidloop_contract.config.identity import TOKEN
from bidloop_contract.config.source_tables import FeatureSource
from bidloop_contract.durations import DAY, SECOND
from bidloop_contract.events.feature_text import missing_numbers
from bidloop_contract.events.kinds import feature_column
from bidloop_contract.events.scalars import ROUNDED, NumberStyle
from bidloop_contract.events.time_styles import LATEST
from bidloop_contract.limits import LARGEST_NUMBER, MAX_ID_BYTES
from bidloop_contract.profiles.pseudonyms import Pseudonyms
from streams.decoding import cells
from streams.decoding.categories import Speller
from streams.decoding.cells import Cells
from streams.decoding.layout import DISPENSABLE, NO_ID_COLUMN, OUTCOMES, ColumnMapping
from streams.decoding.times import NO_TIME, read_times

_ENOUGH = 20
_NO_USER = "holds no user, which a conversion without an id needs"
_LAST_VERSION = 2**24  # it travels as a float32
_ROUNDED_CATEGORY = (
    "has values like 1.2E+17, which a spreadsheet or a float has rounded. They are not the ids "
    "that a bidder sends: export them again, as text."
)


@dataclass
class Rows:
    """Records as a reader found them."""

    columns: dict[str, pl.Series]
    """By the names that the config uses. One that no record has may be absent."""
    positions: Int64s
    """Each row's line or offset."""
    broken: list[tuple[int, str]] = field(default_factory=list)
    """The position and the problem of each record that did not become a row."""
    problems: dict[str, dict[int, str]] = field(default_factory=dict)
    """Cells that the reader could not take, by column and row."""


class FieldReader:
    """One batch on its way to a frame. It keeps the first problem of each row."""

    def __init__(self, rows: Rows, layout: ColumnMapping, now: int | Array) -> None:
        """`now` is the start of the backtest, or each record's own time in Kafka."""
        self._layout, self._source, self._now = layout, layout.source, now
        self._size = len(rows.positions)
        self._columns, self._as_written = _without(self._source.missing, rows.columns), rows.columns
        for column, other in layout.preset.otherwise.items():
            if other in self._columns:
                both = [
                    cells.read_text(self._columns[c]).values
                    for c in (column, other)
                    if c in self._columns
                ]
                self._columns = self._columns | {column: pl.select(pl.coalesce(both)).to_series()}
        self.problems: dict[int, str] = {}
        self.notes: list[str] = []
        for column, problems in rows.problems.items():
            self._blame(column, problems)

    def chosen(self) -> Array:
        chosen = np.ones(self._size, np.bool_)
        for column, values in self._source.only.items():
            chosen &= self._holds(column, values)
        for column, values in self._source.skip.items():
            chosen &= ~self._holds(column, values)
        return chosen

    def ids(self) -> dict[str, pl.Series]:
        parts = []
        for column in self._layout.id:
            part = self._read(column, cells.read_id)
            part = pl.Series([None] * self._size, dtype=pl.String) if part is None else part
            if part.has_nulls():
                lacking = part.is_null().to_numpy() & ~self._has_user()
                if column == NO_ID_COLUMN:
                    self._fail(self._layout.columns["user"], lacking, _NO_USER)
                else:
                    self._fail(column, lacking, "holds no id")
            parts.append(part)
        if len(parts) > 1:
            parts = [pl.select(pl.concat_str(parts, separator=":")).to_series()]
            too_long = parts[0].str.len_bytes().to_numpy() > MAX_ID_BYTES
            self._fail(self._layout.id[0], too_long, f"makes an id of over {MAX_ID_BYTES} bytes")
        return {"id": parts[0]} if parts else {}

    def times(self) -> dict[str, Array]:
        if "time" not in self._layout.columns:
            return {}
        time, received = self.time_of("time"), self.time_of("received")
        self._fail(self._layout.columns["time"], time == NO_TIME, "holds no time")
        default = time if isinstance(self._now, int) else self._now
        return {"time": time, "received": np.where(received == NO_TIME, default, received)}

    def outcomes(self, time: Array | None) -> dict[str, Array]:
        """When each row was clicked and converted. Without a time, 0 says that it was."""
        outcomes, columns = {}, self._layout.columns
        time = np.zeros(self._size, np.int64) if time is None else time
        for name, (flag_name, _) in OUTCOMES.items():
            delayed = name == "converted_at" and "converted_after" in columns
            if name not in columns and flag_name not in columns and not delayed:
                continue
            when = self.time_of(name) if name in columns else time.copy()
            when[(when == 0) & (time > 0)] = NO_TIME  # how some databases spell "never"
            happened = self._happened(columns[flag_name]) if flag_name in columns else None
            if delayed:
                when = self._after(time, happened)
            if happened is not None:
                if name in columns:
                    problem = f'holds no time, though "{columns[flag_name]}" is true'
                    self._fail(columns[name], happened & (when == NO_TIME), problem)
                when[~happened] = NO_TIME
            outcomes[name] = when
        return outcomes

    def fields(self) -> dict[str, pl.Series]:
        column = self._layout.columns.get
        found = {
            "user": self._read(column("user"), cells.read_id, needed=False),
            "consent": self._consent(column("consent")),
            "signals": self._signals(),
            "event_id": self._read(column("event_id"), cells.read_id),
            "event": self._event(column("event")),
            "observable": self._read(column("observable"), cells.read_flag),
            "dwell_ms": self._number(column("dwell_ms"), low=0, needed=False),
            "incumbent_p_click": self._number(column("incumbent_p_click"), 0, 1, needed=False),
            "incumbent_p_conversion": self._number(
                column("incumbent_p_conversion"), 0, 1, needed=False
            ),
            "value": self._money("value", self._number(column("value"))),
            "price": self._money("price", self._number(column("price"), low=0, needed=False)),
        }
        if not self._layout.currencies and any(found[n] is not None for n in ("value", "price")):
            found["currency"] = self._currency()
        return {name: values for name, values in found.items() if values is not None}

    def trial(self) -> dict[str, pl.Series]:
        """A column called "version" means other things in logs that have no canary."""
        if self._layout.columns.get("canary") not in self._columns:
            return {}
        read = partial(self._number, low=0, high=_LAST_VERSION, needed=False)
        found = {name: read(self._layout.columns.get(name)) for name in ("canary", "version")}
        return {name: values for name, values in found.items() if values is not None}

    def features(self) -> dict[str, pl.Series]:
        """With the campaign."""
        layout, names = self._layout, self._layout.names
        columns = {name: c for name, c in layout.features.items() if c in self._columns}
        texts = {}
        for name in filter(columns.__contains__, (*names.categorical, *names.multi_valued)):
            read = cells.read_label if name in layout.exact else cells.read_text
            read = cells.read_list if name in names.multi_valued else read
            texts[name], problems = read(self._as_written[columns[name]])
            self._blame(columns[name], problems)
        campaigns = self._read(layout.columns.get("campaign"), cells.read_label)
        speller = Speller(
            [*texts.values(), *([] if campaigns is None else [campaigns])], layout.missing
        )
        found = {} if campaigns is None else {"campaign": self._campaigns(campaigns, speller)}
        for name, written in texts.items():
            found[feature_column(name)] = speller.spell(written)
            if speller.rounded_in(written):
                self.notes.append(f'column "{columns[name]}" {_ROUNDED_CATEGORY}')
        for name in filter(columns.__contains__, names.numeric):
            found[feature_column(name)] = self._numeric(name, columns[name])
        return found

    def time_of(self, name: str) -> Array:
        column = self._layout.columns.get(name, "")
        if column not in self._columns:
            return np.full(self._size, NO_TIME)
        style = replace(self._layout.times, day_end=name in self._layout.conversion_times())
        times = read_times(self._columns[column], style)
        self._blame(column, times.problems)
        if times.in_repeated_hour and not style.repeated_hour:
            self.notes.append(
                f'column "{column}" has times in the hour that {style.zone} repeats when clocks '
                'go back. They are read as the earlier. Set repeated_hour = "earlier" or "later".'
            )
        if not (style.day_end and times.date_only.any()):
            return times.micros
        return np.where(times.date_only, self._in_time(times.micros), times.micros)

    def _in_time(self, day_ends: Array) -> Array:
        """Today has not ended. A log must not run past the present, whereas a record has to keep
        the time by which its repeats are known, and only must not count as from the future."""
        starts = np.maximum(day_ends, DAY) - DAY + 1
        if isinstance(self._now, int):
            return np.where(day_ends > self._now, np.maximum(starts, self._now), day_ends)
        return np.where(day_ends > self._now + DAY, starts, day_ends)

    def _happened(self, column: str) -> Array:
        counts = self._read(column, cells.read_count)
        found = np.zeros(self._size) if counts is None else counts.fill_null(0).to_numpy()
        if found.max(initial=0) > 1:
            self.notes.append(
                f'column "{column}" has counts above 1, which count once. Each row has to be one '
                "event, not a sum of several."
            )
        return found > 0

    def _after(self, time: Array, happened: Array | None) -> Array:
        """The time of each conversion, from its delay. A negative delay is none."""
        column, source = self._layout.columns["converted_after"], self._source
        assert isinstance(source, FeatureSource)
        given = self._read(
            column, partial(cells.read_delay, self._layout.numbers, source.delay_scale)
        )
        seconds = np.full(self._size, np.nan) if given is None else given.to_numpy()
        known = (seconds >= 0) & (time != NO_TIME)
        delays = np.rint(np.where(known, seconds, 0).clip(max=LATEST / SECOND) * SECOND)
        if happened is not None and (happened & ~known).any():
            self.notes.append(
                f'column "{column}" has no delay in some converted rows. They count as instant.'
            )
        if happened is None and (seconds == 0).sum() > max(self._size / 2, _ENOUGH):
            self.notes.append(
                f'column "{column}" is mostly 0, which is a conversion at once. If it means none, '
                'set converted to the column that says so, or missing = ["0"].'
            )
        return np.where(
            known if happened is None else happened, time + delays.astype(np.int64), NO_TIME
        )

    def _campaigns(self, written: pl.Series, speller: Speller) -> pl.Series:
        """Two campaigns whose ids were rounded would share a model and a line of the report."""
        if rounded := speller.rounded_in(written):
            rows = written.is_in(rounded).fill_null(False).to_numpy()
            self._fail(self._layout.columns["campaign"], rows, ROUNDED)
        return speller.spell(written, name=True)

    def _numeric(self, name: str, column: str) -> pl.Series:
        """bidloop's own history features have no word for missing, whatever the logs have."""
        missing = () if name.startswith(HISTORY) else self._layout.missing
        written = _without(missing, {column: self._as_written[column]})[column]
        numbers, problems = _within(self._layout.numbers, -LARGEST_NUMBER, LARGEST_NUMBER, written)
        self._blame(column, problems)
        numbers = numbers.cast(pl.Float32)
        return numbers.replace(none, None) if (none := missing_numbers(missing)) else numbers

    def _has_user(self) -> Array:
        column = self._layout.columns.get("user") if self._layout.by_user else None
        users = self._read(column, cells.read_id, needed=False)
        return np.zeros(self._size, np.bool_) if users is None else users.is_not_null().to_numpy()

    def _signals(self) -> pl.Series | None:
        """No raw value gets further than this."""
        if not (identity := self._layout.identity):
            return None
        parts, pseudonyms = [], Pseudonyms.or_throwaway()
        if (tokens := self._read("signals", cells.read_text, needed=False)) is not None:
            parts.append(tokens.str.extract_all(TOKEN).list.join(" "))
        for column in identity.columns:
            if (values := self._read(column, cells.read_id, needed=False)) is not None:
                own = partial(identity.token, column, pseudonyms=pseudonyms)
                parts.append(cells.one_by_one(values, own, pl.String()).values)
        if not parts:
            return None
        joined = pl.concat_str(parts, separator=" ", ignore_nulls=True).str.strip_chars()
        consent = self._consent(self._layout.columns.get("consent"))
        allowed = pl.lit(True if consent is None else consent.fill_null(True))
        return pl.select(pl.when(allowed & (joined != "")).then(joined)).to_series()

    def _consent(self, column: str | None) -> pl.Series | None:
        """What cannot be read is no consent."""
        if column is None or column not in self._columns:
            return None
        flags, problems = cells.read_flag(self._columns[column])
        if not problems:
            return flags
        self.notes.append(f'column "{column}" in some rows is no flag. That counts as no consent.')
        return flags.clone().scatter(sorted(problems), False)

    def _number(
        self,
        column: str | None,
        low: float = -LARGEST_NUMBER,
        high: float = LARGEST_NUMBER,
        needed: bool = True,
    ) -> pl.Series | None:
        return self._read(column, partial(_within, self._layout.numbers, low, high), needed)

    def _event(self, column: str | None) -> pl.Series | None:
        """Vendors give names to in-app events, and none to an install."""
        names, preset = self._read(column, cells.read_label), self._layout.preset
        if column is None or not preset.unnamed_is_install:
            return names
        unnamed = pl.repeat("install", self._size, eager=True)
        if (kinds := self._read(preset.activity, cells.read_label)) is not None:
            unnamed = kinds.str.to_lowercase()
        return unnamed if names is None else names.zip_with(names.is_not_null(), unnamed)

    def _currency(self) -> pl.Series | None:
        return self._read(self._layout.columns.get("currency"), cells.read_currency)

    def _money(self, name: str, amounts: pl.Series | None) -> pl.Series | None:
        if amounts is None:
            return None
        column, rates = self._layout.columns.get("currency"), self._layout.currencies
        codes = self._currency() if rates else None
        if column and codes is not None:
            codes = codes.fill_null("")
            factors = codes.replace_strict(
                {"": 1.0, **rates}, default=None, return_dtype=pl.Float64
            )
            unknown = (amounts != 0).fill_null(False) & factors.is_null()
            for code in codes.filter(unknown).unique().sort().to_list():
                named = f"the currency {code}" if re.fullmatch("[A-Z]{3}", code) else "a currency"
                problem = f"holds {named}, which [currencies] has no rate for"
                self.notes.append(f'column "{column}" {problem}.')
                if name not in DISPENSABLE:
                    self._fail(column, (unknown & (codes == code)).to_numpy(), problem)
            amounts = (amounts * factors).zip_with(unknown | factors.is_not_null(), amounts)
        scale = getattr(self._source, f"{name}_scale")
        return amounts if scale == 1 else amounts * scale

    def _holds(self, column: str, values: Iterable[str]) -> Array:
        wanted = [value.lower() for value in values]
        text = self._read(column, cells.read_text)
        if text is None:
            return np.full(self._size, "" in wanted)
        text = text.fill_null("").str.to_lowercase()
        return (text != "" if "*" in wanted else text.is_in(wanted)).to_numpy()

    def _read(
        self, column: str | None, read: Callable[[pl.Series], Cells], needed: bool = True
    ) -> pl.Series | None:
        """A bad cell rejects its row, unless learning can do without it."""
        if column is None or column not in self._columns:
            return None
        values, problems = read(self._columns[column])
        if needed:
            self._blame(column, problems)
        elif problems:
            problem = next(iter(problems.values()))
            self.notes.append(f'column "{column}" in some rows {problem}. There it is unknown.')
            values = values.clone().scatter(sorted(problems), None)
        return values

    def _fail(self, column: str, rows: Array, problem: str) -> None:
        self._blame(column, dict.fromkeys(np.flatnonzero(rows).tolist(), problem))

    def _blame(self, column: str, problems: Mapping[int, str]) -> None:
        named = {problem: f'column "{column}" {problem}' for problem in set(problems.values())}
        for row, problem in problems.items():
            self.problems.setdefault(row, named[problem])


def _within(style: NumberStyle, low: float, high: float, column: pl.Series) -> Cells:
    numbers, problems = cells.read_number(column, style)
    array = numbers.to_numpy()
    outside = np.flatnonzero((array < low) | (array > high)).tolist()
    return Cells(numbers, problems | dict.fromkeys(outside, f"is not from {low:g} to {high:g}"))


def _without(missing: tuple[str, ...], columns: dict[str, pl.Series]) -> dict[str, pl.Series]:
    if not missing:
        return columns
    numbers, blanked = missing_numbers(missing), {}
    for name, column in columns.items():
        if column.dtype == pl.String:
            blanked[name] = column.set(column.is_in(missing), None)
        elif numbers and column.dtype.is_numeric():
            blanked[name] = column.set(column.cast(pl.Float64).is_in(numbers), None)
    return columns | blanked
