"""A worker's HTTP port, without Kafka."""

import socket
from time import monotonic
from unittest.mock import Mock

import pytest

from agents.runtime.monitoring.monitor import serve_monitor
from bidloop_contract.errors import InputError
from tests.support.kafka import free_port
from tests.support.server import Client


def test_it_answers_while_the_callers_thread_is_held_up_and_others_are_silent():
    role, port = Mock(stirred_at=monotonic(), trouble=None), free_port()
    role.role.name = "joiner"
    with serve_monitor([role], "127.0.0.1", port), socket.create_connection(("127.0.0.1", port)):
        ask = Client(port).ask
        assert ask("/healthz") == ask("/readyz?verbose") == (200, b"ok\n")
        role.trouble, role.stirred_at = "waits for Kafka", monotonic() - 601
        assert ask("/readyz") == (503, b"The joiner waits for Kafka.\n")
        assert ask("/healthz") == (503, b"The joiner is stuck.\n")
        assert ask("/") == (404, b"Try /metrics, /healthz or /readyz.\n")
        with pytest.raises(InputError, match="--port"), serve_monitor([], "127.0.0.1", port):
            pass
    with serve_monitor([], "127.0.0.1", port):
        assert b"process_resident_memory_bytes" in Client(port).ask("/metrics")[1]
