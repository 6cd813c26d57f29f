"""Decoding one image as a viewer displays it, and resizing it to a model's shape."""

import contextlib
import functools
import io
import math
import os
import threading
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import Image, ImageCms

from kzoo.core.errors import DataError
from kzoo.data import decoders
from kzoo.data.decoders import MAX_PIXELS
from kzoo.data.image_formats import identify_unsupported_format
from kzoo.data.plain_images import decode_plain_image
from kzoo.data.stored_image import BIT_DEPTHS, StoredImage

Shape = tuple[int, int, int]
"""Height, width and channels."""

ImageFile = str | os.PathLike[str] | IO[bytes]

# `ImageOps.exif_transpose` also rewrites the other tags, and fails if one of them is corrupt.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FLOAT_TOLERANCE = 1e-3


class UnsupportedImageError(DataError):
    """The image file is valid, but its format, size or value range is not supported."""


def read_image(
    path: ImageFile, shape: Shape | None = None, bit_depth: int | None = None
) -> np.ndarray:
    """Reads the image that a viewer displays: EXIF-transposed, in sRGB, composited over white.

    Args:
        path: The file. Its content determines the format, not its name. Of an animation or a
            multi-page file, the first frame is read.
        shape: A `(height, width, channels)` to crop and resize the image to.
        bit_depth: The depth of the data, from 8 to 16, in a file with 16-bit samples that states
            no smaller depth. None means 16. Values above `2**bit_depth - 1` are clipped.

    Returns:
        `(height, width, 3)` uint8, or `shape`.

    Raises:
        DataError: The file is missing, corrupt or not an image. A valid file that cannot be read,
            such as one over 250 megapixels, raises the subclass `UnsupportedImageError`.
    """
    return decode_image(path, shape, bit_depth)[0]


def decode_image(
    path: ImageFile, shape: Shape | None = None, bit_depth: int | None = None
) -> tuple[np.ndarray, int | None]:
    """Returns the result of `read_image`, and the file's largest color sample.

    The largest sample is None unless `bit_depth` applies to the file. Pass its maximum over a
    data set to `infer_bit_depth`.
    """
    if bit_depth is not None and bit_depth not in range(8, 17):
        raise DataError(f"`bit_depth` must be from 8 to 16. Received: bit_depth={bit_depth!r}.")
    with _open_file(path) as file:
        # A JPEG of twice the draft size or more is decoded at a reduced scale instead.
        pixels = decode_plain_image(file, 2 * _get_draft_size(shape) if shape else math.inf)
        if pixels is not None:
            return fit_image(pixels, shape) if shape else pixels, None
        image = None if decoders.is_tiff(file) else decoders.open_with_pillow(file)
        if image is not None and decoders.has_8_bit_samples(image):
            return _crop_and_resize(_render_8_bit_image(image, shape), shape), None
        stored = decoders.decode_stored(file)
    validate_range(stored.colors, stored.max_value, str(path))
    return render_stored(stored, shape, bit_depth), stored.get_max_sample()


def infer_bit_depth(max_value: int) -> int:
    """Returns the smallest depth of 8, 10, 12, 14 and 16 bits that represents `max_value`."""
    return next((depth for depth in BIT_DEPTHS if max_value < 2**depth), 16)


def read_stored_image(path: ImageFile) -> StoredImage:
    """Reads a single-frame file at its stored depth, with its metadata."""
    with _open_file(path) as file:
        if (frame_count := decoders.count_frames(file)) == 1:
            return decoders.decode_stored(file)
    raise UnsupportedImageError(
        f"{path} has {frame_count:,} pages or frames, and only single images are supported here. "
        "Save each page as a separate file."
    )


def validate_range(colors: np.ndarray, max_value: int | None, name: str) -> None:
    """Raises `UnsupportedImageError` if `colors` exceed `max_value`, which defaults to 65535."""
    if not colors.size or (colors.dtype.kind == "u" and colors.itemsize <= 2):
        return
    max_value, minimum, maximum = max_value or 65535, colors.min(), colors.max()
    if not (minimum >= -_FLOAT_TOLERANCE and float(maximum) <= max_value + _FLOAT_TOLERANCE):
        raise UnsupportedImageError(
            f"Cannot read {name}: its {colors.dtype} values span {minimum:g}..{maximum:g}, and "
            f"only 0..{max_value} is supported. Rescale the values to that range."
        )


def render_stored(
    stored: StoredImage, shape: Shape | None = None, bit_depth: int | None = None
) -> np.ndarray:
    """Converts `stored` to the uint8 sRGB image that `read_image` returns for its file."""
    stored = stored.expand_palette()
    samples = stored.samples
    is_8_bit = samples.dtype == np.uint8 and stored.max_value == 255
    if not is_8_bit or stored.white_is_zero or stored.extra_channels:
        values = stored.normalize(stored.max_value or 2 ** (bit_depth or 16) - 1)
        if values.shape[2] == 5:  # Pillow has no CMYK mode with alpha; transparent is no ink
            values = values[..., :4] * values[..., 4:]
        values *= 255
        samples = np.rint(values, out=values).astype("uint8")
    mode = "CMYK" if stored.color_count == 4 else ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1]
    image = Image.frombytes(mode, samples.shape[1::-1], samples.tobytes())
    return _crop_and_resize(_convert_to_srgb(image, stored.icc_profile), shape)


class _PillowLimitOverride:
    """A reentrant, thread-safe context that raises `Image.MAX_IMAGE_PIXELS` to `MAX_PIXELS`.

    Pillow has no per-call limit: its plug-ins and `crop` read that process-wide value. The first
    thread to enter raises it and the last to exit restores it, so decoding stays parallel.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._saved_limit: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            limit = Image.MAX_IMAGE_PIXELS
            if limit is not None and limit < MAX_PIXELS:
                self._saved_limit, Image.MAX_IMAGE_PIXELS = limit, MAX_PIXELS

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth or self._saved_limit is None:
                return
            if Image.MAX_IMAGE_PIXELS == MAX_PIXELS:  # otherwise the application has set it since
                Image.MAX_IMAGE_PIXELS = self._saved_limit
            self._saved_limit = None


_pillow_limit_override = _PillowLimitOverride()


@contextlib.contextmanager
def _open_file(path: ImageFile) -> Iterator[IO[bytes]]:
    """Opens `path` under kzoo's pixel limit, and translates decoder exceptions to `DataError`."""
    file: IO[bytes]
    if isinstance(path, str | bytes | os.PathLike):
        try:
            file = open(path, "rb")  # noqa: PTH123, SIM115 (faster than Path and ExitStack)
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    else:
        file = path
    with contextlib.nullcontext() if file is path else file, _pillow_limit_override:
        if not file.seekable():
            file = io.BytesIO(file.read())
        try:
            yield file
        except Exception as error:  # decoders raise many exception types on corrupt input
            raise _translate_error(error, file, str(path)) from None


def _translate_error(error: Exception, file: IO[bytes], name: str) -> DataError:
    if isinstance(error, OSError) and error.strerror:
        return DataError(f"Cannot read {name}: {error.strerror}.")
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        reason = f"it is over {MAX_PIXELS // 10**6} megapixels. Downscale or tile it"
    elif isinstance(error, MemoryError):
        reason = "there is not enough memory to decode it. Downscale or tile it"
    elif "MAX_TEXT_" in str(error) or "text chunks" in str(error):
        reason = "its PNG metadata exceeds Pillow's size limit. Remove the metadata"
    elif isinstance(error, NotImplementedError):
        reason = f"unsupported format: {error}. Convert it to a grayscale or RGB PNG"
    elif format_name := identify_unsupported_format(file):
        reason = f"unsupported format: {format_name}. Convert it to PNG or 8-bit baseline JPEG"
    elif not file.seek(0, os.SEEK_END):
        return DataError(f"Cannot read {name}: the file is empty.")
    elif isinstance(error, Image.UnidentifiedImageError):
        return DataError(f"Cannot read {name}: it is corrupt, or not an image.")
    else:
        return DataError(f"Cannot read {name}: {error}.")
    return UnsupportedImageError(f"Cannot read {name}: {reason}.")


def fit_image(image: np.ndarray, shape: Shape) -> np.ndarray:
    """Center-crops a uint8 `(height, width, channels)` image, and resizes it to `shape`.

    Resizing is bilinear and antialiased. Grayscale, RGB and RGBA convert to grayscale or RGB.
    """
    if image.shape == shape:
        return image
    if image.shape[2] == shape[2] != 3:
        planes = [Image.fromarray(image[..., i]) for i in range(shape[2])]
        return np.concatenate([_crop_and_resize(x, (*shape[:2], 1)) for x in planes], axis=2)
    pillow_image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    return _crop_and_resize(_composite_over_white(pillow_image), shape)


def _crop_and_resize(image: Image.Image, shape: Shape | None) -> np.ndarray:
    if shape is None:
        return np.array(image)
    height, width, channels = shape
    if image.size != (width, height):
        scale = min(image.width / width, image.height / height)
        crop_width, crop_height = max(round(width * scale), 1), max(round(height * scale), 1)
        left, top = (image.width - crop_width) // 2, (image.height - crop_height) // 2
        if (crop_width, crop_height) != image.size:
            with _pillow_limit_override:
                image = image.crop((left, top, left + crop_width, top + crop_height))
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image.convert("L") if channels == 1 else image).reshape(shape)


def _get_draft_size(shape: Shape) -> int:
    return 4 * max(shape[:2])


def _render_8_bit_image(image: Image.Image, shape: Shape | None) -> Image.Image:
    if shape:  # a JPEG decodes far faster at a fraction of its size
        image.draft(None, (_get_draft_size(shape),) * 2)
    image.load()
    profile = image.info.get("icc_profile")
    if (orientation := decoders.get_orientation(image)) in _TRANSPOSES:
        image = image.transpose(_TRANSPOSES[orientation])
    return _convert_to_srgb(image, profile)


def _convert_to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and image.mode in ("P", "RGB", "RGBA", "CMYK"):
        if image.mode != "CMYK":
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if transform := _build_srgb_transform(profile, image.mode):
            image = transform.apply(image)
    return _composite_over_white(image)


@functools.lru_cache(16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        target = "RGBA" if mode == "RGBA" else "RGB"
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, target)
    except OSError, ImageCms.PyCMSError:
        return None  # viewers, too, ignore a profile that is corrupt or for another color mode


def _composite_over_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
