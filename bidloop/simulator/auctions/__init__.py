"""A market of first-price auctions, in which the bids decide what is logged and learned next."""

from bidloop.simulator.auctions.market import Fault, Market, MarketSettings
from bidloop.simulator.auctions.policies import POLICIES, Policy, run_policy
from bidloop.simulator.auctions.trading import Trader, Trading

__all__ = [
    "POLICIES",
    "Fault",
    "Market",
    "MarketSettings",
    "Policy",
    "Trader",
    "Trading",
    "run_policy",
]
