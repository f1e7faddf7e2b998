"""Pretrained encoders in ONNX Runtime. Each vector is computed once, and cached by its content."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import cached_assets_path, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Tokenizer

from bidloop_contract.arrays import Array
from bidloop_contract.errors import InputError, needs_extra
from streams.creatives.vectors import MAX_CREATIVES

MAX_BYTES = {"image": 50_000_000, "video": 500_000_000}
MAX_TOKENS = 256
_WEIGHTS = "onnx/model.onnx", "model.onnx", "model.safetensors"
_SIDE = 224
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_RECIPE = b"1"
"""Raise it when the same model would give other vectors."""


class Encoder:
    def __init__(self, model: str, kind: str) -> None:
        """`kind` is "text" or "image"."""
        self._kind, self._called = kind, f'[creatives] {kind}_model is "{model}"'
        self._folder, self._weights = self._find(model)
        digest = hashlib.sha256(_RECIPE + _digest(self._weights).encode()).hexdigest()
        self.fingerprint = f"{kind}.{digest[:16]}"
        self._cache = cached_assets_path("bidloop", "encoders", self.fingerprint)
        # The catalogue is read again at each change, which need not open every file.
        self.of_text = lru_cache(MAX_CREATIVES)(self._of_text)
        self._of_contents = lru_cache(2 * MAX_CREATIVES)(self._of_file)

    def of_file(self, path: Path, kind: str) -> Array:
        """Of an image or a video. Raises ValueError with what is wrong with the file."""
        if not path.is_file():
            raise ValueError("does not exist")
        status = path.stat()
        if status.st_size > MAX_BYTES[kind]:
            raise ValueError(f"is larger than {MAX_BYTES[kind] // 10**6} MB")
        return self._of_contents(path, kind, (status.st_size, status.st_mtime_ns))

    def _of_text(self, text: str) -> Array:
        name = hashlib.sha256(text.encode()).hexdigest()
        return self._cached(name, lambda: self._encode_text(text))

    def _of_file(self, path: Path, kind: str, _stamp: object) -> Array:
        return self._cached(f"{kind}.{_digest(path)}", lambda: self._encode_file(path, kind))

    def _cached(self, name: str, encode: Callable[[], Array]) -> Array:
        def write(file: Path) -> None:
            vector = encode()
            np.save(file, (vector / np.linalg.norm(vector)).astype(np.float16))

        vector: Array = np.load(self._kept(f"{name}.npy", write))
        return vector

    def _kept(self, name: str, write: Callable[[Path], None]) -> Path:
        """A file of the cache, which other processes see whole or not at all."""
        if not (file := self._cache / name).exists():
            with TemporaryDirectory(dir=self._cache) as scratch:
                write(Path(scratch, name))
                Path(scratch, name).replace(file)
        return file

    def _encode_text(self, text: str) -> Array:
        ids = np.array([self._tokenizer.encode(text[: 20 * MAX_TOKENS]).ids])
        return self._run(
            {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        )

    def _encode_file(self, path: Path, kind: str) -> Array:
        """The whole picture is squeezed into a square, since a crop would lose most of a banner."""
        with needs_extra("creatives", "A catalogue with images or videos"):
            from streams.creatives.media import pictures_in

        shape = self._session.get_inputs()[0].shape
        side = shape[-1] if isinstance(shape[-1], int) else _SIDE
        recipe = _IMAGENET | self._json("preprocessor_config.json")
        vectors = []
        for picture in pictures_in(path, kind):
            pixels = np.asarray(picture.resize((side, side))) / 255
            pixels = (pixels - recipe["image_mean"]) / recipe["image_std"]
            planes = pixels.transpose(2, 0, 1)[None].astype(np.float32)
            vectors.append(self._run({"pixel_values": planes}))
        mean: Array = np.mean(vectors, axis=0)
        return mean

    def _run(self, inputs: Mapping[str, Array]) -> Array:
        """The mean of the first output over its tokens, or over a picture's positions."""
        session = self._session
        try:
            found = session.run(None, {own.name: inputs[own.name] for own in session.get_inputs()})
        except Exception as error:  # ONNX Runtime's own classes
            raise InputError(f"{self._called}, which is no {self._kind} encoder: {error}") from None
        states = found[0][0].astype(np.float64)
        mean: Array = (
            states.mean(axis=(1, 2)) if states.ndim == 3 else np.atleast_2d(states).mean(0)
        )
        return mean

    def _find(self, model: str) -> tuple[Path, Path]:
        for name in _WEIGHTS:
            folder = Path(model)
            try:
                if not folder.is_absolute():
                    with disable_progress_bars():
                        folder = Path(snapshot_download(model, allow_patterns=["*.json", name]))
            except Exception as error:  # the hub's and its HTTP client's own classes
                cause = str(error).partition("\n")[0]
                raise InputError(
                    f"{self._called}, which is no folder and could not be fetched from Hugging "
                    f"Face: {cause}"
                ) from None
            if (folder / name).is_file():
                return folder, folder / name
        raise InputError(f"{self._called}, which has none of these: {', '.join(_WEIGHTS)}.")

    def _json(self, name: str) -> dict[str, Any]:
        file = self._folder / name
        return dict(json.loads(file.read_bytes())) if file.exists() else {}

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        except Exception as error:  # it raises no narrower class
            raise InputError(f"{self._called}, whose tokenizer.json fails: {error}") from None
        tokenizer.no_padding()
        tokenizer.enable_truncation(MAX_TOKENS)
        return tokenizer

    @cached_property
    def _session(self) -> Any:
        is_onnx = self._weights.suffix == ".onnx"
        file = self._weights if is_onnx else self._kept("model.onnx", self._export)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # it runs beside the learner
        try:
            return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's own classes
            raise InputError(f"{self._called}, which ONNX Runtime cannot load: {error}") from None

    def _export(self, out: Path) -> None:
        with needs_extra("creatives", f"{self._called}, whose export to ONNX"):
            if not (find_spec("torch") and find_spec("transformers")):
                raise ModuleNotFoundError
        program = [sys.executable, "-P", "-m", "streams.creatives.export"]
        arguments = [str(self._folder), self._kind, str(_SIDE), str(out)]
        result = subprocess.run([*program, *arguments], capture_output=True, text=True, check=False)
        if result.returncode:
            cause = result.stderr.strip().rpartition("\n")[2]
            raise InputError(f"{self._called}, whose export to ONNX failed: {cause}")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
