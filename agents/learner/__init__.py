"""The learner: examples in, weights and snapshots out."""
