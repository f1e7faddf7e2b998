"""What `bidloop status` shows."""

from bidloop.live_status.gathering import read_status
from bidloop.live_status.problems import roughly

__all__ = ["read_status", "roughly"]
