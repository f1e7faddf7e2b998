"""What runs inside a bidder. It imports neither Faust, River, numba, RocksDB nor polars."""

from bidloop.bidder.model import Model, NoVersionError
from bidloop.bidder.rows import RowError
from bidloop.bidder.scorer import Scores
from online_models.shading import Shader
from streams.manifest import VersionError

__all__ = ["Model", "NoVersionError", "RowError", "Scores", "Shader", "VersionError"]
