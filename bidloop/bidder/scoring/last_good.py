"""The last version that passed its checks, on disk, for a start while Kafka is away."""

import hashlib
import os
import time
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import ValidationError

from bidloop_contract.models.experiment import Experiment
from bidloop_contract.models.manifest import (
    MANIFEST_FILE,
    MODEL_FILE,
    Manifest,
    Version,
    VersionError,
)

_ABANDONED_AFTER_S = 3600


def default_folder(brokers: Sequence[str]) -> Path:
    """A folder per cluster in the user's cache."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    cluster = hashlib.sha256(",".join(sorted(brokers)).encode()).hexdigest()[:16]
    return Path(cache, "bidloop", "models", cluster)


class LastGood:
    """Files that a rename replaces, so that any number of processes can share them."""

    def __init__(self, folder: Path, topic: str) -> None:
        self.path = folder / f"{topic}.zip"
        self._cells = folder / f"{topic}.cells"
        self._experiment = folder / f"{topic}.experiment.json"

    def save(self, version: Version) -> None:
        with self._replacing(self.path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(MANIFEST_FILE, version.manifest.model_dump_json())
            archive.writestr(MODEL_FILE, version.onnx)

    def of_cell(self, number: int) -> "LastGood":
        """The place of a version that a cell names."""
        return LastGood(self._cells, str(number))

    def read_cell(self, number: int) -> Version | None:
        return self.of_cell(number).read()

    def save_experiment(self, experiment: Experiment | None) -> None:
        """So that a holdout stays one. A canary is never kept: it may have been rolled back."""
        if experiment is None:
            self._experiment.unlink(missing_ok=True)
        else:
            with self._replacing(self._experiment) as file:
                file.write(experiment.model_dump_json().encode())
        named = set(map(str, experiment.versions if experiment else ()))
        for path in self._cells.glob("*.zip"):
            if path.stem not in named:
                path.unlink(missing_ok=True)

    def read_experiment(self) -> Experiment | None:
        try:
            return Experiment.model_validate_json(self._experiment.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            raise VersionError(f"{self._experiment.name} beside it cannot be read") from None

    def read(self) -> Version | None:
        """None if nothing was ever saved."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                manifest = Manifest.parse(archive.read(MANIFEST_FILE))
                version = Version(manifest, archive.read(MODEL_FILE))
        except FileNotFoundError:
            return None
        except (OSError, zipfile.BadZipFile, KeyError, EOFError, NotImplementedError) as error:
            raise VersionError(f"it cannot be read: {error}") from None
        version.verify_checksum()
        return version

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[BinaryIO]:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._remove_abandoned()
        draft = self.path.with_name(f"{self.path.name}.{uuid.uuid4().hex}.draft")
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _remove_abandoned(self) -> None:
        """What processes left that were killed while they saved."""
        for draft in self.path.parent.glob(f"{self.path.name}.*.draft"):
            with suppress(FileNotFoundError):
                if draft.stat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                    draft.unlink()
