"""Where several bidders keep one account of a budget."""

import json
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing
from os import PathLike
from typing import Protocol

Account = dict[str, float]


class Ledger(Protocol):
    """Any store with an atomic, durable read-modify-write, such as a row lock in PostgreSQL."""

    def update(self, key: str, change: Callable[[Account], Account]) -> Account:
        """Replace an account, empty if it is new, with `change` of it, and return the result."""


class MemoryLedger:
    """For simulations and tests. A restart forgets what was spent."""

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self._lock = threading.Lock()

    def update(self, key: str, change: Callable[[Account], Account]) -> Account:
        with self._lock:
            account = self.accounts[key] = change(self.accounts.get(key, {}))
        return account


class SqliteLedger:
    """A ledger in a file, for the bidders of one machine. Not for a network file system."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self._path = path

    def update(self, key: str, change: Callable[[Account], Account]) -> Account:
        with closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE")
            database.execute(
                "CREATE TABLE IF NOT EXISTS accounts (key TEXT PRIMARY KEY, json TEXT)"
            )
            found = database.execute("SELECT json FROM accounts WHERE key = ?", [key]).fetchone()
            account = change(json.loads(found[0]) if found else {})
            database.execute("REPLACE INTO accounts VALUES (?, ?)", [key, json.dumps(account)])
            database.execute("COMMIT")
        return account
