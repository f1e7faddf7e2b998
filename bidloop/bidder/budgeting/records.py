"""A bid as the ledger keeps it. Only its auction's id finds and opens it, so no user is named."""

import hashlib
import os
import zlib
from typing import NamedTuple

import msgspec

from bidloop.bidder.decisions import Decision, Route
from bidloop_contract.durations import DAY_S
from bidloop_contract.events.json_values import to_json
from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE
from bidloop_contract.sealing import Seal

_WINDOW = -10  # 1 kB, without a header


class Record(NamedTuple):
    decision: Decision
    accounts: list[tuple[str, float]]
    """The key of each account that pays, and the start of its period."""


def key_of(auction: str) -> bytes:
    return hashlib.blake2b(auction.encode(errors="replace"), digest_size=16).digest()


class Viewers:
    """Pseudonyms that each stand for a user on one UTC day."""

    def __init__(self) -> None:
        key = os.environ.get(KEY_VARIABLE, "")
        self._secret = hashlib.sha256(key.encode(errors="replace")).digest()

    def of(self, user: str, now: float) -> bytes:
        text = f"{int(now // DAY_S)}:{user}".encode(errors="replace")
        return hashlib.blake2b(text, digest_size=16, key=self._secret).digest()


def pack(record: Record) -> bytes:
    """Without the names of the fields, and deflated: a ledger holds many millions."""
    own = vars(record.decision) | {"route": list(vars(record.decision.route).values())}
    text = to_json([record.accounts, *own.values()])
    return Seal(record.decision.id, "bid").close(zlib.compress(text, 1, _WINDOW))


def unpack(auction: str, stored: bytes) -> Record:
    text = zlib.decompress(Seal(auction, "bid").open(stored), _WINDOW)
    accounts, *values = msgspec.json.decode(text)
    own = dict(zip(Decision.__annotations__, values, strict=False))
    route = dict(zip(Route.__annotations__, own["route"], strict=False))
    route["advertisers"] = tuple(route["advertisers"])
    own["route"] = Route(**route)
    return Record(Decision(**own), accounts)
