"""A ledger for the bidders of several machines."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from bidloop.bidder.ledgers.base import (
    VIEWS_KEPT_S,
    Account,
    Change,
    Fate,
    FleetLedger,
    StoredBid,
    View,
)

# Stores each account that is still as it was read, and returns which those were.
_SWAP = """
local stored = {}
for n, key in ipairs(KEYS) do
  stored[n] = (redis.call('GET', key) or '{}') == ARGV[2 * n - 1] and 1 or 0
  if stored[n] == 1 then redis.call('SET', key, ARGV[2 * n]) end
end
return stored
"""
# A bid is its fate as one digit, and then in MessagePack its record, viewer and campaign.
_PLACE = f"""
local bid, viewer, record, keep_s, campaign, cap = KEYS[1], KEYS[2], unpack(ARGV)
local fate = tonumber(redis.call('GETRANGE', bid, 0, 0))
if fate == {Fate.OPEN} or fate == {Fate.WON} then return 0 end
if viewer then
  if tonumber(redis.call('HGET', viewer, campaign) or 0) >= tonumber(cap) then return 0 end
  redis.call('HINCRBY', viewer, campaign, 1)
  redis.call('EXPIRE', viewer, {VIEWS_KEPT_S})
end
redis.call('SET', bid, {Fate.OPEN} .. cmsgpack.pack({{record, viewer, campaign}}), 'EX', keep_s)
return 1
"""
_ADVANCE = f"""
local fate, found = tonumber(ARGV[1]), {{}}
local function is_view(f) return (f == {Fate.OPEN} or f == {Fate.WON}) and 1 or 0 end
for n, key in ipairs(KEYS) do
  local bid = redis.call('GET', key)
  found[n] = false
  if bid then
    local before = tonumber(bid:sub(1, 1))
    local record, viewer, campaign = unpack(cmsgpack.unpack(bid:sub(2)))
    if fate > before then
      redis.call('SETRANGE', key, 0, fate)
      if viewer and redis.call('HEXISTS', viewer, campaign) == 1 then
        redis.call('HINCRBY', viewer, campaign, is_view(fate) - is_view(before))
      end
    end
    found[n] = {{before, fate > {Fate.LAPSED} and record or ''}}
  end
end
return found
"""
_BATCH = 250  # keys to a script, since bids wait for its end
_TRIES = 100


class ValkeyLedger(FleetLedger):
    """A ledger on a Valkey or Redis server. It needs the extra `valkey`.

    Parameters
    ----------
    url
        Like "valkey://:password@host:6379/0", with "valkeys" for TLS.
    prefix
        What all keys start with.
    timeout_s
        A call fails after so long.
    client
        More options for valkey-py.

    Examples
    --------
    >>> ledger = ValkeyLedger("valkey://127.0.0.1:6379")
    >>> ledger.update("shoes", lambda account: {"spent": account.get("spent", 0) + 2.5})
    {'spent': 2.5}
    """

    def __init__(
        self,
        url: str = "valkey://127.0.0.1:6379",
        prefix: str = "bidloop",
        *,
        timeout_s: float = 0.5,
        client: Mapping[str, Any] | None = None,
    ) -> None:
        try:
            import valkey
        except ImportError:
            raise ImportError(
                "ValkeyLedger needs the extra [valkey] of bidloop or bidloop-client"
            ) from None

        patience = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), timeout_s)
        self._server: Any = valkey.Valkey.from_url(url, **patience | dict(client or {}))
        self._errors, self._prefix = valkey.exceptions, prefix.encode()
        self._swap, self._place, self._advance = map(
            self._server.register_script, (_SWAP, _PLACE, _ADVANCE)
        )

    def update(self, key: str, change: Change) -> Account:
        return self.update_many({key: change})[key]

    def update_many(self, changes: Mapping[str, Change]) -> dict[str, Account]:
        accounts: dict[str, Account] = {}
        for _ in range(_TRIES):
            if not (left := [key for key in changes if key not in accounts]):
                return accounts
            for start in range(0, len(left), _BATCH):
                accounts |= self._try({key: changes[key] for key in left[start : start + _BATCH]})
        raise OSError("the ledger is too busy: other bidders kept changing an account")

    def place(self, key: bytes, record: bytes, view: View | None, now: float, keep_s: int) -> bool:
        keys, values = [self._key(b"bid", key)], [record, keep_s]
        if view:
            keys.append(self._key(b"views", view.viewer))
            values += [view.campaign, view.cap]
        return bool(self._call(self._place, keys, values))

    def advance(self, keys: Sequence[bytes], fate: Fate) -> list[StoredBid | None]:
        found, names = [], [self._key(b"bid", key) for key in keys]
        for start in range(0, len(names), _BATCH):
            found += self._call(self._advance, names[start : start + _BATCH], [int(fate)])
        return [bid and StoredBid(Fate(bid[0]), bid[1]) for bid in found]

    def views(self, viewer: bytes) -> dict[str, int]:
        counts = self._call(self._server.hgetall, self._key(b"views", viewer))
        return {campaign.decode(): int(count) for campaign, count in counts.items()}

    def _try(self, changes: Mapping[str, Change]) -> dict[str, Account]:
        """Those accounts that nobody else changed meanwhile."""
        names = [self._key(b"account", key.encode()) for key in changes]
        accounts, texts = {}, []
        for key, found in zip(changes, self._call(self._server.mget, names), strict=True):
            accounts[key] = changes[key](msgspec.json.decode(found or b"{}"))
            texts += [found or b"{}", msgspec.json.encode(accounts[key], enc_hook=float)]
        stored = self._call(self._swap, names, texts)
        return {key: accounts[key] for key, done in zip(changes, stored, strict=True) if done}

    def _key(self, kind: bytes, name: bytes) -> bytes:
        return b":".join((self._prefix, kind, name))

    def _call(self, command: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return command(*arguments)
        except self._errors.TimeoutError as error:
            raise TimeoutError(f"the ledger does not answer: {error}") from None
        except self._errors.ValkeyError as error:
            raise OSError(f"the ledger cannot be used: {error}") from None
