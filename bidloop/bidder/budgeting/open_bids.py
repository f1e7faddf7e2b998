"""Bids that wait for their outcome, and what each outcome changes."""

import logging
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from bidloop.bidder.budgeting.account import BudgetAccount, Win
from bidloop.bidder.budgeting.lease import Lease, check_amount
from bidloop.bidder.budgeting.notices import Notices
from bidloop.bidder.budgeting.records import Record, Viewers, key_of, pack, unpack
from bidloop.bidder.decisions import Decision
from bidloop.bidder.ledgers.base import Account, Fate, FleetLedger, StoredBid, View
from bidloop.bidder.pricing.shader_feedback import BidFeedback, ShaderFeedback
from bidloop.bidder.pricing.supply_paths import Shading
from bidloop.bidder.selection.creatives import Evidence
from bidloop_contract.openrtb.billing import NOTICE_S

_CATCH_UP_S = 60  # after an outage, for the other bidders to store the bids that they made in it

_log = logging.getLogger("bidloop.bidder")


@dataclass(slots=True)
class _Hold:
    feedback: BidFeedback
    leases: Sequence[Lease]
    amount: float
    learning: bool
    record: bytes

    def release(self, fate: Fate, cost: float = 0.0) -> None:
        for lease in self.leases:
            lease.release(self.amount, self.feedback.route, fate, cost, learning=self.learning)


class OpenBids:
    """Thread-safe. The ledger has every bid of the fleet, and this has the holds of its own.

    After a failure the ledger is left alone until the next `sync`, so that no bid waits for it.
    """

    def __init__(self, ledger: FleetLedger) -> None:
        self.ledger, self.notices, self.evidence = ledger, Notices(ledger), Evidence(ledger)
        self.outage: str | None = None
        """Why the ledger is away."""
        self.now = 0.0
        """The time of the latest request or sync, by which a notice's delay is measured."""
        self._holds: OrderedDict[bytes, _Hold] = OrderedDict()
        self._feedback, self._viewers = ShaderFeedback(ledger, self.notices), Viewers()
        self._unplaced: OrderedDict[bytes, tuple[bytes, int]] = OrderedDict()
        self._unclaimed: OrderedDict[bytes, tuple[Record, float]] = OrderedDict()
        self._unanswered: set[bytes] = set()  # wins that the ledger may have taken after a timeout
        self._back_at = -math.inf
        self._uncharged: deque[tuple[str, Win]] = deque()
        self._lock, self._syncing = threading.Lock(), threading.Lock()

    def __contains__(self, auction: str) -> bool:
        return key_of(auction) in self._holds

    def views(self, user: str, now: float) -> dict[str, int] | None:
        """Today's by campaign, over all bidders. None while the ledger is away."""
        with suppress(OSError), self.using_ledger():
            return self.ledger.views(self._viewers.of(user, now))
        return None

    def place(
        self,
        decision: Decision,
        leases: Sequence[Lease],
        shader: Shading,
        cap: int | None,
    ) -> str | None:
        """Set the money and the view aside, or say why not."""
        key, route, now = key_of(decision.id), decision.route.key, decision.time
        record = pack(Record(decision, [(lease.key, lease.start) for lease in leases]))
        feedback = BidFeedback(
            key, route, now, decision.wait_s, decision.bid, decision.context, shader, bool(cap)
        )
        hold = _Hold(feedback, [], decision.cost(), decision.learning, record)
        for lease in leases:
            if not lease.take(hold.amount, route, now, learning=hold.learning):
                hold.release(Fate.LOST)
                return "no budget" if lease.allows(route) else "no notices"
            hold.leases = [*hold.leases, lease]
        user = decision.user or ""
        view = View(self._viewers.of(user, now), decision.campaign, cap) if cap else None
        if refusal := self._store(key, record, view, now, NOTICE_S + int(decision.wait_s)):
            hold.release(Fate.LOST)
            return refusal
        with self._lock:
            earlier = self._holds.pop(key, None)  # which another bidder was told is lost
            self._holds[key] = hold
        if earlier:
            earlier.release(Fate.LOST)
        self._feedback.add(feedback)
        return None

    def won(self, auction: str, price: float | None, minimum: float | None) -> Decision | None:
        check_amount(price or 0.0)
        check_amount(minimum or 0.0)
        key, record = key_of(auction), None
        try:
            record = self._advance(auction, Fate.WON)
            hold = self._end_hold(key)
        except OSError:
            if key in self._unclaimed:
                return None
            if (hold := self._end_hold(key)) is None:
                raise
            own = unpack(auction, hold.record)
            self._unclaimed[key] = own, own.decision.cost(price)
            self._settle(hold, Fate.WON, own.decision.cost(price), minimum)
            return own.decision
        cost = record.decision.cost(price) if record else 0.0
        if record:
            self._charge(record, cost)
        if hold:
            self._settle(hold, Fate.WON, cost if record else hold.amount, minimum)
        return record.decision if record else None

    def lost(self, auction: str, minimum: float | None, *, teaches: bool = True) -> Decision | None:
        check_amount(minimum or 0.0)
        key, record = key_of(auction), None
        try:
            record = self._advance(auction, Fate.LOST)
            # Without a record, another bidder has had a notice. The hold's end will show which.
            hold = self._end_hold(key) if record else None
        except OSError:
            if hold := self._end_hold(key):
                record = unpack(auction, hold.record)
        if hold:
            hold.feedback.shader = hold.feedback.shader if teaches else None
            self._settle(hold, Fate.LOST, 0.0, minimum)
        return record.decision if record else None

    def sync(self, now: float) -> None:
        """End the holds that are over, and tell the ledger what it has missed."""
        with self._syncing, self.using_ledger(even_if_away=True):
            self.now = now
            self.ledger.sweep(now)
            if self.outage:
                self.notices.sync(now)  # a trial, before bids wait for the ledger again
            self._catch_up()
            self._end_holds(now)
            self.notices.sync(now)
            self._feedback.sync(now)
            self.evidence.sync(now)

    @contextmanager
    def using_ledger(self, *, even_if_away: bool = False) -> Iterator[None]:
        """Any failure becomes an `OSError`, since a ledger of one's own may raise anything."""
        if self.outage and not even_if_away:
            raise OSError(self.outage)
        try:
            yield
        except Exception as error:
            if self.outage is None:
                _log.warning("The ledger is away, so bids stop when the leases run out: %r", error)
            self.outage = str(error) or repr(error)
            raise OSError(self.outage) from error

    def _store(self, key: bytes, record: bytes, view: View | None, now: float, keep_s: int) -> str:
        try:
            with self.using_ledger():
                placed = self.ledger.place(key, record, view, now, keep_s)
        except OSError:
            if view:
                return "no ledger"
            self._unplaced[key], placed = (record, keep_s), True
        return "" if placed else "capped" if view else "repeat"

    def _advance(self, auction: str, fate: Fate) -> Record | None:
        """The bid, unless it is unknown or has had that fate already."""
        if (key := key_of(auction)) in self._unplaced or key in self._unclaimed:
            raise OSError("the ledger has yet to hear of this bid")
        with self.using_ledger():
            try:
                (stored,) = self.ledger.advance([key], fate)
            except TimeoutError:
                if fate is Fate.WON:
                    self._unanswered.add(key)
                raise
            if stored is None and (hold := self._holds.get(key)):  # the ledger has lost it
                self.ledger.place(key, hold.record, None, self.now, NOTICE_S)
                (stored,) = self.ledger.advance([key], fate)
        if stored is None:
            if self.now < self._back_at + _CATCH_UP_S:
                raise OSError("the ledger is just back, and may yet hear of this bid")
            return None
        is_new = self._is_first(key, stored) if fate is Fate.WON else stored.fate < fate
        return unpack(auction, stored.record) if is_new else None

    def _is_first(self, key: bytes, before: StoredBid) -> bool:
        """Whether this is the first word of a win that counts."""
        with self._lock:
            is_first = before.fate < Fate.WON or key in self._unanswered
            self._unanswered.discard(key)
        return is_first

    def _end_hold(self, key: bytes) -> _Hold | None:
        with self._lock:
            return self._holds.pop(key, None)

    def _settle(self, hold: _Hold, fate: Fate, cost: float, minimum: float | None) -> None:
        hold.release(fate, cost)
        hold.feedback.fate, hold.feedback.minimum = fate, minimum
        self._feedback.teach(hold.feedback.queue, most=2)  # a backlog is left to `sync`

    def _charge(self, record: Record, cost: float) -> None:
        """At once, so that a crash loses no charge."""
        decision, route = record.decision, record.decision.route.key
        of_outage = self.notices.feed(route).spoils(decision.time)
        value = None if decision.learning else decision.value * decision.quantity
        for key, start in record.accounts:
            self._uncharged.append((key, Win(route, decision.time - start, cost, value, of_outage)))
        self.notices.heard(route, decision.cost(), decision.time, self.now)
        self.evidence.add(decision)
        with suppress(OSError), self.using_ledger():
            self._send_charges()

    def _send_charges(self) -> None:
        while True:
            try:
                key, win = self._uncharged.popleft()
            except IndexError:
                return
            try:
                self.ledger.update(key, partial(_charged, win))
            except BaseException:
                self._uncharged.append((key, win))
                raise

    def _catch_up(self) -> None:
        if self.outage:
            _log.warning("The ledger is back.")
            self._back_at = self.now
        self.outage = None
        for key, (record, keep_s) in list(self._unplaced.items()):
            self.ledger.place(key, record, None, self.now, keep_s)
            self._unplaced.pop(key, None)
        for key, (own, cost) in list(self._unclaimed.items()):
            (stored,) = self.ledger.advance([key], Fate.WON)
            del self._unclaimed[key]
            if stored is None or self._is_first(key, stored):
                self._charge(own, cost)
        self._send_charges()

    def _end_holds(self, now: float) -> None:
        with self._lock:
            over = list(takewhile(partial(_is_over, now), self._holds.values()))
        found = self.ledger.advance([hold.feedback.key for hold in over], Fate.OPEN)
        for hold, stored in zip(over, found, strict=True):
            if self._end_hold(hold.feedback.key):
                hold.feedback.fate = fate = stored.fate if stored else Fate.OPEN
                hold.release(fate, hold.amount)
                if fate < Fate.LOST:
                    route = hold.feedback.route
                    amount = hold.amount * hold.leases[0].weight(route)
                    self.notices.missed(route, amount, hold.feedback.at)
                    self._feedback.note_silence(hold.feedback)


def _is_over(now: float, hold: _Hold) -> bool:
    return hold.feedback.at + hold.leases[0].hold_s <= now


def _charged(win: Win, stored: Account) -> Account:
    account = BudgetAccount.of(stored)
    account.charge(win)
    return account.stored()
