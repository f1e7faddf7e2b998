"""The stages of the loop and, under `agents.runtime`, their Faust wiring."""
