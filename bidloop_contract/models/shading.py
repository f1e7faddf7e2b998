"""First-price shading: the bid that maximises (value − bid) × P(win | bid, context).

Bids lie on a ladder whose rungs are 1% apart. The log odds of winning at a rung are a gentle
slope, plus a weight for each stretch of 256, 64, 16, 4 and 1 rungs that holds it, for all traffic
and again for each item of the context. Long stretches learn a market's level within tens of
auctions, and single rungs the spikes that round prices and hidden floors make. Each weight has a
variance and takes a diagonal Kalman step. Bids take a hopeful view of what is still uncertain, and
one in twenty strays from the best rung, without which they would settle above a spike.
"""

import hashlib
import io
import json
import math
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Context = Mapping[str, object]

FORMAT = 1
RUNG = math.log(1.01)
_BLOCK = 256
_STRETCHES = np.array([256, 64, 16, 4, 1])
_COUNTS = _BLOCK // _STRETCHES
_CELLS = np.arange(_BLOCK)[:, None] // _STRETCHES + np.cumsum(_COUNTS) - _COUNTS
"""For each rung of a block, where its five weights are."""
_START_VARIANCE = np.repeat([1.0, 0.3, 0.1, 0.06, 0.03], _COUNTS)
_DRIFT = (1e-5, 1e-5, 1e-5, 1e-6, 1e-6)
_CELL_LISTS = _CELLS.tolist()
_SLOPE = 2 * RUNG
_HOPE = 1.5  # in standard deviations
_STRAY_SHARE = 0.05
_STRAY_RUNGS = (-36, 24)
_DEEPEST = 512  # rungs below the value: 1/163 of it
_LADDER = np.exp(RUNG * np.arange(_DEEPEST + 1))
_CONTEXT_SHARE = 0.3  # of the starting variance
_PRICE_MEMORY = 1e-3
_CURVES_KEPT = 2048  # of up to 6 kB each
_ALL_TRAFFIC = ("", "")
_FRESH_TRAFFIC = np.array([0 * _START_VARIANCE, _START_VARIANCE], np.float32)
_FRESH_CONTEXT = _FRESH_TRAFFIC * np.float32(_CONTEXT_SHARE)


Items = tuple[tuple[str, str], ...]


class Quote(NamedTuple):
    bid: float
    surplus: float
    """What the best bid is hoped to gain, by which two auctions can be compared."""


class Shader:
    """Learns from won and lost bids what to bid. It takes any currency unit. Thread-safe.

    Parameters
    ----------
    max_blocks
        The most blocks of 2.7 kB that it keeps, about two for each value in a context. It forgets
        the one that has gone longest without an auction.

    Examples
    --------
    >>> shader, context = Shader(), {"exchange": "a"}
    >>> for _ in range(2000):
    ...     bid = shader.bid(context, value=10.0)
    ...     shader.learn(context, bid, won=bid >= 2.0)
    >>> 2.0 <= shader.bid(context, value=10.0, auction="a1") < 2.5
    True
    """

    def __init__(self, max_blocks: int = 20_000) -> None:
        if max_blocks < 1:
            raise ValueError("max_blocks must be at least 1")
        self._max_blocks = max_blocks
        self._blocks: OrderedDict[tuple[str, str, int], Array] = OrderedDict()
        self._hopes: dict[tuple[Items, range], Array] = {}  # true until the next outcome
        self._origin: float | None = None  # the log of the price at rung 0
        self._priced = [0.0, 0.0]  # the share of lost and of won auctions that told their price
        self._turn = self._learned = 0
        self._lock = threading.Lock()

    def bid(
        self, context: Context, value: float, floor: float = 0.0, *, auction: str | None = None
    ) -> float:
        """From the floor up to the value, or 0 for no bid. A greater value never gives less.

        Whether it strays depends on the auction's id, or else on how many auctions this object
        has learned from. So a copy that only bids must be given the id, or it never explores.
        """
        return self.quote(context, value, floor, auction=auction).bid

    def quote(
        self, context: Context, value: float, floor: float = 0.0, *, auction: str | None = None
    ) -> Quote:
        """The same bid, with its surplus."""
        _check(value=value, floor=floor)
        if value == 0 or value < floor:
            return Quote(0.0, 0.0)
        if self._origin is None:
            bid = max(value / 2, floor)
            return Quote(bid, (value - bid) / 2)
        top = math.floor((math.log(value) - self._origin) / RUNG)
        bottom = min(max(top - _DEEPEST, self._rung(floor)) if floor else top - _DEEPEST, top)
        hopes = self._hope(_items(context), range(bottom // _BLOCK, top // _BLOCK + 1))
        bids = _LADDER[: top - bottom + 1] * math.exp(self._origin + RUNG * bottom)
        bids[0] = max(bids[0], floor)
        surplus = (value - bids) * hopes[bottom % _BLOCK :][: len(bids)]
        best = int(surplus.argmax())
        rung = min(bottom + best + self._stray(auction), top)
        bid = min(max(math.exp(self._origin + RUNG * rung), floor), value)
        return Quote(bid, float(surplus[best]))

    def win_probability(self, context: Context, bid: float) -> float:
        """It is most exact near the bids that were made."""
        _check(bid=bid)
        if bid == 0 or self._origin is None:
            return 0.5 if bid else 0.0
        number, within = divmod(self._rung(bid), _BLOCK)
        with self._lock:
            odds, _ = self._curve(_items(context), range(number, number + 1))
        return _sigmoid(float(odds[within]))

    def learn(
        self, context: Context, bid: float, won: bool, minimum_to_win: float | None = None
    ) -> None:
        """Take in one auction's outcome, with the least that would have won if that is known."""
        _check(bid=bid, minimum_to_win=minimum_to_win or 0.0)
        if won not in (True, False):
            raise ValueError(f"won must be True or False, not {won!r}")
        if bid == 0:
            return
        with self._lock:
            if self._origin is None:
                self._origin = math.log(bid) - RUNG * _BLOCK / 2
            self._learned += 1
            self._hopes.clear()
            items, rung = _items(context), self._rung(bid)
            self._step(items, rung, bool(won))
            for other in self._other_rungs(rung, bool(won), minimum_to_win is not None):
                price = math.exp(self._origin + RUNG * other)
                self._step(items, other, price >= (minimum_to_win or 0.0))

    def to_bytes(self) -> bytes:
        with self._lock:
            facts: dict[str, Any] = {
                "format": FORMAT,
                "origin": self._origin,
                "max_blocks": self._max_blocks,
            }
            facts |= {"priced": self._priced, "turn": self._turn, "keys": list(self._blocks)}
            text, blocks = json.dumps(facts), np.array(list(self._blocks.values()), np.float32)
        file = io.BytesIO()
        np.savez(file, facts=np.frombuffer(text.encode(), np.uint8), blocks=blocks)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
                facts, blocks = json.loads(arrays["facts"].tobytes()), arrays["blocks"]
        except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile):
            raise ValueError("these bytes are not a whole shader") from None
        if facts["format"] != FORMAT:
            raise ValueError(f"the shader has format {facts['format']}, and this is {FORMAT}")
        shader = cls(facts["max_blocks"])
        shader._origin, shader._priced, shader._turn = (
            facts["origin"],
            facts["priced"],
            facts["turn"],
        )
        shader._blocks.update(zip(map(tuple, facts["keys"]), map(np.copy, blocks), strict=True))
        return shader

    def _stray(self, auction: str | None) -> int:
        draw = self._learned * math.sqrt(7) % 1
        if auction is not None:
            digest = hashlib.blake2b(str(auction).encode(errors="replace"), digest_size=4).digest()
            draw = int.from_bytes(digest) / 2**32
        low, high = _STRAY_RUNGS
        return (
            round(low + (high - low) * (1 - draw) / _STRAY_SHARE) if 1 - draw < _STRAY_SHARE else 0
        )

    def _rung(self, price: float) -> int:
        return round((math.log(price) - (self._origin or 0.0)) / RUNG)

    def _hope(self, items: Items, numbers: range) -> Array:
        """A hopeful view of the chance of winning at each rung of these blocks."""
        if (hope := self._hopes.get((items, numbers))) is None:
            with self._lock:
                odds, variance = self._curve(items, numbers)
                if len(self._hopes) >= _CURVES_KEPT:
                    self._hopes.clear()
                hope = 1 / (1 + np.exp(-odds - _HOPE * np.sqrt(variance)))
                self._hopes[items, numbers] = hope
        return hope

    def _curve(self, items: Items, numbers: range) -> tuple[Array, Array]:
        """The log odds of winning at each rung of these blocks, and their variance."""
        blocks = [[self._blocks.get((*item, n), _fresh(item)) for n in numbers] for item in items]
        sums = np.array(blocks).sum(axis=0).take(_CELLS.T, axis=2).sum(axis=2)
        odds = sums[:, 0].ravel() + _slope(np.arange(numbers.start * _BLOCK, numbers.stop * _BLOCK))
        return np.maximum(odds, -30), sums[:, 1].ravel()

    def _step(self, items: Items, rung: int, won: bool) -> None:
        """With h = p(1 − p) and d = 1 / (1 + h·Σv): w += v·(y − p)·d, and v += h·(q − v²·d)."""
        cells = _CELL_LISTS[rung % _BLOCK]
        # For so few numbers, plain Python is several times as fast as numpy.
        blocks: list[Any] = [self._block(item, rung // _BLOCK).data for item in items]
        p = _sigmoid(sum([block[0, cell] for block in blocks for cell in cells]) + _slope(rung))
        h = p * (1 - p)
        d = 1 / (1 + h * sum([block[1, cell] for block in blocks for cell in cells]))
        for block in blocks:
            for cell, drift in zip(cells, _DRIFT, strict=True):
                v = block[1, cell]
                block[0, cell] += v * (won - p) * d
                block[1, cell] = v + h * (drift - v * v * d)

    def _block(self, item: tuple[str, str], number: int) -> Array:
        key = (*item, number)
        if (block := self._blocks.get(key)) is None:
            block = self._blocks[key] = _fresh(item).copy()
            if len(self._blocks) > self._max_blocks:
                self._blocks.popitem(last=False)
        self._blocks.move_to_end(key)
        return block

    def _other_rungs(self, rung: int, won: bool, priced: bool) -> list[int]:
        """Bids that were not made, whose outcome a known price tells.

        An exchange that tells it on wins only would make them all look like winners. So prices
        are used only as often as the outcome that has them less often allows.
        """
        self._priced[won] += _PRICE_MEMORY * (priced - self._priced[won])
        if not priced:
            return []
        self._turn += 1
        # Irrational steps spread evenly, and need no random state.
        keep, near, far = (self._turn * math.sqrt(prime) % 1 for prime in (2, 3, 5))
        if keep * self._priced[won] >= min(self._priced):
            return []
        return [rung + round(40 * (near - 0.5)), rung + round(300 * (far - 0.6))]


def _items(context: Context) -> Items:
    known = [(str(name), str(value)) for name, value in context.items() if value is not None]
    return (_ALL_TRAFFIC, *sorted(known))


def _fresh(item: tuple[str, str]) -> Array:
    return _FRESH_TRAFFIC if item is _ALL_TRAFFIC else _FRESH_CONTEXT


def _slope(rung: Any) -> Any:
    return _SLOPE * (rung - _BLOCK / 2)


def _sigmoid(odds: float) -> float:
    return 1 / (1 + math.exp(-max(odds, -30.0)))


def _check(**amounts: float) -> None:
    for name, amount in amounts.items():
        if not 0 <= amount < math.inf:
            raise ValueError(f"{name} must be a finite number from 0 up, not {amount!r}")
