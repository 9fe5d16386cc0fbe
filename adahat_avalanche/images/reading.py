"""From an image file of any common kind to a square of RGB pixels."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Pillow goes by a file's content, and would hand some other formats to outside programs.
_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"}
_KNOWN = {suffix: kind for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}
SUFFIXES = {*_KNOWN, ".heic", ".heif"}
"""What counts as an image in a folder. Pillow cannot read the last two, and their owner should hear so."""


class UnreadableImageError(ValueError):
    """A file that gives no picture."""


def read_image(path: str | os.PathLike[str], side: int) -> Image.Image:
    """The whole picture as a viewer shows it, upright and on white, resized to a square."""
    with _opened(path) as image:
        image.draft(None, (2 * side, 2 * side))  # A large JPEG decodes at a fraction of its size.
        ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image).resize((side, side), Image.Resampling.BICUBIC, reducing_gap=3)


def shorter_side(path: str | os.PathLike[str]) -> int:
    with _opened(path) as image:
        return min(image.size)


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    try:
        # Pillow warns of large pictures and odd metadata, both of which it reads.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=[*_KNOWN.values()]) as image:
            yield image
    except Exception as error:  # Each decoder has its own ways to fail on a damaged file.
        raise UnreadableImageError(f"Cannot read {path}: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is damaged, or not in a common format such as JPEG or PNG"
    if isinstance(error, Image.DecompressionBombError):
        return "it has too many pixels to decode safely; scale it down"
    return str(getattr(error, "strerror", None) or error).rstrip(".")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not all from 0 to {white}; save it with 8 or 16 bits")
    return Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))
