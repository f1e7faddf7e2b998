"""The stages of the loop and, under `agents.live`, their Faust wiring."""
