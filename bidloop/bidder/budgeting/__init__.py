"""What to bid, by which route, and how fast a budget is spent."""
