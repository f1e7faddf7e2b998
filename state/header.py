"""What stored state says of itself, so that it is never read under other rules."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from bidloop_contract.errors import InputError
from state.migrations import ADDED_SETTINGS, DROPPED_SETTINGS, READABLE_FORMATS, STATE_FORMAT


class StateHeader(BaseModel):
    format: int = STATE_FORMAT
    service: str
    fingerprint: dict[str, Any]

    def check(self, stored: Mapping[str, Any], where: object) -> None:
        """Refuse state that has another header. `where` names its place."""
        if stored.get("format") not in READABLE_FORMATS:
            raise InputError(
                f"{where} has state format {stored.get('format')}, and this release reads up "
                f"to {self.format}. Run the release that wrote it, or start a new service from a "
                "backtest, under another prefix and [state] dir."
            )
        if stored["service"] != self.service:
            raise InputError(
                f"{where} belongs to another service: other topics, or topics that were made "
                "anew. Point dir under [state] at an empty folder, or set brokers and prefix back."
            )
        check_fingerprint(stored["fingerprint"], self.fingerprint, where)


def check_fingerprint(stored: Mapping[str, Any], wanted: Mapping[str, Any], where: object) -> None:
    """Refuse a config that changes any setting which state depends on, and name each."""
    changes = [
        f"  {name} was {was}, and is now {now}"
        for name in sorted({*(stored.keys() - DROPPED_SETTINGS), *(wanted.keys() - ADDED_SETTINGS)})
        if (was := _spell(stored.get(name))) != (now := _spell(wanted.get(name)))
    ]
    if changes:
        raise InputError(
            "\n".join([f"The config does not fit {where}:", *changes])
            + "\nWhat was learned depends on these. Set them back, or backtest the new config and "
            "start a new service from it: another prefix and [state] dir, and [state] start_from."
        )


def _spell(value: object) -> str:
    return json.dumps(value, sort_keys=True)
