"""What the learner gives back for each stretch of events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from agents.learner.snapshots import Snapshot
from bidloop_contract.arrays import Array, Int32s, Int64s, Records
from bidloop_contract.config.goals import GoalHead
from streams.examples import Examples

Serve = Callable[[Array, Array], tuple[Array, Array]]
"""From slots [m, W] and times to the versions then in service (0 for none) and their
predictions, with a column for each of the goals' `predicted`."""


@dataclass(frozen=True)
class Entries:
    """Some of a step's rows, with their entries in the prediction log."""

    positions: Int64s
    entries: Records


@dataclass(frozen=True)
class Work:
    rows: Examples
    campaigns: Int32s
    """Each row's campaign, as its row in the slot table."""
    scored: Entries
    served_versions: Int64s
    impressions: Entries
    """Those whose click window closed."""
    buckets: Mapping[GoalHead, Entries]
    """For the heads of which any closed."""


@dataclass(frozen=True)
class Step:
    work: Work | None
    snapshot: Snapshot | None
    """One whose gate has just closed."""
