"""A model version as bidders receive it: an ONNX file and the manifest that describes it."""

import hashlib
import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from bidloop_contract.durations import Duration
from bidloop_contract.errors import InputError
from bidloop_contract.models.experiment import Experiment

MANIFEST_FORMAT = 1
MODEL_FILE = "model.onnx"
MANIFEST_FILE = "manifest.json"

_TIME = TypeAdapter(AwareDatetime)


class VersionError(InputError):
    """A version is incomplete, damaged or of a format that this release cannot read."""


class ExampleRow(BaseModel):
    """Made-up inputs with the outputs that they must give."""

    categorical: list[str]
    numeric: list[float | None]
    """Null stands for NaN, which JSON lacks."""
    time: int | None
    outputs: dict[str, float]


class PredictedGoal(BaseModel):
    """What some of the outputs predict."""

    outputs: list[str]
    events: list[str]
    """With none, any event but browsing and refunds."""
    window: Duration
    after: str | None = None
    view_window: Duration | None = None
    horizon: Duration | None = None


class CampaignGoal(BaseModel):
    goal: str
    window: Duration


class Manifest(BaseModel):
    """What a bidder must know of a version. docs/model-contract.md describes each key."""

    # Later releases may add keys without raising the format.
    model_config = ConfigDict(extra="allow", frozen=True)

    format: int = MANIFEST_FORMAT
    version: int
    trained_until: str
    """ISO 8601 in UTC."""
    sha256: str
    """Of model.onnx."""
    categorical: list[str]
    """Field names in input order. A multi-valued field repeats its name."""
    numeric: list[str]
    inputs: list[str]
    """Which of "categorical", "numeric" and "time" the graph takes."""
    outputs: list[str]
    missing: list[str] = []
    """The config's words for no value. The graph knows them."""
    usual: list[str] = []
    """The fields that nearly all recent training rows had."""
    horizon: str | None = None
    """How long after a click p_conversion looks: the longest bucket that has closed so far."""
    goals: dict[str, PredictedGoal] = {}
    default_goal: str | None = None
    campaigns: dict[str, CampaignGoal] = {}
    """The plain outputs follow the goal that is listed here, or else the default."""
    gate: dict[str, Any]
    examples: list[ExampleRow]
    chunks: int | None = None
    """On the model topic, the number of records that hold model.onnx."""
    experiment: Experiment | None = Field(default=None, exclude_if=lambda found: found is None)
    """In a folder, the cells. On the model topic they have a key of their own."""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Read a manifest's JSON. The format is looked at first: a newer one may change any key."""
        try:
            keys = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise VersionError(f"the manifest is not JSON: {error}") from None
        stated = keys.get("format") if isinstance(keys, dict) else None
        if stated is None:
            raise VersionError("the manifest states no format")
        if stated != MANIFEST_FORMAT:
            raise VersionError(
                f"the manifest has format {stated!r} and this release reads format "
                f"{MANIFEST_FORMAT}. Upgrade bidloop here"
            )
        try:
            manifest = cls.model_validate(keys)
            manifest.trained_until_time()
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"])) or "trained_until"
            raise VersionError(f'the manifest\'s "{key}" is wrong: {first["msg"]}') from None
        return manifest

    def trained_until_time(self) -> datetime:
        return _TIME.validate_python(self.trained_until)


@dataclass(frozen=True)
class Version:
    manifest: Manifest
    onnx: bytes

    def verify_checksum(self) -> None:
        if hashlib.sha256(self.onnx).hexdigest() != self.manifest.sha256:
            raise VersionError(f"{MODEL_FILE} does not have the sha256 that its manifest states")

    def write(self, folder: Path) -> None:
        """Write model.onnx and manifest.json, the manifest last."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MODEL_FILE).write_bytes(self.onnx)
        (folder / MANIFEST_FILE).write_text(self.manifest.model_dump_json(indent=2), "utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The version in a folder, with its checksum verified. Of several, the newest."""
        folder = find_version(folder)
        try:
            manifest = Manifest.parse((folder / MANIFEST_FILE).read_bytes())
            version = cls(manifest, (folder / MODEL_FILE).read_bytes())
            version.verify_checksum()
        except OSError as error:
            raise VersionError(
                f"{error.filename}: {error.strerror}. A version's folder holds {MODEL_FILE} and "
                f"{MANIFEST_FILE}, like models/<version> in a backtest's output."
            ) from None
        except VersionError as error:
            raise VersionError(f"{folder}: {error}.") from None
        return version


def find_version(folder: Path) -> Path:
    """A version's own folder, given that, a backtest's output or the `models` folder in it."""
    if (folder / MANIFEST_FILE).exists():
        return folder
    manifests = [*folder.glob(f"*/{MANIFEST_FILE}"), *folder.glob(f"models/*/{MANIFEST_FILE}")]
    numbered = [path.parent for path in manifests if path.parent.name.isdecimal()]
    return max(numbered, key=lambda path: int(path.name), default=folder)
