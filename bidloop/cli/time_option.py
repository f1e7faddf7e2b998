"""A moment as an argument on the command line."""

from datetime import UTC, datetime, timedelta

import click

from bidloop_contract.durations import to_datetime


class Moment(click.ParamType):
    """ISO 8601, or "now". Without an offset it is UTC, as is every time that bidloop prints.

    >>> Moment().convert("1970-01-01T01:00:01+01:00", None, None)
    1000000
    """

    name = "time"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            moment = datetime.now(UTC) if value == "now" else datetime.fromisoformat(value)
        except ValueError:
            self.fail(f'"{value}" is not a time. Write it like 2026-03-14T09:30:00Z.', param, ctx)
        aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        return (aware - to_datetime(0)) // timedelta(microseconds=1)
