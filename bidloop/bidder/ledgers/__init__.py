"""Where the bidders of a fleet keep their accounts, their bids and the counts of views."""
