"""The tables [state] and [outcomes]: where a live service keeps what it writes."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo

from bidloop_contract.config.section import ConfigPath, Section
from bidloop_contract.durations import DAY, Duration


def _folder_or_bucket(place: str, info: ValidationInfo) -> str:
    if place.startswith("s3://"):
        return place
    if "://" in place or not place:
        raise ValueError('write a folder or "s3://bucket/path"')
    return str(info.context["folder"] / Path(place).expanduser()) if info.context else place


_Place = Annotated[str, AfterValidator(_folder_or_bucket)]


class OutcomeSettings(Section):
    """The live service's table of predictions and labels."""

    record: bool = True
    """Without it there is no such table, no recorder and no `bidloop report`."""
    path: _Place | None = None
    """A folder that all recorders reach, or "s3://bucket/path". By default it lies with the
    checkpoints."""
    keep: Duration = Field(default="30d", ge=DAY)  # type: ignore[assignment]
    """A day's files are deleted so long after that day."""


class StateSettings(Section):
    """Paths are relative to the config file."""

    dir: ConfigPath = Path("state-data")
    """A folder on the worker's own disk. Workers on one machine may share it."""
    checkpoints: _Place | None = None
    """A folder that all workers reach, or "s3://bucket/path". By default, checkpoints/ in `dir`,
    which does not survive the loss of that disk."""
    checkpoint_every: Duration = Field(default="5m", gt=0)  # type: ignore[assignment]
    """How often each stage copies its state there. Keep it far below the topics' retention."""
    keep_checkpoints: Duration = Field(default="3d")  # type: ignore[assignment]
    """How far back, on the learner's clock, `bidloop rewind` finds a checkpoint."""
    start_from: ConfigPath | None = None
    """A backtest's output folder. A new service takes over its open windows and its models."""

    @property
    def checkpoint_place(self) -> str:
        return self.checkpoints or str(self.dir / "checkpoints")
