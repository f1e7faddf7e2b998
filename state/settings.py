"""The [state] table: where a live worker keeps its state, and where copies of it go."""

from pathlib import Path

from pydantic import Field, ValidationInfo, field_validator

from bidloop_contract.config.section import ConfigPath, Section
from bidloop_contract.durations import Duration


class StateSettings(Section):
    """Paths are relative to the config file."""

    dir: ConfigPath = Path("state-data")
    """A folder on the worker's own disk. Workers on one machine may share it."""
    checkpoints: str | None = None
    """A folder that all workers reach, or "s3://bucket/path". By default, checkpoints/ in `dir`,
    which does not survive the loss of that disk."""
    checkpoint_every: Duration = Field(default="5m", gt=0)  # type: ignore[assignment]
    """How often each stage copies its state there. Keep it far below the topics' retention."""
    keep_checkpoints: Duration = Field(default="3d")  # type: ignore[assignment]
    """How far back, on the learner's clock, `bidloop rewind` finds a checkpoint."""
    start_from: ConfigPath | None = None
    """A backtest's output folder. A new service takes over its open windows and its models."""

    @field_validator("checkpoints")
    @classmethod
    def _folder_or_bucket(cls, place: str | None, info: ValidationInfo) -> str | None:
        if place is None or place.startswith("s3://"):
            return place
        if "://" in place or not place:
            raise ValueError('write a folder or "s3://bucket/path"')
        return str(info.context["folder"] / Path(place).expanduser()) if info.context else place

    @property
    def checkpoint_place(self) -> str:
        return self.checkpoints or str(self.dir / "checkpoints")
