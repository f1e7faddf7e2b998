"""Sending events to the input topics, from a service or from logs."""
