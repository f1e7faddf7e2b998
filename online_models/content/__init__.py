"""A creative's content as the prior of its weights, until its own labels take over."""
