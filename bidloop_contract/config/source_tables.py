"""The [impressions], [clicks] and [conversions] tables: where events are, and how to read them."""

import codecs
from collections import Counter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from bidloop_contract.config.presets import with_preset
from bidloop_contract.config.section import Section, listed
from bidloop_contract.events.kinds import Kind
from bidloop_contract.events.time_styles import check_time_format, check_timezone

OUTCOME_FIELDS = ("clicked", "clicked_at", "converted", "converted_at", "converted_after")
"""The settings that name an outcome on the same row."""


def _spelled(value: object) -> object:
    return str(value).lower() if isinstance(value, int) else value


Names = Annotated[tuple[str, ...], BeforeValidator(listed)]
Filter = dict[
    str, Annotated[tuple[Annotated[str, BeforeValidator(_spelled)], ...], BeforeValidator(listed)]
]
Factor = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Source(Section):
    """What every kind of log has.

    A field of the event names its column, or its dotted path in JSON. Left out, it is the column
    of the same name if there is one. "" says that there is none.
    """

    kind: ClassVar[Kind]

    files: Names = ()
    """Files, folders or globs, relative to the config or at an address such as "s3://logs/clicks".
    Live topics need none."""
    preset: str | None = None
    """A vendor's layout, which fills in whatever this table leaves out."""
    columns: Names = ()
    """The names of the columns, for files without a header."""
    separator: str | None = None
    """What stands between cells. By default, whichever usual one fits the header."""
    encoding: str | None = None
    """Such as "cp1251". By default it is detected: UTF-8, UTF-16, UTF-32 or Windows-1252."""
    sheet: str | None = None
    """The sheet of a workbook. By default, the one that has the columns."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where the numbers leave it open."""
    timezone: Annotated[str, AfterValidator(check_timezone)] | None = None
    """The zone of times that have no offset: "Asia/Shanghai" or "+08:00". By default UTC."""
    time_format: Annotated[str, AfterValidator(check_time_format)] | None = None
    """A strptime format, or "seconds", "milliseconds", "microseconds", "nanoseconds", "excel"."""
    repeated_hour: Literal["earlier", "later"] | None = None
    """Which one a local time means when clocks go back. By default the earlier, with a warning."""
    missing: Names = ()
    """Cells that stand for no value in any column, such as "NULL"."""
    only: Filter = Field(default_factory=dict)
    """Read only rows that have these values, such as { type = "click" }."""
    skip: Filter = Field(default_factory=dict)
    """Leave out rows that have any of these values. "*" is any value that is not empty."""

    id: Names | None = None
    """The auction's id. Several columns are joined with ":"."""
    time: str | None = None
    """When it happened."""
    received: str | None = None
    """When it arrived."""
    campaign: str | None = None
    """The campaign, which is always a feature."""
    user: str | None = None
    """Who it was. This keys profiles, and is no feature unless listed as one."""
    consent: str | None = None
    """False where the user has not consented. Such an event builds no profile and reads none."""
    currency: str | None = None
    """The currency code of the row's money, which [currencies] converts."""
    value: str | None = None
    """A conversion's revenue. Beside an outcome on the same row, it has to be named."""
    value_scale: Factor = 1.0
    """What to multiply `value` by: 0.01 for cents."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_preset(cls, table: Any) -> Any:
        return with_preset(table, cls.kind) if isinstance(table, dict) else table

    @field_validator("separator")
    @classmethod
    def _one_character(cls, separator: str | None) -> str | None:
        if separator and separator.isascii() and len(separator) == 1 and separator not in '"\r\n':
            return separator
        if separator is not None:
            raise ValueError('write one ASCII character, such as ";" or "\\t"')
        return None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        if encoding is None:
            return None
        try:
            "a".encode(encoding)
        except (LookupError, ValueError):
            raise ValueError(f'{encoding!r} is no encoding. Try "cp1252" or "gb18030"') from None
        return codecs.lookup(encoding).name

    @field_validator("columns")
    @classmethod
    def _distinct(cls, columns: tuple[str, ...]) -> tuple[str, ...]:
        if twice := [name for name, count in Counter(columns).items() if name and count > 1]:
            raise ValueError(f'"{twice[0]}" is listed twice. Use "" for a column to pass over')
        return columns

    @property
    def table(self) -> str:
        """How messages refer to this table."""
        return f"[{self.kind}s]"

    def outcome_kinds(self) -> tuple[Kind, ...]:
        """The kinds of event that stand on this table's rows as outcomes."""
        return ()


class FeatureSource(Source):
    """A log whose rows are scored."""

    features: Names = ()
    """Categorical features: what the bidder knew at bid time."""
    numeric: Names = ()
    """Features that are numbers."""
    multi_valued: Names = ()
    """Features with several values, such as tags: a JSON list, or text split at , ; and |."""
    feature_columns: dict[str, str] = Field(default_factory=dict)
    """The column of each feature that is named otherwise, such as { os = "device.os" }."""
    price: str | None = None
    """What the impression cost. One that cannot be read, such as a macro, is unknown."""
    price_scale: Factor = 1.0
    """What to multiply `price` by: 0.001 for CPM."""
    dwell_ms: str | None = None
    """How long the user stayed."""
    observable: str | None = None
    """False where conversions cannot be traced back."""
    incumbent_p_click: str | None = None
    """What the model in use today predicted, for the report to compare with."""
    incumbent_p_conversion: str | None = None
    """Likewise, for a conversion after a click."""
    canary: str | None = None
    """The version that was on trial, as the bidder logged it."""
    version: str | None = None
    """The version that scored it. It is read only beside `canary`."""
    converted_at: str | None = None
    """When the row converted, or empty if it did not."""
    converted_after: str | None = None
    """How many seconds after its `time` the row converted. Empty or negative if it did not."""
    delay_scale: Factor = 1.0
    """What to multiply `converted_after` by: 3600 for hours, 0.001 for milliseconds."""
    converted: str | None = None
    """Whether the row converted. Without a time or a delay, it did so at once."""

    @model_validator(mode="after")
    def _features_are_sound(self) -> Self:
        listed = Counter((*self.features, *self.numeric, *self.multi_valued))
        leaks = {getattr(self, field, None): field for field in (*OUTCOME_FIELDS, "value")}
        for name, count in listed.items():
            if not name or count > 1:
                raise ValueError(f'list each feature once and by name, unlike "{name}"')
            if field := leaks.get(self.feature_columns.get(name, name)):
                raise ValueError(f'"{name}" is the outcome ({field}), so it cannot be a feature')
        if "campaign" in (*self.numeric, *self.multi_valued):
            raise ValueError('"campaign" is categorical. List it under features, or not at all')
        if self.value and Kind.CONVERSION not in self.outcome_kinds():
            raise ValueError("value belongs to a conversion. Set converted_at or converted too")
        if self.converted_at and self.converted_after:
            raise ValueError("converted_at and converted_after say the same. Set only one")
        return self

    def outcome_kinds(self) -> tuple[Kind, ...]:
        converts = self.converted_at or self.converted_after or self.converted
        return (Kind.CONVERSION,) if converts else ()


class Impressions(FeatureSource):
    """The [impressions] table."""

    kind = Kind.IMPRESSION

    clicked: str | None = None
    """Whether the row was clicked."""
    clicked_at: str | None = None
    """When the row was clicked, or empty if it was not."""

    def outcome_kinds(self) -> tuple[Kind, ...]:
        clicks = (Kind.CLICK,) if self.clicked or self.clicked_at else ()
        return clicks + super().outcome_kinds()


class Clicks(FeatureSource):
    """The [clicks] table."""

    kind = Kind.CLICK


class Conversions(Source):
    """The [conversions] table."""

    kind = Kind.CONVERSION

    event_id: str | None = None
    """The order's own id, by which repeats are known."""
    event: str | None = None
    """The kind of conversion, such as install or purchase."""
