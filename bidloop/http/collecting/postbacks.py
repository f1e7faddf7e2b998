"""A vendor's route: its preset, and as much of the config's [conversions] as fits a postback."""

from collections.abc import Callable
from typing import Any

from bidloop.config import Config
from bidloop.http.collecting.intake import EventIntake, Records
from bidloop_contract.config.source_tables import Conversions
from bidloop_contract.events.json_values import follow
from bidloop_contract.events.kinds import Kind
from bidloop_contract.events.scalars import NO_VALUE
from streams.decoding.names import plain

_FIELDS = {
    "id": (),
    "time": ("time_format", "timezone", "repeated_hour"),
    "value": ("value_scale", "decimal"),
    **dict.fromkeys(("event_id", "event", "currency", "campaign", "user", "consent"), ()),
}
"""Each field, with the settings that say how its column is spelled."""


class Postbacks:
    kind = Kind.CONVERSION

    def __init__(self, config: Config, preset: str, note: Callable[[str], None]) -> None:
        """`note` is told of what is lost from a postback that is taken."""
        self._config, self._note = config, note
        self._usual, self._own = Conversions(preset=preset), config.conversions or Conversions()
        self._intakes: dict[str, EventIntake] = {}

    async def take(self, records: list[dict[str, Any]]) -> Records:
        keys = {plain(key) for record in records for key in record}

        def has(column: str) -> bool:
            return plain(column) in keys or any(follow(r, column) is not None for r in records)

        table = self._table(has)
        if (name := repr(table)) not in self._intakes:
            sources = self._config.model_copy(update={"conversions": table})
            self._intakes[name] = EventIntake(sources, self.kind)
        return await self._intakes[name].take([self._convertible(r, table) for r in records])

    def _table(self, has: Callable[[str], bool]) -> Conversions:
        """[conversions] also describes exports, whose columns and zone a postback need not share.

        Where a postback has both columns, the table's wins only if it is of this preset.
        """
        own, usual = self._own, self._usual
        is_preset = own.preset == usual.preset
        settings: dict[str, Any] = {"missing": (*usual.missing, *own.missing)}
        if is_preset and own.value == usual.value:
            settings["value_scale"] = own.value_scale
        for field, spelling in _FIELDS.items():
            if getattr(own, field) in (None, getattr(usual, field)):
                continue
            named, unusual = all(map(has, _columns(own, field))), not has(*_columns(usual, field))
            none = getattr(own, field) in ("", ("",))
            if (none or named or unusual) if is_preset else (named and unusual):
                settings |= {key: getattr(own, key) for key in (field, *spelling)}
        for key in ("only", "skip"):
            filters = {column: v for column, v in getattr(own, key).items() if has(column)}
            settings[key] = getattr(usual, key) | filters
        return usual.model_copy(update=settings)

    def _convertible(self, record: dict[str, Any], table: Conversions) -> dict[str, Any]:
        """Without a value that [currencies] cannot convert: a refusal would lose the conversion
        too, since vendors do not send again what was refused."""
        currency, value = (plain(*_columns(table, field)) for field in ("currency", "value"))
        given = {plain(key): str(v).strip() for key, v in record.items()}
        code, amount, rates = given.get(currency, ""), given.get(value, ""), self._config.currencies
        if not rates or code.upper() in rates or NO_VALUE & {code.lower(), amount.lower()}:
            return record
        named = code.upper() if len(code) == 3 and code.isalpha() else "its currency"
        self._note(f"[currencies] has no rate for {named}, so it counts without its value")
        return {key: v for key, v in record.items() if plain(key) != value}


def _columns(table: Conversions, field: str) -> tuple[str, ...]:
    named = getattr(table, field)
    return named if isinstance(named, tuple) else (field if named is None else named,)
