"""A ledger for the bidders of one machine."""

import json
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from os import PathLike

from bidloop.bidder.ledgers.base import (
    VIEWS_KEPT_S,
    Account,
    Change,
    Fate,
    FleetLedger,
    StoredBid,
    View,
)

_SCHEMA = """
PRAGMA synchronous = NORMAL;
PRAGMA wal_autocheckpoint = 20000;
CREATE TABLE IF NOT EXISTS accounts (key TEXT PRIMARY KEY, json TEXT);
CREATE TABLE IF NOT EXISTS bids (key BLOB UNIQUE, fate, record, viewer, campaign, until);
CREATE TABLE IF NOT EXISTS views (viewer, campaign, count, until, UNIQUE (viewer, campaign));
CREATE INDEX IF NOT EXISTS bids_by_age ON bids (until);
CREATE INDEX IF NOT EXISTS views_by_age ON views (until);
"""
_COUNT = """
INSERT INTO views VALUES (?, ?, 1, ?)
ON CONFLICT (viewer, campaign) DO UPDATE SET count = count + 1 WHERE count < ?
"""
_BATCH = 200  # rows to a transaction, since bids wait for its end
_PATIENCE_S = 5


class SqliteLedger(FleetLedger):
    """A ledger in a file, for the bidders of one machine. Not for a network file system.

    Parameters
    ----------
    path
        The file, which is made if it is not there.

    Examples
    --------
    >>> ledger = SqliteLedger("budgets.db")
    >>> ledger.update("shoes", lambda account: {"spent": account.get("spent", 0) + 2.5})
    {'spent': 2.5}
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self._path, self._local = path, threading.local()

    def update(self, key: str, change: Change) -> Account:
        return self.update_many({key: change})[key]

    def update_many(self, changes: Mapping[str, Change]) -> dict[str, Account]:
        accounts, keys = {}, list(changes)
        for start in range(0, len(keys), _BATCH):
            with self._transaction() as sql:
                for key in keys[start : start + _BATCH]:
                    row = sql.execute("SELECT json FROM accounts WHERE key = ?", [key]).fetchone()
                    accounts[key] = account = changes[key](json.loads(row[0]) if row else {})
                    sql.execute("REPLACE INTO accounts VALUES (?, ?)", [key, json.dumps(account)])
        return accounts

    def place(self, key: bytes, record: bytes, view: View | None, now: float, keep_s: int) -> bool:
        viewer, campaign, cap = view or (None, None, 0)
        with self._transaction() as sql:
            row = sql.execute("SELECT fate FROM bids WHERE key = ?", [key]).fetchone()
            if row and Fate(row[0]).is_view:
                return False
            if (
                view
                and not sql.execute(_COUNT, [viewer, campaign, now + VIEWS_KEPT_S, cap]).rowcount
            ):
                return False
            bid = key, Fate.OPEN, record, viewer, campaign, now + keep_s
            sql.execute("REPLACE INTO bids VALUES (?, ?, ?, ?, ?, ?)", bid)
        return True

    def advance(self, keys: Sequence[bytes], fate: Fate) -> list[StoredBid | None]:
        found = []
        for start in range(0, len(keys), _BATCH):
            with self._transaction() as sql:
                found += [_advance(sql, key, fate) for key in keys[start : start + _BATCH]]
        return found

    def views(self, viewer: bytes) -> dict[str, int]:
        with self._connection() as sql:
            return dict(sql.execute("SELECT campaign, count FROM views WHERE viewer = ?", [viewer]))

    def sweep(self, now: float) -> None:
        with self._connection() as sql:
            for table in ("bids", "views"):
                old = f"SELECT rowid FROM {table} WHERE until < ? LIMIT {_BATCH}"
                while sql.execute(f"DELETE FROM {table} WHERE rowid IN ({old})", [now]).rowcount:
                    pass
            sql.execute("PRAGMA wal_checkpoint(PASSIVE)")  # which flushes to the disk

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """One for each thread, and a new one after a fork."""
        local = self._local
        try:
            if getattr(local, "process", None) != os.getpid():
                local.sql = sqlite3.connect(self._path, _PATIENCE_S, isolation_level=None)
                with suppress(sqlite3.OperationalError):  # another bidder is making that change
                    local.sql.execute("PRAGMA journal_mode = WAL")
                local.sql.executescript(_SCHEMA)
                local.process = os.getpid()
            yield local.sql
        except sqlite3.DatabaseError as error:
            raise OSError(f"the ledger {self._path} cannot be used: {error}") from None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as sql, sql:
            sql.execute("BEGIN IMMEDIATE")
            yield sql


def _advance(sql: sqlite3.Connection, key: bytes, fate: Fate) -> StoredBid | None:
    query = "SELECT fate, record, viewer, campaign FROM bids WHERE key = ?"
    if (row := sql.execute(query, [key]).fetchone()) is None:
        return None
    before, record, view = Fate(row[0]), row[1], row[2:]
    if fate > before:
        sql.execute("UPDATE bids SET fate = ? WHERE key = ?", [fate, key])
        sql.execute(
            "UPDATE views SET count = max(count + ?, 0) WHERE viewer = ? AND campaign = ?",
            [fate.is_view - before.is_view, *view],
        )
    return StoredBid(before, record if fate > Fate.LAPSED else b"")
