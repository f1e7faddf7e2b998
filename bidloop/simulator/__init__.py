"""A seeded ad market whose true click rates, conversion rates and values are known."""

from bidloop.simulator.logs import TRUTH_FILE, simulate
from bidloop.simulator.world import HELD_OUT, START, TUNING, WORLDS, Outage, World

__all__ = ["HELD_OUT", "START", "TRUTH_FILE", "TUNING", "WORLDS", "Outage", "World", "simulate"]
