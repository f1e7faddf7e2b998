"""A Dask scheduler and its workers as processes on loopback, which a test may kill."""

import importlib
import subprocess
import sys

from agents.cluster import DaskCluster
from tests.support.kafka import free_port, wait_for

_QUIET = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


def dask_options(words):
    """As Dask's own command line reads them."""
    command = importlib.import_module(f"distributed.cli.dask_{words[0]}").main
    return command.make_context(words[0], list(words[1:])).params


class RunningCluster:
    def __init__(self, folder, workers):
        self._folder, self._port = folder, free_port()
        self.address, self.workers = f"tcp://127.0.0.1:{self._port}", []
        try:
            self.start(workers)
        except BaseException:
            self.stop()
            raise

    def start(self, workers):
        self.scheduler = self._run("scheduler", "--port", self._port)
        self.resize(workers)

    def resize(self, count):
        while len(self.workers) > count:
            self.kill_worker()
        options = "--no-nanny", "--nthreads", 1, "--memory-limit", 0
        while len(self.workers) < count:
            self.workers.append(self._run("worker", self.address, *options))
        with wait_for(self._connect, "the scheduler") as cluster:
            wait_for(lambda: len(cluster.workers()) == count, f"{count} workers")

    def kill_worker(self):
        (worker := self.workers.pop()).kill()
        worker.wait()

    def stop(self):
        self.scheduler.kill()
        self.scheduler.wait()
        while self.workers:
            self.kill_worker()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _connect(self):
        try:
            return DaskCluster(self.address)
        except OSError:
            return None

    def _run(self, *words):
        command = [sys.executable, "-m", "dask", *map(str, words), *_QUIET]
        with (self._folder / "dask.log").open("a") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, cwd=self._folder)
