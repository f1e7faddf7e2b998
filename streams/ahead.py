"""Lets one stage work ahead of the next, on a core of its own."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

_Item = TypeVar("_Item")


@contextmanager
def ahead(items: Iterator[_Item], depth: int = 2) -> Iterator[Iterator[_Item]]:
    """The same items in the same order, made by a thread while earlier ones are in use.

    An error comes out where its item would have. On leaving, the thread has stopped, so whatever
    `items` works on can be closed.

    >>> with ahead(iter("abc")) as letters:
    ...     list(letters)
    ['a', 'b', 'c']
    """
    thread = ThreadPoolExecutor(1, "ahead")

    def one_more() -> list[_Item]:
        return next(([item] for item in items), [])

    def in_turn() -> Iterator[_Item]:
        coming = deque(thread.submit(one_more) for _ in range(depth))
        while made := coming.popleft().result():
            coming.append(thread.submit(one_more))
            yield made.pop()

    try:
        yield in_turn()
    finally:
        thread.shutdown(cancel_futures=True)
        if isinstance(items, Generator):
            items.close()
