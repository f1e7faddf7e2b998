"""A model version as bidders receive it: an ONNX file and the manifest that describes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

MANIFEST_FORMAT = 1


class ExampleRow(BaseModel):
    """Made-up inputs with the outputs that they must give."""

    categorical: list[str]
    numeric: list[float | None]
    """Null stands for NaN, which JSON lacks."""
    time: int | None
    outputs: dict[str, float]


class Manifest(BaseModel):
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
    horizon: str | None = None
    """How long after a click p_conversion looks: the longest bucket that has closed so far."""
    gate: dict[str, Any]
    examples: list[ExampleRow]
    chunks: int | None = None
    """On the model topic, the number of records that hold model.onnx."""


@dataclass(frozen=True)
class Version:
    manifest: Manifest
    onnx: bytes

    def write(self, folder: Path) -> None:
        """Write model.onnx and manifest.json, the manifest last."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.onnx").write_bytes(self.onnx)
        (folder / "manifest.json").write_text(self.manifest.model_dump_json(indent=2), "utf-8")
