"""The base of every table in the config."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Settings that are checked at construction, never change and refuse unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
    )
