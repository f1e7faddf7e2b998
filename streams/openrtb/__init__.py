"""OpenRTB 2.5 and 2.6: the features of a bid request, and the billing notice that returns them.

A bidder scores what `read_request` gives it, and bids with `billing_url` as its `burl`. A log or a
topic of requests goes through the same code, so that training and bidding cannot differ.
"""

from streams.openrtb.billing import billing_url
from streams.openrtb.requests import Opportunity, read_request

__all__ = ["Opportunity", "billing_url", "read_request"]
