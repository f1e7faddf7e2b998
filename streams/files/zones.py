"""The time zone that a file states, above its header or in the name of its time column."""

import re
from collections.abc import Callable

from bidloop_contract.events.time_styles import check_timezone
from streams.decoding.layout import ColumnMapping
from streams.decoding.names import plain
from streams.files.log_file import LogFile

_IN_TITLE = re.compile(r"time[ _]?zone\W*?[=:,]\s*([^,;]+)", re.IGNORECASE)
_IN_NAME = re.compile(r"[(\[]((?:UTC|GMT)(?:[+-][\d:]+)?|[A-Z]\w+/[\w/-]+)[)\]]")


def stated_zone(file: LogFile, layout: ColumnMapping, warn: Callable[[str], None]) -> str | None:
    """It holds for this file's times, as an offset in a cell does."""
    source, time = layout.source, plain(layout.columns.get("time", ""))
    found = [_IN_TITLE.search(",".join(row)) for row in file.title]
    found += [_IN_NAME.search(name) for name in file.header if plain(name) == time]
    if not (stated := next((match[1].strip() for match in found if match), None)):
        return None
    named = re.search(r"[A-Z]\w+/[\w/-]+", stated)
    try:
        zone = check_timezone(named[0] if named else stated)
    except ValueError:
        if not source.timezone:
            warn(
                f'{file.name} states the time zone "{stated[:60]}", which is no name like '
                f'"Europe/Berlin", so it is read as UTC. Set timezone under {source.table}.'
            )
        return None
    if source.timezone not in (None, zone):
        warn(f'{file.name} states the time zone "{zone}", which is used in place of timezone.')
    return zone


def zone_column(file: LogFile) -> str | None:
    """It may be the zone of the times, or only that of the user, so it is not applied."""
    return next((c for c in file.header if re.fullmatch("(?:.*timezone|tz)", plain(c))), None)
