"""A real Valkey or Redis server for tests."""

import shutil
import socket
import subprocess
import uuid
from contextlib import suppress

import pytest

from bidloop.bidder import ValkeyLedger
from tests.support.kafka import free_port, wait_for
from tests.support.needs import need


class Valkey:
    """It can be killed and started again on the same port and data."""

    def __init__(self, folder, *settings):
        self.program = shutil.which("valkey-server") or shutil.which("redis-server")
        need(self.program, "the ledger needs valkey-server or redis-server")
        self.folder, self.settings, self.port = folder, settings, free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"

    def ledger(self):
        return ValkeyLedger(self.url, uuid.uuid4().hex)

    def start(self):
        place = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self.folder]
        command = [self.program, *place, "--save", "", *self.settings]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_for(self._serves, "Valkey to start", seconds=30)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def _serves(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(64).startswith(b"+PONG")
        return False


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path, "--appendonly", "yes") as server:
        yield server
