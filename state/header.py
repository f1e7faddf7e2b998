"""What stored state says of itself, so that it is never read under other rules."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from bidloop_contract.errors import InputError
from state.migrations import ADDED_SETTINGS, DROPPED_SETTINGS, READABLE_FORMATS, STATE_FORMAT

_FEATURE, _NAMED, _LONGEST = "the feature ", 4, 60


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


def check_fingerprint(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], where: object, *, can_apply: bool = False
) -> None:
    """Refuse a config that changes any setting which state depends on, and name the first few."""
    if changes := list(differences(stored, wanted).values()):
        more = [f"{len(changes) - _NAMED} more settings differ"] if changes[_NAMED:] else []
        remedy = (
            "Start the workers with their old config, and run `bidloop apply` with this one."
            if can_apply
            else "What was learned depends on that, so set it back."
        )
        named = "; ".join([*changes[:_NAMED], *more])
        raise InputError(f"The config does not fit {where}: {named}. {remedy}")


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, str]:
    """By setting, a few words on how it differs.

    >>> differences({"join.grace": "1h"}, {"join.grace": "2h"})
    {'join.grace': 'join.grace was "1h", and is now "2h"'}
    """
    before, now = _flat(stored), _flat(wanted)
    found = {}
    for name in sorted({*(before.keys() - DROPPED_SETTINGS), *(now.keys() - ADDED_SETTINGS)}):
        was, wanted_now = before.get(name, "null"), now.get(name, "null")
        if was == wanted_now:
            continue
        if name not in before or name not in now:
            found[name] = f"{name} is {'new' if name in now else 'gone'}"
        elif max(len(was), len(wanted_now)) > _LONGEST or name.startswith(_FEATURE):
            found[name] = f"{name} has changed"
        else:
            found[name] = f"{name} was {was}, and is now {wanted_now}"
    return found


def _flat(fingerprint: Mapping[str, Any]) -> dict[str, str]:
    """Each setting and each feature as text. Their order matters too."""
    features = fingerprint.get("features", ())
    found = {**fingerprint, **{f'{_FEATURE}"{name}"': rest for name, *rest in features}}
    found["features"] = [name for name, *_ in features]
    return {name: json.dumps(value, sort_keys=True) for name, value in found.items()}
