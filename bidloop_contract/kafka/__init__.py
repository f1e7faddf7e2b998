"""The topics that producers and bidders use, and a small client for them."""
