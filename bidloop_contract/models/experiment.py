"""An experiment as bidders know it: its cells, and which one a user is in. A light module."""

import hashlib
from bisect import bisect_right
from collections import Counter
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, Self

from pydantic import AwareDatetime, BaseModel, Field, StrictInt, model_validator

from bidloop_contract.config.section import Section

BUCKETS = 10_000
MAX_CELLS = 50
MAX_CELL_VERSIONS = 4
"""A bidder holds each of them in memory."""


def bucket(salt: str, key: str) -> int:
    """The first six bytes of SHA-256 over the UTF-8 of `salt:key`, big-endian, modulo 10,000.

    >>> bucket("spring", "user-1")
    4233
    """
    digest = hashlib.sha256(f"{salt}:{key}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:6]) % BUCKETS


class Cell(Section):
    """A share of users, with the version and the policy that bid for them."""

    name: str = Field(min_length=1, max_length=64)
    """How reports and logs call the cell."""
    share: float = Field(gt=0, lt=1)
    """Its share of users, in steps of 0.0001. The shares add up to 1."""
    holdout: bool = False
    """Its users see no ads. Bidders work out the bid, and log it instead of making it."""
    version: int | None = Field(default=None, ge=1)
    """The model version that scores it. By default the current one, with any canary."""
    value: Literal["attributed", "incremental"] = "attributed"
    """What an impression is worth: the model's expected value, or the part that the ad causes."""
    factor: float = Field(default=1.0, gt=0, le=100)
    """What to multiply that value by."""
    policy: str | None = Field(default=None, max_length=64)
    """The name of a way of bidding that your bidder defines."""
    budget: float | None = Field(default=None, gt=0, le=1)
    """Its share of each budget. By default, cells that bid share what is left as they do users."""

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if abs(self.share * BUCKETS - round(self.share * BUCKETS)) > 1e-6:
            raise ValueError(f'the share of "{self.name}" must be a multiple of 0.0001')
        if self.holdout and self.budget:
            raise ValueError(f'"{self.name}" is a holdout and spends nothing. Remove its budget')
        return self

    @property
    def bidding(self) -> str:
        """All that makes its policy, in words."""
        factor = f"× {self.factor:g}" if self.factor != 1 else None
        return " ".join(filter(None, [self.policy, self.value, factor]))


class Design(Section):
    """The part of [experiment] that travels to bidders."""

    name: str = Field(min_length=1, max_length=64)
    """What the experiment is called."""
    salt: str | None = Field(default=None, min_length=1, max_length=64)
    """Another salt deals the users anew. By default, the name."""
    start: AwareDatetime | None = None
    """When cells begin to differ, such as 2026-03-01T00:00:00Z. Earlier revenue cuts variance."""
    end: AwareDatetime | None = None
    """When they cease to."""
    cells: tuple[Cell, ...] = Field(min_length=2, max_length=MAX_CELLS)

    @model_validator(mode="after")
    def _cells_fit_together(self) -> Self:
        if twice := [n for n, count in Counter(c.name for c in self.cells).items() if count > 1]:
            raise ValueError(f'two cells are called "{twice[0]}". Rename one')
        if self._edges[-1] != BUCKETS:
            raise ValueError(f"the cells' shares add up to {self._edges[-1] / BUCKETS:g}, not 1")
        if sum(cell.holdout for cell in self.cells) > 1:
            raise ValueError("only one cell can be the holdout")
        budgets = [cell.budget for cell in self.cells if not cell.holdout]
        given = sum(filter(None, budgets))
        if given > 1 - 1e-9 if None in budgets else abs(given - 1) > 1e-9:
            raise ValueError(
                f"the cells' budgets add up to {given:g}. They must make 1, or leave something "
                "for the cells that state none"
            )
        if len(self.versions) > MAX_CELL_VERSIONS:
            raise ValueError(f"cells can name at most {MAX_CELL_VERSIONS} versions")
        if self.start and self.end and self.end <= self.start:
            raise ValueError("end must come after start")
        return self

    def cell_of(self, user: str) -> Cell:
        """Cells take up the buckets in the order in which they are listed."""
        return self.cells[bisect_right(self._edges, bucket(self.salt or self.name, user))]

    def payer_of(self, auction: str) -> Cell:
        """The cell that bids where there is no user. Each does so in proportion to its budget."""
        bidding = [cell for cell in self.cells if not cell.holdout]
        edges = list(accumulate(self.budgets[cell.name] * BUCKETS for cell in bidding[:-1]))
        return bidding[bisect_right(edges, bucket("no-user", auction))]

    def runs_at(self, seconds: float) -> bool:
        started = self.start is None or self.start.timestamp() <= seconds
        return started and (self.end is None or seconds < self.end.timestamp())

    @property
    def versions(self) -> set[int]:
        return {cell.version for cell in self.cells if cell.version}

    @cached_property
    def budgets(self) -> dict[str, float]:
        """Each bidding cell's share of a budget."""
        bidding = [cell for cell in self.cells if not cell.holdout]
        left = 1 - sum(cell.budget or 0 for cell in bidding)
        users = sum(cell.share for cell in bidding if not cell.budget)
        return {cell.name: cell.budget or left * cell.share / users for cell in bidding}

    @cached_property
    def _edges(self) -> list[int]:
        return list(accumulate(round(cell.share * BUCKETS) for cell in self.cells))


class Experiment(Design):
    """The record on the model topic, and in a manifest."""

    uplift: dict[str, Any] | None = None
    """An `Uplift`, for cells that bid on incremental value."""


class Canary(BaseModel, frozen=True):
    """A version on trial."""

    version: StrictInt
    share: float = Field(gt=0, lt=1)
    started: int = 0
    """By the publisher's wall clock, in epoch microseconds. Bidders do not need it."""
    clock: int | None = None
    """Likewise, by the learner's clock."""

    def takes(self, auction: str) -> bool:
        return bucket(f"canary-{self.version}", auction) < round(self.share * BUCKETS)
