"""All 16 bits of a file with several channels. Pillow keeps only the high 8, but reads grey files whole."""

import io
import re
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

_INTERLEAVED = re.compile(r"(RGB[AXa]?|CMYK);16[BLN]")  # Pillow's raw modes, which end in the byte order.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SEPARATE_PLANES = 2  # A value of TIFF's planar configuration.
_PREMULTIPLIED = (1,)  # A value of TIFF's extra samples.
_PIECES = Tag.StripOffsets, Tag.StripByteCounts, Tag.TileOffsets, Tag.TileByteCounts
_SHARED_BY_PLANES = (
    *(Tag.ImageWidth, Tag.ImageLength, Tag.RowsPerStrip, Tag.TileWidth, Tag.TileLength),
    *(Tag.Compression, Tag.Predictor, Tag.Orientation),
)


def deep_channels(image: Any) -> tuple[np.ndarray, str] | None:
    """The upright values (height, width, channels) of a file that has just been opened, and their mode.

    None unless it has several channels of 16 bits. `image` itself is not decoded.
    """
    if image.format not in ("PNG", "PPM", "TIFF") or len(image.getbands()) == 1:
        return None
    arguments, tags = decoder_arguments(image.tile[0]), getattr(image, "tag_v2", {})
    mode = "RGBa" if tags.get(Tag.ExtraSamples) == _PREMULTIPLIED else image.mode
    if image.format == "PPM" and arguments[-1] == 65535:  # A lesser maximum states the depth.
        return _ppm_as_grey(image), mode
    if arguments[0] == "LA;16B":  # Its four bytes a pixel pass for those of an 8-bit RGBA file.
        return _decoded_as(image, "RGBA").view(">u2"), "LA"
    if tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES and 16 in tags.get(Tag.BitsPerSample, ()):
        file = Path(image.filename).read_bytes()
        return np.dstack([_plane_as_grey(file, tags, plane) for plane in range(len(mode))]), mode
    if _INTERLEAVED.fullmatch(arguments[0]):
        # Told of the other byte order, Pillow keeps the low byte. It must not divide either byte by alpha.
        layout, order = arguments[0][:-1].upper(), arguments[0][-1]
        high, low = (_decoded_as(image, layout + each) for each in (order, _OTHER_ORDER[order]))
        return high.astype(np.uint16) << 8 | low, mode
    return None


def decoder_arguments(tile: Any) -> tuple[Any, ...]:
    """The first of them is the raw mode."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _decoded_as(image: Any, raw_mode: str) -> np.ndarray:
    with Image.open(image.filename, formats=[image.format]) as again:
        again.tile = [tile._replace(args=(raw_mode, *decoder_arguments(tile)[1:])) for tile in again.tile]
        return np.asarray(ImageOps.exif_transpose(again))


def _ppm_as_grey(image: Any) -> np.ndarray:
    """Under another header, the same values are a grey picture with a column for each channel."""
    (tile,), (width, height) = image.tile, image.size
    magic = b"P2" if tile.codec_name == "ppm_plain" else b"P5"
    header = b"%b %d %d 65535\n" % (magic, width * len(image.mode), height)
    return _grey(header + Path(image.filename).read_bytes()[tile.offset :], "PPM").reshape(height, width, -1)


def _plane_as_grey(file: bytes, tags: Any, plane: int) -> np.ndarray:
    """Put a header before the file that describes one plane's strips or tiles as a grey picture."""
    grey = ImageFileDirectory_v2(prefix=tags.prefix)
    grey.update({tag: tags[tag] for tag in _SHARED_BY_PLANES if tag in tags})
    grey.update({Tag.BitsPerSample: 16, Tag.PhotometricInterpretation: 1})
    for tag in filter(tags.__contains__, _PIECES):
        grey[tag] = tuple(np.reshape(tags[tag], (tags[Tag.SamplesPerPixel], -1))[plane].tolist())
    header = tags.prefix + struct.pack("<HI" if tags.prefix == b"II" else ">HI", 42, 8)
    if Tag.TileOffsets in grey:  # Pillow moves the offsets of strips past the header by itself.
        start = len(header + grey.tobytes(len(header)))
        grey[Tag.TileOffsets] = tuple(start + offset for offset in grey[Tag.TileOffsets])
    return _grey(header + grey.tobytes(len(header)) + file, "TIFF")


def _grey(file: bytes, kind: str) -> np.ndarray:
    with Image.open(io.BytesIO(file), formats=[kind]) as image:
        return np.asarray(ImageOps.exif_transpose(image))
