"""The events, one at a time. These schemas say what the decoder reads by the column."""

import hashlib
import json
import math
import re
import time
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from bidloop_contract.durations import DAY, SECOND, to_datetime
from bidloop_contract.events import scalars
from bidloop_contract.events.feature_text import LIST_ITEM, text_of
from bidloop_contract.events.json_values import FORMAT
from bidloop_contract.events.kinds import FeatureNames, Kind
from bidloop_contract.events.scalars import NumberStyle
from bidloop_contract.events.time_styles import TimeStyle, parse_time
from bidloop_contract.limits import LARGEST_NUMBER, MAX_ID_BYTES

__all__ = ["SCHEMAS", "Claim", "Click", "Conversion", "Event", "Impression", "stand_in_id"]


def _text(value: Any) -> str | None:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return None
    if isinstance(value, Mapping | list | tuple | set | bytes):
        raise ValueError("is not a single value")
    return text_of(value)


def _label(value: Any) -> str | None:
    text = _text(value)
    if text and len(text.encode()) > MAX_ID_BYTES:
        raise ValueError(f"is longer than {MAX_ID_BYTES} bytes")
    return text or None


def _campaign(value: Any) -> str | None:
    if (text := _label(value)) and re.fullmatch(scalars.ROUNDED_ID, text):
        raise ValueError(scalars.ROUNDED)
    return text


def _currency(value: Any) -> str | None:
    code = (_label(value) or "").strip()
    return None if code.lower() in scalars.NO_VALUE else code.upper()


def optional_id(value: Any) -> str | None:
    text = _label(value)
    if text is None or scalars.is_placeholder(text):
        return None
    if re.fullmatch(scalars.ROUNDED_ID, text):
        raise ValueError(scalars.ROUNDED)
    return found[1] if (found := re.fullmatch(scalars.FLOAT_ID, text)) else text


def _present(value: Any) -> Any:
    if value is None:
        raise ValueError("has no value")
    return value


def _time(value: Any, day_end: bool = False) -> int | None:
    if isinstance(value, datetime):
        if value.tzinfo is None:
            raise ValueError("is a datetime without a time zone")
        value = value.isoformat()
    text = _text(value)
    if text is None or scalars.is_never(text):
        return None
    return parse_time(text, TimeStyle(day_end=day_end))


def _conversion_time(value: Any) -> int | None:
    """A date stands for its day's end, unless that day has yet to begin in UTC."""
    end = _time(value, day_end=True)
    return _time(value) if end and end > time.time() * SECOND + DAY else end


def _number(value: Any) -> float | None:
    if not isinstance(value, float | int | Decimal):
        text = _text(value)
        value = None if text is None else scalars.parse_number(text, NumberStyle())
    if value is None or value != value:
        return None
    if abs(value) > LARGEST_NUMBER:
        raise ValueError("is too large")
    return float(value)


def _flag(value: Any) -> bool | None:
    return None if (text := _text(value)) is None else scalars.parse_flag(text)


def _consent(value: Any) -> bool | None:
    """What is no flag is no consent. An object or a list makes a bad record, as in any field."""
    text = _text(value)
    try:
        return _flag(text)
    except ValueError:
        return False


def _list(value: Any) -> list[str] | None:
    if value is None or isinstance(value, str):
        return None if value is None else re.findall(LIST_ITEM, value)
    items = map(_text, value if isinstance(value, list | tuple) else [value])
    return [item for item in items if item is not None]


def _unknown_if_bad(read: Any, high: float | None = None) -> BeforeValidator:
    """For what learning can do without, so that a bad value does not cost the event."""

    def lenient(value: Any) -> Any:
        try:
            found = read(value)
        except ValueError:
            return None
        return found if high is None or found is None or 0 <= found <= high else None

    return BeforeValidator(lenient)


Label = Annotated[str | None, BeforeValidator(_label)]
_AS_ISO = PlainSerializer(lambda micros: f"{to_datetime(micros):%Y-%m-%dT%H:%M:%S.%fZ}")
Time = Annotated[int | None, BeforeValidator(_time), _AS_ISO]
ConversionTime = Annotated[int | None, BeforeValidator(_conversion_time), _AS_ISO]
Amount = Annotated[float | None, _unknown_if_bad(_number, LARGEST_NUMBER)]
Probability = Annotated[float | None, _unknown_if_bad(_number, 1)]


class Event(BaseModel):
    """What every event has. Times are epoch microseconds once they are read."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)

    id: Annotated[str | None, BeforeValidator(optional_id), AfterValidator(_present)]
    """The auction's id, shared by an impression, its click and their conversions."""
    time: Annotated[Time, AfterValidator(_present)]
    """When it happened."""
    received: Time = None
    """When it arrived. By default, the time of its Kafka record."""
    campaign: Annotated[str | None, BeforeValidator(_campaign)] = None
    user: Annotated[str | None, _unknown_if_bad(optional_id)] = None
    consent: Annotated[bool | None, BeforeValidator(_consent)] = None
    """False where the user has not consented."""
    currency: Annotated[str | None, BeforeValidator(_currency)] = None
    """Of its price or its value."""
    signals: Annotated[str | None, _unknown_if_bad(_text)] = None
    """The pseudonyms of its values under [identity]."""

    @classmethod
    def read(cls, record: Mapping[str, Any], names: FeatureNames) -> Self:
        """The event, or a ValueError that names the field at fault and quotes no value."""
        try:
            return cls.model_validate(record, context=names)
        except ValidationError as error:
            first = error.errors()[0]
            missing = first["type"] == "missing"
            problem = "has no value" if missing else first["msg"].removeprefix("Value error, ")
            raise ValueError(f'"{first["loc"][0]}" {problem}') from None

    def to_json(self) -> bytes:
        """The record, marked as one to which no table's mapping applies."""
        fields = {"bidloop": FORMAT} | self.model_dump(exclude_none=True)
        return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()


class Scored(Event):
    """An event that can be scored."""

    features: dict[str, str | float | list[str]] | None = None
    """What the bidder knew at bid time. Only the features that the config lists are kept."""
    price: Amount = None
    dwell_ms: Amount = None
    observable: Annotated[bool | None, BeforeValidator(_flag)] = None
    """False where conversions cannot be traced back."""
    incumbent_p_click: Probability = None
    incumbent_p_conversion: Probability = None
    canary: Annotated[float | None, _unknown_if_bad(_number, 2**24)] = None
    """The version that was on trial at the time."""
    version: Annotated[float | None, _unknown_if_bad(_number, 2**24)] = None
    """The version that scored it."""

    @field_validator("features", mode="before")
    @classmethod
    def _typed(cls, given: Any, info: ValidationInfo) -> Any:
        names: FeatureNames = info.context or FeatureNames()
        if given is None or names == FeatureNames():
            return None
        if not isinstance(given, Mapping):
            raise ValueError("is not a JSON object")
        readers = (names.categorical, _text), (names.numeric, _number), (names.multi_valued, _list)
        found = {}
        for listed, read in readers:
            for name in listed:
                try:
                    found[name] = read(given.get(name))
                except ValueError as error:
                    raise ValueError(f'has "{name}", which {error}') from None
        return {name: value for name, value in found.items() if value is not None}


class Impression(Scored):
    """An ad that was shown and billed."""


class Click(Scored):
    """A click. With features of its own, it needs no impression."""


class Conversion(Event):
    """An order, an install or whatever else a click led to."""

    time: Annotated[ConversionTime, AfterValidator(_present)]
    received: ConversionTime = None
    event_id: Annotated[str | None, BeforeValidator(optional_id)] = None
    """The order's own id, by which repeats are known."""
    event: Label = None
    value: Annotated[float | None, BeforeValidator(_number)] = None
    """The revenue, negative for a refund. A missing value is not zero."""


def stand_in_id(event: str | None, value: float | None, currency: str | None) -> str:
    """The `event_id` of a conversion that came with neither one nor a time.

    It is stamped with the time of its arrival, by which a retry would look like a new order.
    """
    facts = json.dumps([event, None if value is None else value + 0.0, currency])
    return f"untimed-{hashlib.blake2b(facts.encode(), digest_size=8).hexdigest()}"


class Claim(Conversion):
    """A conversion that has a user in place of an auction."""

    id: None = None
    user: Annotated[str | None, BeforeValidator(optional_id), AfterValidator(_present)]


SCHEMAS: Mapping[Kind, type[Event]] = {
    Kind.IMPRESSION: Impression,
    Kind.CLICK: Click,
    Kind.CONVERSION: Conversion,
}
