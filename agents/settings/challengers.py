"""The [challengers.NAME] tables, each of which overrides keys of [model] and [features]."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from agents.settings.features import FeatureSettings
from online_models.settings import ModelSettings

MAX_CHALLENGERS = 8
_TABLES: dict[str, Any] = {"model": ModelSettings, "features": FeatureSettings}


def overrides_of(name: str, keys: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By table. A key may be written with its table or without.

    >>> overrides_of("small", {"factors": 4, "features": {"min_count": 2}})
    {'model': {'factors': 4}, 'features': {'min_count': 2}}
    """
    if not re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII):
        raise ValueError(
            f'the challenger "{name}" needs a name of up to 64 letters, digits, _ and -'
        )
    found: dict[str, dict[str, Any]] = {table: {} for table in _TABLES}
    for key, value in keys.items():
        homes = [table for table, section in _TABLES.items() if key in section.model_fields]
        if key in _TABLES and isinstance(value, dict):
            found[key] |= value
        elif homes:
            found[homes[0]][key] = value
        else:
            raise ValueError(
                f'[challengers.{name}] has "{key}", which is no key of [model] or [features]. To '
                "try a feature, list it for the logs and in ignore under [features], and give the "
                "challenger ignore = []"
            )
    if "personal" in found["features"]:
        raise ValueError(f"[challengers.{name}] cannot change what is personal")
    if found["model"].get("kind", "river") != "river":
        found["model"] |= {"river": None, "river_arguments": {}}
    return found


def overridden(name: str, keys: Mapping[str, Any], **tables: Any) -> dict[str, Any]:
    """The settings `model` and `features`, as this challenger has them."""
    try:
        return {
            table: _TABLES[table].model_validate(tables[table].model_dump(mode="json") | own)
            for table, own in overrides_of(name, keys).items()
        }
    except ValidationError as error:
        problem = error.errors()[0]
        where = " ".join([f"[challengers.{name}]", *map(str, problem["loc"])])
        raise ValueError(f"{where}: {problem['msg'].removeprefix('Value error, ')}") from None
