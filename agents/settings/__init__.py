"""The tables of the config that only the stages read."""
