"""The shader: won and lost bids in, the chance of winning at each price out."""
