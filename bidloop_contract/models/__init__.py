"""What a bidder receives: a version's manifest, an experiment, its uplift and the shader."""
