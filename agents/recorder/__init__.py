"""The recorder: it keeps each prediction until its labels close, and writes both as a table."""
