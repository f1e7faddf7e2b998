"""Opens a version for the commands that look inside one."""

from pathlib import Path

from bidloop.bidder.scoring.scorer import Scorer
from bidloop_contract.errors import InputError
from bidloop_contract.models.manifest import Version, VersionError
from online_models.export.model import GraphError, ModelFile


def open_version(source: Path, number: int | None = None) -> tuple[Scorer, ModelFile]:
    """A version from a folder or, given a config, from its model topic. By default the current.

    It is checked as a bidder would check it.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a version's folder or a config.")
    version = _from_folder(source, number) if source.is_dir() else _from_topic(source, number)
    try:
        return Scorer(version), ModelFile.from_bytes(version.onnx)
    except (GraphError, VersionError) as error:
        raise VersionError(f"Version {version.manifest.version} cannot be used: {error}.") from None


def _from_folder(folder: Path, number: int | None) -> Version:
    numbered = (folder / str(number), folder / "models" / str(number))
    version = Version.read(next((path for path in numbered if path.is_dir()), folder))
    if number not in (None, version.manifest.version):
        raise InputError(
            f"{folder} has no version {number}. Its latest is {version.manifest.version}."
        )
    return version


def _from_topic(config: Path, number: int | None) -> Version:
    from bidloop.config import load_config
    from bidloop_contract.kafka.cluster import TIMEOUT_MS, client_options, explained
    from bidloop_contract.kafka.model_topic import ModelReader

    kafka = load_config(config).kafka
    topic, client = kafka.topic("models"), client_options(kafka)
    with explained(kafka), ModelReader(topic, client, TIMEOUT_MS / 1000) as reader:
        reader.catch_up()
        number = reader.catalog.current if number is None else number
        if number is None:
            raise InputError(f'The topic "{topic}" holds no version yet.')
        try:
            return reader.fetch(number)
        except VersionError as error:
            raise VersionError(f"Version {number} cannot be used: {error}.") from None
