"""What an operator sees of a worker: its log, its metrics and its health."""
