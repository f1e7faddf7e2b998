import pytest

from bidloop.bidder import Model
from tests.support.server import ThreadedServer
from tests.support.versions import make_version


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version")
    make_version(3).write(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return Model.load(folder)


@pytest.fixture(scope="module")
def server(model):
    with ThreadedServer(model, max_rows=10, max_bytes=50_000) as running:
        yield running
