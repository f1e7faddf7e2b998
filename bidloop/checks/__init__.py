"""Reads logs without training, and reports how they join and what looks like a mistake."""
