"""Runs a bidloop command, and notes when the weights moved on and when a version was finished.

python -m benchmarks.probe FILE PYTHON -m bidloop ARGUMENTS...
"""

import sys
import time
from pathlib import Path

from agents.learner.stage import Learner
from agents.publisher.stage import Publisher
from bidloop.cli import main


def note_to(file):
    advance, consider = Learner.advance, Publisher.consider

    def noted_advance(learner, *arguments):
        for step in advance(learner, *arguments):
            print("clock", time.time(), learner.clock, file=file, flush=True)
            yield step

    def noted_consider(publisher, snapshot):
        decision = consider(publisher, snapshot)
        if decision.version:
            print("version", time.time(), decision.version.manifest.version, file=file, flush=True)
        return decision

    Learner.advance, Publisher.consider = noted_advance, noted_consider


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a") as notes:
        note_to(notes)
        del sys.argv[:4]
        main()
