"""One RocksDB database, written in atomic steps."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self, cast

from rocksdict import (
    BlockBasedIndexType,
    BlockBasedOptions,
    BottommostLevelCompaction,
    Cache,
    Checkpoint,
    CompactOptions,
    DBCompressionType,
    Options,
    Rdict,
    WriteBatch,
    WriteOptions,
)

_WRITE_BUFFER_BYTES = 16 << 20
_CACHE_BYTES = 64 << 20
_FILES_BEFORE_COMPACTING = 16


class Store:
    """Bytes by key. Changes can be read at once, and reach the disk together at `commit`."""

    def __init__(
        self, path: Path | str, *, random_reads: bool = False, journaled: bool = True
    ) -> None:
        """`random_reads` suits millions of small values. Unless it is `journaled`, commits are
        safe from a crash only once it is closed, which will do for a run that would start over."""
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        options = Options(raw_mode=True)  # the other mode pickles
        options.create_if_missing(True)
        options.set_compression_type(DBCompressionType.none())
        options.set_write_buffer_size(_WRITE_BUFFER_BYTES)
        options.set_max_bytes_for_level_base(4 * _WRITE_BUFFER_BYTES)
        options.set_keep_log_file_num(2)
        options.set_max_log_file_size(1 << 20)
        options.set_block_based_table_factory(_tables(random_reads))
        if not journaled:  # most of a short window is then deleted before it is ever rewritten
            options.set_level_zero_file_num_compaction_trigger(_FILES_BEFORE_COMPACTING)
            options.set_level_zero_slowdown_writes_trigger(2 * _FILES_BEFORE_COMPACTING)
            options.set_max_bytes_for_level_base(_FILES_BEFORE_COMPACTING * _WRITE_BUFFER_BYTES)
        self._writing = WriteOptions()
        # The stubs call this property a method.
        self._writing.disable_wal = not journaled  # type: ignore[method-assign, assignment]
        self._journaled = journaled
        with self._naming_the_cause():
            self._db = Rdict(str(self.path), options)
        self._staged: dict[bytes, bytes | None] = {}
        self._is_open = True

    def get(self, key: bytes) -> bytes | None:
        if key in self._staged:
            return self._staged[key]
        return self.committed(key)

    def committed(self, key: bytes) -> bytes | None:
        """Without what is staged, and so safe beside a thread that writes."""
        with self._naming_the_cause():
            value: bytes | None = self._db.get(key)
        return value

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        with self._naming_the_cause():
            stored = cast(list[bytes | None], self._db.get(keys))  # type: ignore[arg-type]
        return list(map(self._staged.get, keys, stored)) if self._staged else stored

    def put(self, key: bytes, value: bytes) -> None:
        self._staged[key] = value

    def delete(self, key: bytes) -> None:
        self._staged[key] = None

    def scan(self, prefix: bytes, start: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        """The committed keys that begin with `prefix`, in order from `start`, with their values."""
        with self._naming_the_cause():
            cursor = self._db.iter()
            cursor.seek(max(prefix, start))
            while cursor.valid() and cursor.key().startswith(prefix):
                yield cursor.key(), cursor.value()
                cursor.next()
            cursor.status()  # a damaged file only ends the scan early, unless this is asked

    def move(self, prefix: bytes, target: bytes | None) -> None:
        """Give the committed keys that begin with `prefix` another, or with None delete them."""
        for key, value in self.scan(prefix):
            self.delete(key)
            if target is not None:
                self.put(target + key.removeprefix(prefix), value)

    def commit(self) -> None:
        batch = WriteBatch(raw_mode=True)
        for key, value in self._staged.items():
            if value is None:
                batch.delete(key)
            else:
                batch.put(key, value)
        with self._naming_the_cause():
            self._db.write(batch, self._writing)
        self._staged.clear()

    def purge(self, first: bytes, last: bytes) -> None:
        """Rewrite the files between two prefixes, so that what was deleted leaves the disk."""
        options = CompactOptions()
        options.set_bottommost_level_compaction(BottommostLevelCompaction.force())
        with self._naming_the_cause():
            self._db.flush()
            self._db.compact_range(first, last + b"\xff" * 16, options)

    def checkpoint(self, folder: Path) -> None:
        """Write what is committed to a new folder, which opens as a Store."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        with self._naming_the_cause():
            Checkpoint(self._db).create_checkpoint(str(folder))

    def close(self) -> None:
        """What was not committed is lost."""
        if self._is_open:
            self._is_open = False
            with self._naming_the_cause(), closing(self._db):
                if not self._journaled:
                    self._db.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error) is not Exception:  # rocksdict raises the bare class
                raise
            raise OSError(f"the state in {self.path} cannot be used: {error}") from None


def _tables(random_reads: bool) -> BlockBasedOptions:
    tables = BlockBasedOptions()
    tables.set_bloom_filter(10, False)  # or a look-up reads a block of every file
    if random_reads:
        # Indexes and filters come in parts and share the cache, or memory would follow the keys.
        tables.set_block_cache(Cache(_CACHE_BYTES))
        tables.set_index_type(BlockBasedIndexType.two_level_index_search())
        tables.set_partition_filters(True)
        tables.set_cache_index_and_filter_blocks(True)
    return tables
