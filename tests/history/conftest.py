import pytest

from bidloop_contract.profiles.pseudonyms import KEY_VARIABLE
from tests.support.history import KEY


@pytest.fixture(autouse=True)
def user_key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
