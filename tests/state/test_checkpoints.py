import os
import shutil
import time
from pathlib import Path

import fsspec
import pytest

from bidloop_contract.errors import InputError
from state.checkpoints import Checkpoints, DamagedCheckpointError
from state.header import StateHeader
from state.worker_folders import claim_slot
from tests.support.s3 import local_s3


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path, monkeypatch):
    if request.param == "folder":
        yield str(tmp_path / "odd [name]*")
        return
    with local_s3():
        yield "s3://bucket/some/path"


def test_another_worker_restores_the_newest_and_removal_spares_shared_files(place, tmp_path):
    table = tmp_path / "1.sst"
    table.write_bytes(os.urandom(100_000))
    writer = Checkpoints(place, "service/joiner-0")
    assert writer.newest_first() == []
    new = writer.save({"1.sst": table, "CURRENT": b"new", "EMPTY": b""}, (10,), {"clock": 5})
    old = writer.save({"1.sst": table, "CURRENT": b"old"}, (9,), {})

    reader = Checkpoints(place, "service/joiner-0")
    assert reader.newest_first() == [new, old]
    writer.remove([old])
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "stale").touch()
    reader.restore(new, tmp_path / "state")

    restored = {path.name: path.read_bytes() for path in (tmp_path / "state").iterdir()}
    assert restored == {"1.sst": table.read_bytes(), "CURRENT": b"new", "EMPTY": b""}
    assert reader.newest_first() == [new]
    with pytest.raises(DamagedCheckpointError, match="is gone"):
        reader.read(old, "CURRENT")


def test_a_changed_file_is_noticed_spares_the_local_state_and_is_uploaded_again(tmp_path):
    store = Checkpoints(str(tmp_path), "unit")
    checkpoint = store.save({"a": b"weights"}, (1,), {})
    (tmp_path / "unit/files" / checkpoint.files["a"]).write_bytes(b"weigh")
    (tmp_path / "state").mkdir()
    (tmp_path / "state/own").touch()

    with pytest.raises(DamagedCheckpointError, match="has changed"):
        store.restore(checkpoint, tmp_path / "state")
    assert (tmp_path / "state/own").exists()
    assert store.read(store.save({"a": b"weights"}, (2,), {}), "a") == b"weights"


only_s3 = pytest.mark.parametrize("place", ["s3"], indirect=True)


@only_s3
@pytest.mark.slow
@pytest.mark.parametrize("from_file", [False, True])
def test_a_failed_part_of_an_upload_leaves_no_object(place, tmp_path, monkeypatch, from_file):
    import s3fs

    content, call, failed = bytes(101 << 20), s3fs.S3FileSystem._call_s3, []
    if from_file:
        (tmp_path / "1.sst").write_bytes(content)
        content = tmp_path / "1.sst"

    async def failing_once(self, method, *arguments, **options):
        if method == "upload_part" and options["PartNumber"] == 2 and not failed:
            failed.append(method)
            raise OSError("the part was refused")
        return await call(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", failing_once)
    s3fs.S3FileSystem.clear_instance_cache()
    with pytest.raises(OSError, match="refused"):
        Checkpoints(place, "unit").save({"1.sst": content}, (1,), {})
    assert s3fs.S3FileSystem().find("bucket") == []


def test_a_short_file_in_the_store_is_not_shared_with_later_checkpoints(place):
    store = Checkpoints(place, "unit")
    digest = store.save({"a": b"weights"}, (1,), {}).files["a"]
    fsspec.filesystem("s3" if "://" in place else "file").pipe_file(
        f"{place}/unit/files/{digest}", b"wei"
    )
    assert store.read(store.save({"a": b"weights"}, (2,), {}), "a") == b"weights"


def test_a_bad_copy_on_the_workers_disk_spares_the_checkpoint(place, tmp_path, monkeypatch):
    store = Checkpoints(place, "unit")
    checkpoint = store.save({"a": b"weights"}, (1,), {})
    with monkeypatch.context() as patch:
        patch.setattr(store._files, "get_file", lambda _, copy: Path(copy).write_bytes(b"weighs"))
        with pytest.raises(OSError, match="Check the worker's disk"):
            store.restore(checkpoint, tmp_path / "state")
    store.restore(checkpoint, tmp_path / "state")
    assert (tmp_path / "state/a").read_bytes() == b"weights"


@only_s3
@pytest.mark.slow
def test_a_missing_bucket_is_not_an_empty_one(place):
    with pytest.raises(OSError, match="does not exist"):
        Checkpoints(place.replace("bucket", "mistyped"), "unit").newest_first()


def test_a_folder_that_has_gone_is_neither_empty_nor_made_again(tmp_path):
    store = Checkpoints(str(tmp_path), "unit")
    checkpoint = store.save({"a": b"weights"}, (1,), {})
    shutil.rmtree(tmp_path / "unit")  # all that a mount point shows without its disk
    for attempt in (
        Checkpoints(str(tmp_path), "unit", used=True).newest_first,
        lambda: store.read(checkpoint, "a"),
        lambda: store.save({"a": b"weights"}, (2,), {}),
    ):
        with pytest.raises(OSError, match="Mount that folder"):
            attempt()
    assert list(tmp_path.iterdir()) == []


def test_a_place_whose_last_checkpoint_was_removed_is_still_there(place):
    store = Checkpoints(place, "unit")
    store.remove([store.save({"a": b"weights"}, (1,), {})])
    assert Checkpoints(place, "unit", used=True).newest_first() == []


def test_an_upload_in_progress_stays_and_an_abandoned_one_goes(tmp_path):
    store = Checkpoints(str(tmp_path), "unit")
    store.save({"a": b"weights"}, (1,), {})
    fresh, abandoned = tmp_path / "unit/files/0a", tmp_path / "unit/files/0b"
    fresh.touch(), abandoned.touch()
    os.utime(abandoned, (0, time.time() - 86_400))
    store.remove([])
    assert fresh.exists() and not abandoned.exists()


def test_a_manifest_cannot_name_a_file_outside_the_state(tmp_path):
    store = Checkpoints(str(tmp_path), "unit")
    manifest = tmp_path / "unit/manifests" / store.save({"a": b""}, (1,), {}).name
    manifest.write_text(manifest.read_text().replace('"a":', '"../a":'))
    assert store.newest_first() == []


def test_workers_on_one_disk_get_a_folder_each_and_a_restart_gets_its_own_back(tmp_path):
    with claim_slot(tmp_path, "joiner") as first, claim_slot(tmp_path, "joiner") as second:
        assert first != second
    with claim_slot(tmp_path, "joiner") as again:
        assert again == first


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 3}, "state format 3, and this release reads up to 2"),
        ({"service": "bb"}, "belongs to another service"),
        ({"fingerprint": {"join.grace": "2h"}}, 'join.grace was "2h", and is now "1h"'),
    ],
)
def test_state_with_another_stamp_is_refused(change, words):
    stamp = StateHeader(service="aa", fingerprint={"join.grace": "1h"})
    stamp.check(stamp.model_dump(), "here")
    with pytest.raises(InputError, match=words):
        stamp.check(stamp.model_dump() | change, "here")
