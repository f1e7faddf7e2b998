"""Records as the flat numbers of a ledger, under keys like "silent/adx" or "hours.9/adx"."""

from collections.abc import Mapping
from typing import Any, TypeVar

from bidloop.bidder.ledgers.base import Account

_Record = TypeVar("_Record")


def flatten(records: Mapping[str, Any]) -> Account:
    """The records are dataclasses of numbers and of dicts of numbers by int. Zeros are left out."""
    account = Account()
    for owner, record in records.items():
        for name, value in vars(record).items():
            if isinstance(value, dict):
                account |= {f"{name}.{at}/{owner}": number for at, number in value.items()}
            elif value:
                account[f"{name}/{owner}"] = value
    return account


def unflatten(account: Account, kind: type[_Record]) -> dict[str, _Record]:
    """The records of one kind. Kinds that share an account share no field's name."""
    records: dict[str, _Record] = {}
    for key, number in account.items():
        path, has_owner, owner = key.partition("/")
        name, _, at = path.partition(".")
        if has_owner and name in kind.__annotations__:
            record = records[owner] = records.get(owner) or kind()
            if at:
                getattr(record, name)[int(at)] = number
            else:
                setattr(record, name, number)
    return records
