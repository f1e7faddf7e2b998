"""What a test needs from the machine: a user may lack it, CI may not."""

import os

import pytest


def need(condition, why):
    if condition:
        return
    if os.environ.get("CI"):
        pytest.fail(why)
    pytest.skip(why)
