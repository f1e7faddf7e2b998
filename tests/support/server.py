"""A scoring server in a thread, and one as a process."""

import asyncio
import http.client
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import uvloop
from prometheus_client.parser import text_string_to_metric_families

from bidloop.http.listening import listen
from bidloop.http.scoring.metrics import Metrics
from bidloop.http.scoring.settings import ServerSettings
from bidloop.http.scoring.workers import answer_until


class Client:
    def __init__(self, port):
        self.port = port

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def ask(self, path, content=None, headers=None, method=None):
        """The status, and the body: decoded if it is JSON."""
        body = content if isinstance(content, bytes | None) else json.dumps(content)
        connection = self.connect()
        try:
            connection.request(
                method or ("GET" if body is None else "POST"), path, body, headers or {}
            )
            return read_answer(connection)
        finally:
            connection.close()

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        return {
            " ".join(
                [sample.name.removeprefix("bidloop_serve_"), *sample.labels.values()]
            ): sample.value
            for family in families
            for sample in family.samples
        }


def read_answer(connection):
    response = connection.getresponse()
    body = response.read()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(body) if is_json else body


class ThreadedServer(Client):
    def __init__(self, model, **settings):
        settings = ServerSettings(**{"port": 0, "deadline_ms": 60_000, **settings})
        listener, self._stopping = listen(settings.host, settings.port), asyncio.Event()
        super().__init__(listener.getsockname()[1])
        self._loop = uvloop.new_event_loop()
        work = answer_until(self._stopping, model, settings, listener, Metrics())
        self._thread = threading.Thread(target=self._run, args=(work,))

    def _run(self, work):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels what is left
            runner.run(work)

    @contextmanager
    def stalled(self):
        """While this lasts the server reads nothing, so requests pile up as under load."""
        stalled, released = threading.Event(), threading.Event()
        self._loop.call_soon_threadsafe(lambda: (stalled.set(), released.wait()))
        stalled.wait()
        try:
            yield
        finally:
            released.set()

    def stop(self):
        with suppress(RuntimeError):  # it has stopped already
            self._loop.call_soon_threadsafe(self._stopping.set)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._thread.join()


@contextmanager
def serve_process(*arguments, **environment):
    """`bidloop serve` on a free port. Yields the process and a client."""
    command = [sys.executable, "-m", "bidloop", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Listening on"), line + process.stderr.read()
            yield process, Client(int(line.rpartition(":")[2]))
        finally:
            process.terminate()
