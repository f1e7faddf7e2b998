"""What `bidloop status` shows."""

from bidloop.status.gathering import read_status
from bidloop.status.problems import roughly

__all__ = ["read_status", "roughly"]
