"""What to bid: shading, and the choice of route."""
