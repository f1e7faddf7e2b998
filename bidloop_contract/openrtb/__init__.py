"""OpenRTB 2.5 and 2.6: the features of a bid request, and the billing notice that returns them.

Bidders and the readers of logs run this same code, so that training and bidding cannot differ.
"""
