"""When the shader hears of each bid, and when a bid without a notice is given up.

Outcomes are taught in the order of their bids. Otherwise a win would be known long before the
silence that stands for a loss, or a loss long before a late win, and the curve would lean.
"""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile

from bidloop.bidder.budgeting.notices import Feed, Notices
from bidloop.bidder.ledgers.base import Fate, FleetLedger
from bidloop.bidder.pricing.supply_paths import Shading
from bidloop_contract.models.shading import Context

MAX_WAITING = 100_000
"""In each queue. Further bids teach nothing, which leaves a fair sample, and keep their views."""
_PATIENCE = 2  # times the usual delay, which is itself too short while a route is new

Queue = tuple[str, int]


@dataclass(slots=True)
class BidFeedback:
    key: bytes
    route: str
    at: float
    wait_s: float
    """How long the seller says that its notice may take."""
    bid: float
    context: Context
    shader: Shading | None
    capped: bool
    fate: Fate = Fate.OPEN
    minimum: float | None = None
    silent: bool = False
    """Its hold has ended without a notice."""

    @property
    def queue(self) -> Queue:
        """A bid that may take an hour must not hold up those that take a minute."""
        return self.route, int(self.wait_s).bit_length()

    def is_overdue(self, usual_s: float, now: float) -> bool:
        return now >= self.at + max(_PATIENCE * usual_s, self.wait_s)


class ShaderFeedback:
    """Thread-safe, but `note_silence` and `sync` belong to one thread at a time."""

    def __init__(self, ledger: FleetLedger, notices: Notices) -> None:
        self._ledger, self._notices = ledger, notices
        self._waiting: defaultdict[Queue, deque[BidFeedback]] = defaultdict(deque)
        self._views: defaultdict[Queue, deque[BidFeedback]] = defaultdict(deque)
        self._lock = threading.Lock()

    def add(self, feedback: BidFeedback) -> None:
        with self._lock:
            if len(waiting := self._waiting[feedback.queue]) < MAX_WAITING:
                waiting.append(feedback)

    def note_silence(self, feedback: BidFeedback) -> None:
        feedback.silent = True
        if feedback.capped and len(views := self._views[feedback.queue]) < MAX_WAITING:
            views.append(feedback)

    def sync(self, now: float) -> None:
        """Give up the bids that are overdue, and teach what is known."""
        self._free_views(now)
        for queue in list(self._waiting):
            feed = self._notices.feed(queue[0])
            with self._lock:
                ready = list(takewhile(_readiness(feed, now), self._waiting[queue]))
            overdue = [feedback for feedback in ready if feedback.fate is Fate.OPEN]
            found = self._ledger.advance([feedback.key for feedback in overdue], Fate.OPEN)
            for feedback, stored in zip(overdue, found, strict=True):
                feedback.shader = feedback.shader if stored else None
                feedback.fate = max(stored.fate, Fate.LAPSED) if stored else Fate.LAPSED
            self.teach(queue)

    def teach(self, queue: Queue, most: int = MAX_WAITING) -> None:
        feed = self._notices.feed(queue[0])
        for feedback in islice(iter(partial(self._next, queue), None), most):
            if feedback.shader and not feed.spoils(feedback.at):
                won = feedback.fate is Fate.WON
                feedback.shader.learn(feedback.context, feedback.bid, won, feedback.minimum)

    def _next(self, queue: Queue) -> BidFeedback | None:
        with self._lock:
            waiting = self._waiting[queue]
            return waiting.popleft() if waiting and waiting[0].fate is not Fate.OPEN else None

    def _free_views(self, now: float) -> None:
        """Only a later bid's notice shows that silence meant a loss. In an outage, views stay."""
        lapsed = []
        for (route, _), views in self._views.items():
            feed = self._notices.feed(route)
            usual_s = feed.usual_s
            while views and views[0].at <= feed.reached and views[0].is_overdue(usual_s, now):
                if not feed.spoils((feedback := views.popleft()).at):
                    lapsed.append(feedback.key)
        self._ledger.advance(lapsed, Fate.LAPSED)


def _readiness(feed: Feed, now: float) -> Callable[[BidFeedback], bool]:
    usual_s = feed.usual_s if feed.delays else math.inf

    def is_ready(feedback: BidFeedback) -> bool:
        is_over = feedback.is_overdue(usual_s, now) or feed.spoils(feedback.at)
        return feedback.fate is not Fate.OPEN or (feedback.silent and is_over)

    return is_ready
