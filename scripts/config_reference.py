"""Prints docs/config.md from the settings models: python -m scripts.config_reference"""

import json
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from bidloop.config import Config

_INTRODUCTION = """\
# Config

One TOML file serves the backtest and the live service. An unknown key is refused. Durations are
written like `"90s"`, `"10m"`, `"1h30m"` or `"7d"`, and paths are relative to the file.
[Inputs](inputs.md) has worked examples.

This page is made from the settings: `python -m scripts.config_reference > docs/config.md`.
"""


def reference() -> str:
    """A row per key. Tables that share a key list it once, under all their names."""
    tables_of: dict[str, list[str]] = {}
    for table, key, field in _keys(Config, ""):
        tables_of.setdefault(_row(key, field), []).append(table)
    groups: dict[tuple[str, ...], list[str]] = {}
    for row, tables in tables_of.items():
        groups.setdefault(tuple(tables), []).append(row)
    parts = [_INTRODUCTION]
    for group, rows in groups.items():
        title = ", ".join(f"`[{table}]`" if table else "Outside any table" for table in group)
        parts.append(
            "\n".join([f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])
        )
    return "\n".join(parts)


def _keys(section: type[BaseModel], table: str) -> Iterator[tuple[str, str, FieldInfo]]:
    for key, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        inner = [k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)]
        if inner:
            named = ".NAME" if get_origin(field.annotation) is dict else ""
            yield from _keys(inner[0], f"{table}.{key}{named}".lstrip("."))
        else:
            yield table, field.alias or key, field


def _row(key: str, field: FieldInfo) -> str:
    meaning = " ".join((field.description or "").split()).replace("|", "\\|")
    default = (
        "required" if field.is_required() else _shown(field.get_default(call_default_factory=True))
    )
    return f"| `{key}` | {default} | {meaning} |"


def _shown(default: Any) -> str:
    return "" if default in (None, (), [], {}) else f"`{json.dumps(default, default=str)}`"


if __name__ == "__main__":
    print(reference(), end="")
