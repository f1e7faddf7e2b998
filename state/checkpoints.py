"""Copies of a stage's state, away from the worker: in a folder or an S3-compatible store.

A checkpoint is a JSON manifest that names files by their SHA-256. RocksDB never changes a table
file, so each checkpoint uploads only what is new. The manifest is written last.
"""

import hashlib
import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import pyarrow as pa
from pydantic import BaseModel, Field, ValidationError

from state.places import open_place, reaching

_ABANDONED_S = 6 * 3600  # an upload that no manifest names by then will never get one
_MARKER = "in-use"  # keeps the path in being when its last checkpoint is removed

_log = logging.getLogger(__name__)


class DamagedCheckpointError(Exception):
    """A file of a checkpoint is missing or has changed."""


class Checkpoint(BaseModel):
    name: str = Field(default_factory=lambda: uuid.uuid4().hex, pattern="^[0-9a-f]+$")
    rank: tuple[int, ...]
    """Of two checkpoints, the one with the greater rank is further on."""
    saved_at: float = Field(default_factory=time.time)
    facts: dict[str, Any]
    files: dict[
        Annotated[str, Field(pattern=r"^\w[\w.-]*$")], Annotated[str, Field(pattern="^[0-9a-f]+$")]
    ]


class Checkpoints:
    """The checkpoints under one path. A failure of the store is always an `OSError`."""

    def __init__(self, place: str, path: str, *, used: bool = False) -> None:
        self.used = used
        """Something has been saved here, so an empty place is one that is out of reach."""
        self._remote = place.startswith("s3://")
        self.place, self.path = place, path
        self._files, root = open_place(place, "[state] checkpoints")
        self._root, self._reaching = (
            f"{root}/{path}",
            partial(reaching, f"the checkpoints in {place}"),
        )
        self._manifests: dict[str, Checkpoint] = {}
        self._table_digests: dict[str, str] = {}

    def newest_first(self) -> list[Checkpoint]:
        found = {}
        with self._reaching():
            self._check_presence()
            for name in self._sizes("manifests"):
                if checkpoint := self._manifests.get(name) or self._read_manifest(name):
                    found[name] = checkpoint
        self._manifests = found
        return sorted(found.values(), key=lambda c: (c.rank, c.saved_at), reverse=True)

    def save(
        self,
        files: Mapping[str, Path | bytes],
        rank: tuple[int, ...],
        facts: dict[str, Any],
        also: Iterable[str] = (),
    ) -> Checkpoint:
        """`also` are files from `put_file` that belong to it."""
        digests = {name: self._digest(name, content) for name, content in files.items()}
        self._table_digests = {n: d for n, d in digests.items() if n.endswith(".sst")}
        checkpoint = Checkpoint(rank=rank, facts=facts, files=digests | {d: d for d in also})
        with self._reaching():
            self._check_presence()
            present = self._sizes("files")
            for name, digest in digests.items():
                if present.get(digest) != _size(files[name]):
                    self._put(f"files/{digest}", files[name])
            self._put(f"manifests/{checkpoint.name}", checkpoint.model_dump_json().encode())
            if _MARKER not in self._sizes(""):
                self._put(_MARKER, b"")
        self.used = True
        return checkpoint

    def read(self, checkpoint: Checkpoint, name: str) -> bytes:
        with self._fetching(checkpoint, name) as path:
            content: bytes = self._files.cat_file(path)
        self._verify(checkpoint, name, content)
        return content

    def put_file(self, content: bytes) -> str:
        """One that a later checkpoint may name. Returns its digest."""
        with self._reaching():
            self._put(f"files/{(digest := _sha256(content))}", content)
        return digest

    def get_file(self, digest: str) -> bytes | memoryview:
        """One in a folder is mapped, so the system keeps only as much in memory as it can spare."""
        owner = Checkpoint(name=digest, rank=(), facts={}, files={digest: digest})
        if self._remote:
            return self.read(owner, digest)
        with self._fetching(owner, digest) as path:
            self._verify(owner, digest, Path(path))
            with pa.memory_map(path) as file:  # Python's mmap would keep each file open
                return memoryview(file.read_buffer())

    def has_files(self, digests: Iterable[str]) -> bool:
        with self._reaching():
            self._check_presence()
            return self._sizes("files").keys() >= set(digests)

    def keep_files(self, digests: set[str]) -> None:
        """Where there are no checkpoints: delete all files but these."""
        for name in self._sizes("files").keys() - digests:
            self._delete(f"files/{name}")

    def restore(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Replace the folder by the checkpoint's files, once all have arrived whole."""
        arriving = folder.with_name(f"{folder.name}.arriving")
        shutil.rmtree(arriving, ignore_errors=True)
        arriving.mkdir(parents=True)
        for name in checkpoint.files:
            with self._fetching(checkpoint, name) as path:
                self._files.get_file(path, str(arriving / name))
            self._verify(checkpoint, name, arriving / name)
        remove_folder(folder)
        arriving.rename(folder)

    def remove(self, unwanted: Iterable[Checkpoint]) -> None:
        """Remove checkpoints, the files that only they name, and what dead writers left."""
        theirs: set[str] = set()
        with self._reaching():
            for checkpoint in unwanted:
                theirs.update(checkpoint.files.values())
                self._delete(f"manifests/{checkpoint.name}")
            needed = {digest for kept in self.newest_first() for digest in kept.files.values()}
            for name in self._sizes("files").keys() - needed:
                with suppress(FileNotFoundError):
                    path = f"{self._root}/files/{name}"
                    if name in theirs or (
                        time.time() - self._files.modified(path).timestamp() > _ABANDONED_S
                    ):
                        self._delete(f"files/{name}")

    def _read_manifest(self, name: str) -> Checkpoint | None:
        try:
            text = self._files.cat_file(f"{self._root}/manifests/{name}")
            return Checkpoint.model_validate_json(text)
        except FileNotFoundError:  # another worker has just removed it
            return None
        except ValidationError:
            _log.warning("Ignored the unreadable checkpoint %s/manifests/%s", self._root, name)
            return None

    def _digest(self, name: str, content: Path | bytes) -> str:
        return self._table_digests.get(name) or _sha256(content)

    def _verify(self, checkpoint: Checkpoint, name: str, copy: Path | bytes) -> None:
        digest = checkpoint.files[name]
        if _sha256(copy) == digest:
            return
        with self._fetching(checkpoint, name) as path, self._files.open(path) as original:
            if hashlib.file_digest(original, "sha256").hexdigest() == digest:
                raise OSError(
                    f"{name} of checkpoint {checkpoint.name} is whole in {self.place}, but this "
                    "worker's copy of it is not. Check the worker's disk and network."
                )
            self._delete(f"files/{digest}")  # or later checkpoints would share it
        raise DamagedCheckpointError(f"{name} of checkpoint {checkpoint.name} has changed")

    def _check_presence(self) -> None:
        if self.used and not self._sizes(""):
            raise OSError(
                f"checkpoints were saved in {self.place}, and none of them is there now. Mount "
                "that folder, or check the bucket. If they are gone for good, start once with "
                "`bidloop run --accept-loss`."
            )

    def _sizes(self, folder: str) -> dict[str, int]:
        try:
            entries = self._files.ls(f"{self._root}/{folder}", detail=True)
        except FileNotFoundError as error:
            if "NoSuchBucket" in str(error.__cause__):
                raise OSError(
                    f"the bucket of {self.place} does not exist. Create it, or correct "
                    "checkpoints under [state]."
                ) from None
            return {}
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}

    def _put(self, path: str, content: Path | bytes) -> None:
        if self._remote:  # these abort on a failure, where an open file would commit what it has
            if isinstance(content, bytes):
                self._files.pipe_file(f"{self._root}/{path}", content)
            else:
                self._files.put_file(str(content), f"{self._root}/{path}")
            return
        unfinished, final = Path(self._root, "files", uuid.uuid4().hex), Path(self._root, path)
        for folder in (unfinished.parent, final.parent):
            folder.mkdir(parents=True, exist_ok=True)
        try:
            with _opened(content) as source, unfinished.open("wb") as target:
                shutil.copyfileobj(source, target)
                target.flush()
                os.fsync(target.fileno())
            unfinished.replace(final)
        finally:
            unfinished.unlink(missing_ok=True)

    def _delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(f"{self._root}/{path}")

    @contextmanager
    def _fetching(self, checkpoint: Checkpoint, name: str) -> Iterator[str]:
        with self._reaching():
            try:
                yield f"{self._root}/files/{checkpoint.files[name]}"
            except FileNotFoundError:
                self._check_presence()
                if checkpoint.files[name] in self._sizes("files"):
                    raise  # what is missing is on the worker's side
                raise DamagedCheckpointError(
                    f"{name} of checkpoint {checkpoint.name} is gone"
                ) from None


def remove_folder(folder: Path) -> None:
    """By a rename first, so that a crash never leaves half of it under its name."""
    leaving = folder.with_name(f"{folder.name}.leaving")
    shutil.rmtree(leaving, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(leaving))


def _opened(content: Path | bytes) -> BinaryIO:
    return BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def _size(content: Path | bytes) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _sha256(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
