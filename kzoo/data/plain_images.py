"""Fast decoding of RGB JPEG and PNG files that have no metadata that affects their pixels.

For a small image, Pillow spends longer in Python, holding the GIL, than in its decoder.
"""

import contextlib
import functools
import re
import struct
from typing import IO

import numpy as np
from PIL import features

from kzoo.data.decoders import MAX_PIXELS

_HEADER_BYTES = 1024
_JFIF_SIGNATURE = b"\xff\xd8\xff\xe0\0\x10JFIF\0"
_BASELINE_FRAME, _START_OF_SCAN = 0xFFC0, 0xFFDA
_JPEG_MARKERS = {_BASELINE_FRAME, 0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD, 0xFFFE}  # JFIF, tables, comments
_END_OF_SCAN = re.compile(rb"\xff[^\0\xd0-\xd7]")  # any marker other than a restart
_PNG_RGB_FIELDS = b"\x08\x02\0\0\0"  # of IHDR: 8-bit RGB, not interlaced
_PNG_CHUNK_TYPES = {b"IHDR", b"IDAT", b"IEND", b"pHYs", b"tIME"}


def decode_plain_image(file: IO[bytes], jpeg_size_limit: float) -> np.ndarray | None:
    """Returns the `(height, width, 3)` uint8 pixels that Pillow would decode, or None.

    None is for any other file, a corrupt one, or a JPEG whose shorter side reaches the limit.
    """
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    with contextlib.suppress(struct.error, RuntimeError, ValueError):
        if header.startswith(_JFIF_SIGNATURE) and _has_same_jpeg_library():
            return _decode_jpeg(header, file, jpeg_size_limit)
        if header.startswith(b"\x89PNG") and header[24:29] == _PNG_RGB_FIELDS:
            return _decode_png(header + file.read())
    return None


@functools.cache
def _has_same_jpeg_library() -> bool:
    """Returns whether Pillow and imagecodecs both use libjpeg-turbo. Others round differently."""
    import imagecodecs

    has_turbo = imagecodecs.JPEG8.available and "turbo" in imagecodecs.jpeg8_version()
    return has_turbo and bool(features.check_feature("libjpeg_turbo"))


def _decode_jpeg(header: bytes, file: IO[bytes], size_limit: float) -> np.ndarray | None:
    import imagecodecs

    offset, bits, height, width, channels = 2, 0, 0, 0, 0
    marker, length = struct.unpack_from(">HH", header, offset)
    while marker in _JPEG_MARKERS:
        if marker == _BASELINE_FRAME:
            bits, height, width, channels = struct.unpack_from(">BHHB", header, offset + 4)
        offset += 2 + length
        marker, length = struct.unpack_from(">HH", header, offset)
    is_plain = (marker, bits, channels) == (_START_OF_SCAN, 8, 3)
    if not is_plain or height * width > MAX_PIXELS or min(height, width) >= size_limit:
        return None
    data = header + file.read()
    # The scan must end with the end-of-image marker, since imagecodecs would pad a truncated one.
    end = _END_OF_SCAN.search(data, offset + 2)
    return imagecodecs.jpeg8_decode(data) if end and end[0] == b"\xff\xd9" else None


def _decode_png(data: bytes) -> np.ndarray | None:
    import imagecodecs

    offset = 8
    while data[offset + 4 : offset + 8] in _PNG_CHUNK_TYPES:
        offset += 12 + int.from_bytes(data[offset : offset + 4])
    width, height = struct.unpack_from(">II", data, 16)
    is_plain = offset == len(data) and height * width <= MAX_PIXELS
    return imagecodecs.png_decode(data) if is_plain else None
