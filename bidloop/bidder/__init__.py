"""What runs inside a bidder. It imports neither Faust, River, numba, RocksDB nor polars."""

from bidloop.bidder.bidder import Bidder
from bidloop.bidder.budgeting.pacing import Pacer
from bidloop.bidder.cell_bidder import CellBidder, Placement
from bidloop.bidder.decisions import Decision, Request, Route, Terms
from bidloop.bidder.ledgers.base import FleetLedger, Ledger
from bidloop.bidder.ledgers.memory import MemoryLedger
from bidloop.bidder.ledgers.sqlite import SqliteLedger
from bidloop.bidder.ledgers.valkey import ValkeyLedger
from bidloop.bidder.pricing.shared_shader import SharedShader
from bidloop.bidder.profile import Profile
from bidloop.bidder.profiles import Profiles, WrongShardError, shard_of
from bidloop.bidder.scoring.deployment import Assignment
from bidloop.bidder.scoring.model import Model, NoVersionError
from bidloop.bidder.scoring.rows import RowError
from bidloop.bidder.scoring.scorer import Scores
from bidloop.bidder.selection.first_guess import FirstGuess
from bidloop.bidder.selection.retrieval import AdIndex, Ranking
from bidloop_contract.config.campaigns import Campaign, Format
from bidloop_contract.models.manifest import VersionError
from bidloop_contract.models.shading import Shader

__all__ = [
    "AdIndex",
    "Assignment",
    "Bidder",
    "Campaign",
    "CellBidder",
    "Decision",
    "FirstGuess",
    "FleetLedger",
    "Format",
    "Ledger",
    "MemoryLedger",
    "Model",
    "NoVersionError",
    "Pacer",
    "Placement",
    "Profile",
    "Profiles",
    "Ranking",
    "Request",
    "Route",
    "RowError",
    "Scores",
    "Shader",
    "SharedShader",
    "SqliteLedger",
    "Terms",
    "ValkeyLedger",
    "VersionError",
    "WrongShardError",
    "shard_of",
]
