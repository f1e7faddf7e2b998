import json

import pytest

from bidloop_contract.kafka.model_topic import Catalog
from bidloop_contract.models.manifest import Manifest, Version, VersionError
from tests.support.versions import make_version

VERSION = make_version()


def manifest_with(**changes):
    return json.dumps(VERSION.manifest.model_dump() | changes).encode()


def test_a_version_comes_back_from_its_folder(tmp_path):
    VERSION.write(tmp_path / "1")
    assert Version.read(tmp_path / "1") == VERSION


def test_a_damaged_or_missing_file_is_named(tmp_path):
    with pytest.raises(VersionError, match=r"manifest\.json: No such file"):
        Version.read(tmp_path)
    VERSION.write(tmp_path)
    (tmp_path / "model.onnx").write_bytes(VERSION.onnx[:-1])
    with pytest.raises(VersionError, match="sha256"):
        Version.read(tmp_path)


def test_keys_of_a_later_release_are_kept():
    assert Manifest.parse(manifest_with(novelty=1)).model_dump()["novelty"] == 1


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"\xff{", "not JSON"),
        pytest.param(b"[" * 100_000, "not JSON", id="nested"),
        (b"[]", "no format"),
        (b'{"format": 2}', "format 2 .* Upgrade"),
        (manifest_with(outputs=3), '"outputs" is wrong'),
        (manifest_with(trained_until="2026-01-01T00:00:00"), '"trained_until" is wrong'),
    ],
)
def test_an_unreadable_manifest_says_why(data, problem):
    with pytest.raises(VersionError, match=problem):
        Manifest.parse(data)


@pytest.mark.parametrize("value", [b"", b"7", b'{"version": true}', b'{"version": 1.5}', b"\xff"])
def test_an_unreadable_current_changes_nothing(value):
    catalog = Catalog(current=3)
    catalog.apply("current", value, 0)
    assert catalog.current == 3
