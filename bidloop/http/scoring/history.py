"""Adds to a request's rows the history of the user whom they name."""

import time
from typing import Any

from bidloop.bidder.profile import Profile
from bidloop.bidder.profiles import Profiles, WrongShardError
from bidloop.bidder.scoring.rows import Row, seconds_of, text_for
from bidloop.http.answers import Refusal


def history_of_rows(profiles: Profiles, rows: list[Any], shared: Row) -> list[dict[str, Any]]:
    """`user`, `consent` and `time` are read from each row, or else from `shared`."""
    if not profiles.ready:
        raise Refusal(503, f"there are no profiles yet: {profiles.problem}")
    found: dict[str, Profile] = {}
    history, now_s = [], int(time.time())
    for row in rows:
        if not isinstance(row, dict):
            raise Refusal(400, "give a list of rows, each a dict of fields")
        user, consent, moment = (row.get(k, shared.get(k)) for k in ("user", "consent", "time"))
        user = text_for("user", user) if consent is None or consent in (True, "true") else ""
        if user not in found:
            try:
                found[user] = profiles.get(user)
            except WrongShardError as error:
                raise Refusal(421, str(error)) from None
        history.append(found[user].features(row, shared, seconds_of(moment or now_s)))
    return history
