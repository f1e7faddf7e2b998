"""The pictures in a file: an image, or a few frames of a video."""

from itertools import islice
from pathlib import Path
from warnings import catch_warnings

import av
from PIL import Image, ImageOps

FRAMES = 4
MAX_PIXELS = 50_000_000
_FORMATS = "JPEG", "PNG", "GIF", "WEBP", "AVIF", "BMP", "TIFF"
_FRAMES_PER_SEEK = 600


def pictures_in(path: Path, kind: str) -> list[Image.Image]:
    """Raises ValueError with what is wrong with the file."""
    try:
        with catch_warnings(action="ignore"):
            return _frames(path) if kind == "video" else [_image(path)]
    except Image.DecompressionBombError:
        raise ValueError(f"has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # each decoder has errors of its own
        cause = getattr(error, "strerror", None) or str(error).partition(" '")[0]
        raise ValueError(f"is no {kind} that can be read: {cause}") from None


def _image(path: Path) -> Image.Image:
    with Image.open(path, formats=_FORMATS) as image:
        _check_size(*image.size)
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def _frames(path: Path) -> list[Image.Image]:
    # A playlist could otherwise make the decoder open other files and addresses.
    options = {"protocol_whitelist": "none"}
    with path.open("rb") as file, av.open(file, "r", container_options=options) as video:
        if not video.streams.video:
            raise ValueError("it has no pictures")
        stream, frames = video.streams.video[0], []
        _check_size(stream.width, stream.height)
        for part in range(FRAMES):
            moment = (video.start_time or 0) + (video.duration or 0) * (part + 0.5) / FRAMES
            video.seek(int(moment))  # to the key frame before it
            for frame in islice(video.decode(stream), _FRAMES_PER_SEEK):
                if (frame.time or 0) * av.time_base >= moment:
                    break
            frames.append(frame.to_image())
        return frames


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
