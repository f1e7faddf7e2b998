"""One version, loaded into ONNX Runtime and checked."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from bidloop.bidder.scoring.rows import Array, RowEncoder, Tensors
from bidloop_contract.models.manifest import MODEL_FILE, Manifest, Version, VersionError

RELATIVE_TOLERANCE = 1e-4
ABSOLUTE_TOLERANCE = 1e-7
_WARM_UP_ROWS = (256, 1)


class Scores:
    """A float32 array per output, with a cell per row, all from one version.

    An output that the logs could not train is None as an attribute, and absent from `outputs`.
    """

    __slots__ = ("manifest", "outputs", "version")

    def __init__(
        self, version: int, outputs: dict[str, Array], manifest: Manifest | None = None
    ) -> None:
        self.version = version
        self.outputs = outputs
        self.manifest = manifest
        """It says what each output predicts."""

    @property
    def p_click(self) -> Array | None:
        return self.outputs.get("p_click")

    @property
    def p_conversion(self) -> Array | None:
        """Given a click, for the goal of the row's campaign."""
        return self.outputs.get("p_conversion")

    @property
    def p_view_conversion(self) -> Array | None:
        """Given an impression without a click."""
        return self.outputs.get("p_view_conversion")

    @property
    def value(self) -> Array | None:
        """Given a conversion."""
        return self.outputs.get("value")

    @property
    def expected_value(self) -> Array | None:
        """Of one impression, not of a thousand."""
        return self.outputs.get("expected_value")

    def __getitem__(self, output: str) -> Array:
        return self.outputs[output]

    def __repr__(self) -> str:
        return f"Scores(version={self.version}, outputs={self.outputs})"


class Scorer:
    """Exists only for a version that loads and reproduces its example rows. Thread-safe."""

    def __init__(self, version: Version) -> None:
        self.manifest = manifest = version.manifest
        self.encoder = RowEncoder(manifest)
        self._number, self._outputs = manifest.version, manifest.outputs
        if not manifest.examples or not manifest.outputs or not manifest.inputs:
            raise VersionError("its manifest lacks example rows, inputs or outputs")
        try:
            self._session = _open_session(version.onnx)
            examples = example_tensors(manifest)
            _compare(manifest, self.run(examples))
            for rows in _WARM_UP_ROWS:
                self.run({k: v.take(range(rows), 0, mode="wrap") for k, v in examples.items()})
        except (VersionError, MemoryError):
            raise
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise VersionError(f"ONNX Runtime cannot run it: {error}") from None

    def run(self, tensors: Tensors) -> Scores:
        arrays = self._session.run(self._outputs, tensors)
        return Scores(self._number, dict(zip(self._outputs, arrays)), self.manifest)  # noqa: B905


def example_tensors(manifest: Manifest) -> Tensors:
    """The inputs of a manifest's example rows."""
    rows = manifest.examples
    widths = (len(manifest.categorical), len(manifest.numeric))
    if any((len(row.categorical), len(row.numeric)) != widths for row in rows):
        raise VersionError("its example rows do not have the fields that its manifest names")
    tensors = {
        "categorical": np.array([row.categorical for row in rows], object),
        "numeric": np.array([row.numeric for row in rows], np.float32),
        "time": np.array([row.time or 0 for row in rows], np.int64),
    }
    if unknown := set(manifest.inputs) - tensors.keys():
        raise VersionError(f"it takes inputs that this release cannot give: {sorted(unknown)}")
    return {name: tensors[name] for name in manifest.inputs}


def _compare(manifest: Manifest, scores: Scores) -> None:
    for name, found in scores.outputs.items():
        stated = np.array([row.outputs.get(name, np.nan) for row in manifest.examples])
        if found.shape != stated.shape or not np.allclose(
            found, stated, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE
        ):
            raise VersionError(f"its example rows give another {name} than its manifest states")


def _open_session(onnx: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    # A call runs on its caller's thread. With no pool, nothing spins while the bidder is idle.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # failures are raised, and need not be printed too
    providers = ["CPUExecutionProvider"]
    # From bytes, ONNX Runtime holds the GIL for about 1 ms per MB and keeps a copy of them.
    # From a file it does neither, so bytes are only for a process that can write nowhere.
    with suppress(OSError), tempfile.TemporaryDirectory(prefix="bidloop-") as folder:
        path = Path(folder, MODEL_FILE)
        path.write_bytes(onnx)
        return onnxruntime.InferenceSession(path, options, providers)
    return onnxruntime.InferenceSession(onnx, options, providers)
