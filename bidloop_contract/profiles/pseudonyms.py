"""User ids as keyed hashes, and which partition or server has a user."""

import hashlib
import os
import secrets
from collections.abc import Iterable
from functools import cache, partial
from typing import Any, Self

import numpy as np

from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError

KEY_VARIABLE = "BIDLOOP_USER_KEY"
SHORTEST_KEY = 16
NOBODY, REFUSED = 0, 1
"""In place of a pseudonym: no user is known, or the user has not consented."""


class Pseudonyms:
    """A pseudonym is 8 bytes of keyed BLAKE2b of the id's UTF-8, read as a big-endian number.

    >>> f"{Pseudonyms('a key of some length').of('user-1'):016x}"
    '8771d768fc019481'
    """

    def __init__(self, key: str, *, throwaway: bool = False) -> None:
        if len(key) < SHORTEST_KEY:
            raise InputError(
                f"{KEY_VARIABLE} needs at least {SHORTEST_KEY} characters, or ids could be guessed "
                "from their hashes. Make one with `openssl rand -hex 32`."
            )
        self.throwaway, self._key = throwaway, key
        digest = hashlib.sha256(key.encode(errors="surrogateescape")).digest()
        self._keyed = hashlib.blake2b(key=digest, digest_size=8)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a backtest's workers."""
        return partial(type(self), throwaway=self.throwaway), (self._key,)

    @classmethod
    def from_environment(cls) -> Self:
        if key := os.environ.get(KEY_VARIABLE):
            return cls(key)
        raise InputError(
            f"Profiles are kept under a keyed hash of the user's id, and {KEY_VARIABLE} is not "
            "set. Give every worker and bidder the same secret, such as `openssl rand -hex 32`."
        )

    @classmethod
    def or_throwaway(cls) -> Self:
        """The environment's key, or else one that ends with this process."""
        if os.environ.get(KEY_VARIABLE):
            return cls.from_environment()
        return cls(_process_key(), throwaway=True)

    @property
    def check(self) -> str:
        """Tells two keys apart, and gives neither away."""
        return "a throwaway" if self.throwaway else f"{self.of(''):016x}"[:8]

    def of(self, user: str) -> int:
        return int.from_bytes(self._digest(user.encode(errors="replace")))

    def of_all(self, users: Iterable[bytes]) -> Array:
        return np.frombuffer(b"".join(map(self._digest, users)), ">u8").astype(np.uint64)

    def _digest(self, user: bytes) -> bytes:
        keyed = self._keyed.copy()
        keyed.update(user)
        return keyed.digest()


def share_of(pseudonym: int, shares: int) -> int:
    """Which of so many equal ranges holds a pseudonym. Partitions and servers both go by this."""
    return (pseudonym >> 32) * shares >> 32


def shares_of(pseudonyms: Array, shares: int) -> Array:
    """`share_of` for each."""
    return ((pseudonyms >> np.uint64(32)) * np.uint64(shares) >> np.uint64(32)).astype(np.int64)


@cache
def _process_key() -> str:
    return secrets.token_hex(32)
