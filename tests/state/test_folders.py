import os

import pytest

from bidloop.config import parse_config
from state.migrations.folders import find_state

LOGS = {"impressions": {"features": ["site"]}, "clicks": {}}


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The config's, and the working directory."""
    (tmp_path / "etc").mkdir(), (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "etc", tmp_path / "home"


def state_folder(configs, **tables):
    return find_state(parse_config(LOGS | tables, folder=configs).state, "aa").dir


@pytest.mark.parametrize("tables", [{}, {"state": {"checkpoint_every": "1m"}}])
def test_state_lies_beside_the_config_by_default(folders, tables):
    configs, working = folders
    (working / "state-data/checkpoints/bb").mkdir(parents=True)  # another service's
    assert state_folder(configs, **tables) == configs / "state-data"


def test_state_in_the_working_directory_is_not_abandoned(folders, caplog):
    configs, working = folders
    (working / "state-data/checkpoints/aa").mkdir(parents=True)
    assert state_folder(configs) == working / "state-data" and "dir under [state]" in caplog.text
    assert state_folder(configs, state={"dir": "state-data"}) == configs / "state-data"
    (configs / "state-data/checkpoints/aa").mkdir(parents=True)
    assert state_folder(configs) == configs / "state-data"


def test_a_config_in_a_read_only_folder_still_runs(folders, monkeypatch):
    configs, working = folders
    monkeypatch.setattr(os, "access", lambda path, mode: path != configs)
    assert state_folder(configs) == working / "state-data"
