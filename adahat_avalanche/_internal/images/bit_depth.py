"""Bring pictures of more than 8 bits a channel down to 8.

Cameras and scanners put 10, 12 or 14 bits in a 16-bit file, and the file seldom says how many it uses.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from adahat_avalanche._internal.images.deep_channels import decoder_arguments, deep_channels

_DEPTHS = (8, 10, 12, 14, 16)
_WHITE_IS_ZERO = 0  # A value of TIFF's photometric interpretation.


def upright_in_8_bits(image: Image.Image, least_bits: int | None) -> tuple[Image.Image, int | None]:
    """Decode a file that has just been opened. Returns the picture, and its depth if that was inferred.

    The depth is the fewest bits that hold its values, and at least `least_bits`.
    """
    # The header is read first, as decoding uses it up.
    tags, white, deep = getattr(image, "tag_v2", {}), _stated_white(image), deep_channels(image)
    if deep is not None:
        return _channels_in_8_bits(*deep, least_bits)
    ImageOps.exif_transpose(image, in_place=True)
    if not image.mode.startswith(("I", "F")):
        return image, None
    values = np.asarray(image)
    bits = _depth(values, least_bits) if white is None else 0
    grey = _scaled(values, white or 2**bits - 1)
    # Pillow inverts such files only up to 8 bits.
    inverted = tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    return ImageOps.invert(grey) if inverted else grey, bits or None


def common_depth(depths: Iterable[int | None]) -> int | None:
    """The depth of a set of files. A dark picture shows too few bits, and a stuck pixel too many."""
    known = sorted(filter(None, depths))
    return known[int(0.9 * len(known))] if known else None


def _channels_in_8_bits(values: np.ndarray, mode: str, least_bits: int | None) -> tuple[Image.Image, int]:
    colours = len(mode.rstrip("Aa"))
    bits = _depth(values[..., :colours], least_bits)
    # An alpha channel may use all 16 bits whatever the depth of the colours.
    depths = [bits] * colours + [_depth(values[..., -1], bits)] * (len(mode) - colours)
    bands = [
        Image.fromarray((band >> 8).astype(np.uint8)) if depth == 16 else _scaled(band, 2**depth - 1)
        for band, depth in zip(np.moveaxis(values, -1, 0), depths, strict=True)
    ]
    return Image.merge(mode, bands).convert(mode.upper()), bits


def _depth(values: np.ndarray, least_bits: int | None) -> int:
    most = int(values.max())
    if most and not (values % 257).any():  # An 8-bit picture that was widened, however dark.
        return 16
    return max(next((bits for bits in _DEPTHS if most < 2**bits), 16), least_bits or 0)


def _scaled(values: np.ndarray, white: int) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not all from 0 to {white}; save it with 8 or 16 bits")
    return Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))


def _stated_white(image: Any) -> int | None:
    """The value of white, where a grey file's format leaves no doubt of it."""
    if image.mode == "F":
        return 1
    if image.format == "TIFF" and image.tag_v2.get(Tag.BitsPerSample) == (12,):
        return 4095
    if image.format == "PPM" and decoder_arguments(image.tile[0])[-1] not in ("I;16B", 65535):
        return 65535  # Pillow scales the file by the greatest value that its header names.
    return None
