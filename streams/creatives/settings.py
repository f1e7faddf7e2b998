"""The [creatives] table."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from bidloop_contract.config.section import ConfigPath, Section, listed


def _folder_or_name(model: str, info: ValidationInfo) -> str:
    folder = (info.context["folder"] if info.context else Path()) / Path(model).expanduser()
    return str(folder.absolute()) if folder.is_dir() or model.startswith((".", "~")) else model


_Model = Annotated[str, Field(min_length=1), AfterValidator(_folder_or_name)]


class CreativeSettings(Section):
    """What the creatives say and show, so that a new one is known before it has run."""

    files: Annotated[tuple[ConfigPath, ...], BeforeValidator(listed), Field(min_length=1)]
    """Tables with the column id, and any of text, image, video and vector."""
    feature: str = "creative"
    """The categorical feature that holds the id. It becomes exact."""
    text_model: _Model = "Xenova/all-MiniLM-L6-v2"
    """The encoder of texts: a name on Hugging Face, or a folder."""
    image_model: _Model = "facebook/dinov2-small"
    """The same for images, and for the frames of videos."""
    separator: str | None = None
    """What stands between cells. By default, whichever usual one fits the header."""
    encoding: str | None = None
    """Such as "cp1251". By default it is detected."""
    sheet: str | None = None
    """The sheet of a workbook. By default, the one that has the columns."""
