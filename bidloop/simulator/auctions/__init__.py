"""A market of first-price auctions, in which the bids decide what is logged and learned next."""

from bidloop.simulator.auctions.market import Fault, Market, MarketSettings
from bidloop.simulator.auctions.policies import POLICIES, Policy, run_policy
from bidloop.simulator.auctions.trading import Trader, Trading
from bidloop.simulator.auctions.visits import Visit, visits_by_hour

__all__ = [
    "POLICIES",
    "Fault",
    "Market",
    "MarketSettings",
    "Policy",
    "Trader",
    "Trading",
    "Visit",
    "run_policy",
    "visits_by_hour",
]
