"""Vendors' layouts, as the settings that a config would otherwise spell out."""

from typing import Any

from streams.frames import Kind

PRESETS: dict[str, dict[Kind, dict[str, Any]]] = {}


def with_preset(table: dict[str, Any], kind: Kind) -> dict[str, Any]:
    """The table, with its preset's settings wherever it has none of its own."""
    name = table.get("preset")
    if not isinstance(name, str):
        return table
    if kind not in PRESETS.get(name, {}):
        known = ", ".join(f'"{preset}"' for preset, kinds in PRESETS.items() if kind in kinds)
        raise ValueError(f'there is no preset "{name}" for {kind}s. There are: {known or "none"}')
    return PRESETS[name][kind] | table


def optional_columns(preset: str | None) -> set[str]:
    """The columns that a preset reads only where an export has them."""
    return set()


def reshaper(preset: str | None) -> None:
    return None
