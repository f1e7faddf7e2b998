"""The learner: facts in, weights and cuts out."""
