"""`bidloop.Producer`, which sends events to the input topics."""
