"""How fast a budget is spent, and what is set aside for bids whose notices have not come."""
