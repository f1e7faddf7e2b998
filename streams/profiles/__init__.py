"""A user's profile as profilers and bidders share it. These modules need only numpy and pydantic."""
