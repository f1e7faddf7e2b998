"""The base of every table in the config."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationInfo


class Section(BaseModel):
    """Settings that are checked at construction, never change and refuse unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
    )


def _beside_the_config(path: Path, info: ValidationInfo) -> Path:
    return info.context["folder"] / path.expanduser() if info.context else path


ConfigPath = Annotated[Path, AfterValidator(_beside_the_config)]
"""A path that is relative to the config's folder."""


def listed(value: object) -> object:
    """One item may be written in the place of a list."""
    return value if isinstance(value, list | tuple) else (value,)
