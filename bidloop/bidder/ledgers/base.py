"""What a ledger does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, Protocol

Account = dict[str, float]
Change = Callable[[Account], Account]
"""A ledger may call it more than once, and stores the last result."""

VIEWS_KEPT_S = 2 * 86_400


class Ledger(Protocol):
    """Any store with an atomic, durable read-modify-write, such as a row lock in PostgreSQL."""

    def update(self, key: str, change: Change) -> Account:
        """Replace an account, empty if it is new, with `change` of it, and return the result."""


class Fate(IntEnum):
    """What became of a bid. It only moves up: a win that is told late overrules a loss."""

    OPEN = 0
    LAPSED = 1
    """No notice came for as long as notices take."""
    LOST = 2
    WON = 3

    @property
    def is_view(self) -> bool:
        return self in (Fate.OPEN, Fate.WON)


class View(NamedTuple):
    """What a bid takes of a frequency cap."""

    viewer: bytes
    """16 bytes that stand for a user on one day."""
    campaign: str
    cap: int


class StoredBid(NamedTuple):
    fate: Fate
    record: bytes


class FleetLedger(ABC):
    """A ledger that also keeps bids and views, so that any bidder can take any notice.

    Without its store it raises `OSError`: `TimeoutError` if the call may yet be carried out.
    """

    @abstractmethod
    def update(self, key: str, change: Change) -> Account:
        """Replace an account, empty if it is new, with `change` of it, and return the result."""

    def update_many(self, changes: Mapping[str, Change]) -> dict[str, Account]:
        """Each is atomic, though not all together."""
        return {key: self.update(key, change) for key, change in changes.items()}

    @abstractmethod
    def place(self, key: bytes, record: bytes, view: View | None, now: float, keep_s: int) -> bool:
        """Store a bid and count its view. False at the cap, or if that key is open or won."""

    @abstractmethod
    def advance(self, keys: Sequence[bytes], fate: Fate) -> list[StoredBid | None]:
        """Move bids up to a fate, and return each as it was. Its view is counted to match.

        Records are returned only for the fates that a notice tells, LOST and WON.
        """

    @abstractmethod
    def views(self, viewer: bytes) -> dict[str, int]:
        """By campaign."""

    def sweep(self, now: float) -> None:  # noqa: B027
        """Delete the bids and views that have expired, unless the store does that itself."""
