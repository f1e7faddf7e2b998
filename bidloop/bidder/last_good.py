"""The last version that passed its checks, on disk, for a start while Kafka is away."""

import hashlib
import os
import time
import uuid
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from streams.manifest import MANIFEST_FILE, MODEL_FILE, Manifest, Version, VersionError

_ABANDONED_AFTER_S = 3600


def default_folder(brokers: Sequence[str]) -> Path:
    """A folder per cluster in the user's cache."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    cluster = hashlib.sha256(",".join(sorted(brokers)).encode()).hexdigest()[:16]
    return Path(cache, "bidloop", "models", cluster)


class LastGood:
    """One zip file that a rename replaces, so that any number of processes can share it."""

    def __init__(self, folder: Path, topic: str) -> None:
        self.path = folder / f"{topic}.zip"

    def save(self, version: Version) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._remove_abandoned()
        draft = self.path.with_name(f"{self.path.name}.{uuid.uuid4().hex}.draft")
        try:
            with draft.open("wb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    archive.writestr(MANIFEST_FILE, version.manifest.model_dump_json())
                    archive.writestr(MODEL_FILE, version.onnx)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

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

    def _remove_abandoned(self) -> None:
        """What processes left that were killed while they saved."""
        for draft in self.path.parent.glob(f"{self.path.name}.*.draft"):
            with suppress(FileNotFoundError):
                if draft.stat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                    draft.unlink()
