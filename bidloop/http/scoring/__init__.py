"""The scoring server behind `bidloop serve`."""
