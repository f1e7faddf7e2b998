"""The joiner: events in, examples with final labels out."""
