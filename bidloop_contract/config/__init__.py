"""The tables of the config that producers and bidders read too."""
