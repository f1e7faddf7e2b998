"""The servers that tests share, and the place in which the examples of docstrings run."""

import uuid

import pytest

from tests.support.kafka import broker  # noqa: F401
from tests.support.pages import browser  # noqa: F401
from tests.support.valkey import valkey  # noqa: F401

BROKER, VALKEY = '"127.0.0.1:9092"', "valkey://127.0.0.1:6379"
collect_ignore = ["streams/creatives/export.py"]  # it imports PyTorch, which is an extra


def _code_of(item):
    return "".join(e.source for e in item.dtest.examples) if hasattr(item, "dtest") else ""


def _needs_kafka(code):
    return (
        BROKER in "".join(line.partition("#")[0] for line in code.splitlines())
        or "Producer(" in code
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _needs_kafka(_code_of(item)):
            item.add_marker("kafka")


@pytest.fixture(autouse=True)
def _what_an_example_takes_for_granted(request):
    """A folder with bidloop.toml and a backtest's `out`, and servers at the usual addresses."""
    if not (code := _code_of(request.node)):
        return
    folder, places = request.getfixturevalue("tmp_path"), {}
    request.getfixturevalue("monkeypatch").chdir(folder)
    if '"out"' in code:
        from tests.support.versions import trained_version

        trained_version().write(folder / "out" / "models" / "1")
    if _needs_kafka(code):
        places[BROKER] = address = f'"{request.getfixturevalue("broker")}"'
        kafka = f'[kafka]\nbrokers = [{address}]\nprefix = "{uuid.uuid4().hex}"'
        (folder / "bidloop.toml").write_text(kafka)
    if VALKEY in code:
        places[VALKEY] = request.getfixturevalue("valkey").url
    for example in request.node.dtest.examples:
        for shown, here in places.items():
            example.source = example.source.replace(shown, here)
