"""The benchmarks are too slow to run here, but a name that has moved must not break one unseen."""

import importlib
import pkgutil

import pytest

import benchmarks

PEERS = {"lightgbm", "vowpalwabbit"}


@pytest.mark.slow
def test_each_benchmark_can_be_imported():
    runnable = 0
    for module in pkgutil.iter_modules(benchmarks.__path__, "benchmarks."):
        try:
            runnable += hasattr(importlib.import_module(module.name), "main")
        except ModuleNotFoundError as error:
            if error.name not in PEERS:
                raise
    assert runnable > 25
