"""User history for people: logs with history, label files, audiences and forgetting."""
