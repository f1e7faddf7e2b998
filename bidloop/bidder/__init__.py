"""What runs inside a bidder. It imports neither Faust, River, numba, RocksDB nor polars."""

from bidloop.bidder.ledger import Ledger, SqliteLedger
from bidloop.bidder.model import Model, NoVersionError
from bidloop.bidder.pacing import Pacer
from bidloop.bidder.retrieval import AdIndex, Ranking
from bidloop.bidder.rows import RowError
from bidloop.bidder.scorer import Scores
from online_models.shading import Shader
from streams.manifest import VersionError

__all__ = [
    "AdIndex",
    "Ledger",
    "Model",
    "NoVersionError",
    "Pacer",
    "Ranking",
    "RowError",
    "Scores",
    "Shader",
    "SqliteLedger",
    "VersionError",
]
