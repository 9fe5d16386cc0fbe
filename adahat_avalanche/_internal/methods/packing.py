"""A mask as bytes: at most a bit for each weight, and about its entropy if most of its flags are alike."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

_SIZE = np.dtype("<u4")


def pack(flags: Tensor) -> Tensor:
    """A zlib stream of the number of dimensions, the shape, and the flags at eight to a byte."""
    header = np.array([flags.ndim, *flags.shape], _SIZE)
    coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)  # A mask has no repeats to search for.
    stream = coder.compress(header.tobytes() + np.packbits(flags.cpu().numpy()).tobytes()) + coder.flush()
    return torch.frombuffer(bytearray(stream), dtype=torch.uint8).to(flags.device)


def unpack(packed: Tensor) -> Tensor:
    data = zlib.decompress(packed.cpu().numpy().tobytes())
    dimensions = int(np.frombuffer(data, _SIZE, 1)[0])
    shape = np.frombuffer(data, _SIZE, 1 + dimensions)[1:].tolist()
    bits = np.frombuffer(data, np.uint8, offset=_SIZE.itemsize * (1 + dimensions))
    flags = np.unpackbits(bits, count=math.prod(shape)).view(bool)
    return torch.from_numpy(flags).view(shape).to(packed.device)
