"""Whether a bid request's user may be known."""

from typing import Any

from bidloop_contract.events.json_values import follow

_NO_TRACKING = (("device", "lmt"), ("device", "dnt"), ("regs", "coppa"))
_UNSET = ("", "0", "false", "none")


def has_consent(request: dict[str, Any], ruling: bool | None) -> bool:
    """`ruling` is the caller's, who may have read the consent strings. Without one, there is no
    consent wherever a law that asks for it applies, or an opt-out may be hidden in a string.
    """

    def given(owner: str, key: str) -> list[Any]:
        """OpenRTB 2.5 has some under `ext`. Where both places speak, the stricter counts."""
        found = follow(request, f"{owner}.{key}"), follow(request, f"{owner}.ext.{key}")
        return [own for own in found if own is not None]

    if any(_is_set(flag) for place in _NO_TRACKING for flag in given(*place)):
        return False
    if ruling is not None:
        return bool(ruling)
    flags = [*(given("regs", "gdpr") or given("user", "consent")), *given("regs", "gpc")]
    if any(map(_is_set, flags)):
        return False
    if any(str(text)[2:3].upper() == "Y" for text in given("regs", "us_privacy")):
        return False
    if not (lists := given("regs", "gpp_sid")):
        return not any(given("regs", "gpp"))
    sections = [one for own in lists for one in (own if isinstance(own, list) else [own])]
    return all(str(section) in ("-1", *_UNSET) for section in sections)


def _is_set(flag: Any) -> bool:
    return flag != 0 and str(flag).lower() not in _UNSET
