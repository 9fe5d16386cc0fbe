"""From an image file of any common kind to a square of RGB pixels."""

import hashlib
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image, UnidentifiedImageError

from adahat_avalanche._internal.images.bit_depth import upright_in_8_bits

with suppress(ImportError):  # It is optional, as its codecs are under the GPL.
    import pillow_heif

    pillow_heif.register_heif_opener()

# Pillow goes by a file's content, and would hand some other formats to outside programs.
_FORMATS = {"AVIF", "BMP", "GIF", "HEIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"}
_KNOWN = {suffix: kind for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}
SUFFIXES = {*_KNOWN, ".heic", ".heif", ".hif"}
"""What counts as an image in a folder. The last three do without their reader too, to name the remedy."""
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
_FINGERPRINT_SIDE = 256  # A larger JPEG is decoded at a fraction of its size.


class UnreadableImageError(ValueError):
    """A file that gives no picture."""


@dataclass(frozen=True)
class ImageFacts:
    fingerprint: str
    """A hash of its pixels, so that a copy has the same one whatever its name and metadata."""
    bits: int | None
    """For a 16-bit file, how many of the bits its values use."""
    brightest: int
    """Its greatest value, from 0 to 255, when it is read at those bits."""


def read_image(path: str | os.PathLike[str], side: int, bits: int | None = None) -> Image.Image:
    """The whole picture as a viewer shows it, upright and on white, resized to a square.

    A 16-bit file is taken to use `bits` of them, or more if its values do.
    """
    with _opened(path) as image:
        image.draft(None, (2 * side, 2 * side))  # A large JPEG decodes at a fraction of its size.
        picture, _ = upright_in_8_bits(image, bits)
        return _as_rgb(picture).resize((side, side), Image.Resampling.BICUBIC, reducing_gap=3)


def examine(path: str | os.PathLike[str]) -> ImageFacts:
    """Decode the whole file, so that one that is damaged raises here."""
    with _opened(path) as image:
        image.draft(None, (_FINGERPRINT_SIDE, _FINGERPRINT_SIDE))
        picture, bits = upright_in_8_bits(image, None)
        pixels = np.asarray(_as_rgb(picture))
        digest = hashlib.sha256(f"{pixels.shape}".encode())
        digest.update(pixels.data)
        return ImageFacts(digest.hexdigest()[:16], bits, int(pixels.max()))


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
        raise UnreadableImageError(f"Cannot read {path}: {_cause(path, error)}.") from error


def _cause(path: str | os.PathLike[str], error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        if "HEIF" not in _KNOWN.values() and _is_heic(path):
            return "it is a HEIC photo; run pip install pillow-heif, or convert it to JPEG"
        return "it is damaged, or not in a common format such as JPEG or PNG"
    if isinstance(error, Image.DecompressionBombError):
        return "it has too many pixels to decode safely; scale it down"
    return str(getattr(error, "strerror", None) or error).rstrip(".")


def _is_heic(path: str | os.PathLike[str]) -> bool:
    """By its content, since apps that pass a photo on often call it a JPEG."""
    with open(path, "rb") as file:
        return file.read(12)[4:].startswith(_HEIC_BRANDS)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
