"""The one error that blames what the user gave us."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A log, config or argument cannot be used. The message says where, what and what to do.

    The command line prints it without a traceback and exits with status 2.
    """


@contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Around the import of a library that only some users install."""
    try:
        yield
    except ImportError:
        raise InputError(f'{what} needs the extra "{extra}": pip install ".[{extra}]".') from None
