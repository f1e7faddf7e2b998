"""The joiner: events in, facts with final labels out."""
