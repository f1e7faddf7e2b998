"""A user's profile, as profilers and bidders share it."""
