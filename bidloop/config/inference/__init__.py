"""Looks at logs, and drafts the config that reads them."""

from bidloop.config.inference.draft import Draft, guess_config

__all__ = ["Draft", "guess_config"]
