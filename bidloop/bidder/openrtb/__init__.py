"""A bidder's side of OpenRTB 2.5 and 2.6, whose prices are per thousand."""

from bidloop.bidder.openrtb.answers import answer
from bidloop.bidder.openrtb.notice_urls import Notice, NoticeUrls, notice_price
from bidloop_contract.openrtb.billing import billing_url
from bidloop_contract.openrtb.requests import Opportunity, read_request

__all__ = [
    "Notice",
    "NoticeUrls",
    "Opportunity",
    "answer",
    "billing_url",
    "notice_price",
    "read_request",
]
