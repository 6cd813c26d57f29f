"""Decoding files to `StoredImage`, including the sample depths that Pillow reduces to 8 bits.

A valid file with an unsupported feature raises `NotImplementedError`, which names the feature.
"""

import contextlib
import contextvars
import dataclasses
import logging
import operator
import re
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from kzoo.data.stored_image import BIT_DEPTHS, STRAIGHT_ALPHA, StoredImage, apply_orientation

MAX_PIXELS = 250_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")

# Values of TIFF's PhotometricInterpretation tag.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_COLOR_COUNTS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3, _PALETTE: 1, _CMYK: 4}
_UNCOMPRESSED, _OLD_JPEG, _JPEG = 1, 6, 7
_PILLOW_COMPRESSIONS = (_UNCOMPRESSED, 5, _OLD_JPEG, _JPEG, 8, 32773, 32946, 34925, 50000)
_UNITS_PER_INCH = {2: 1.0, 3: 2.54}
_PACKED_BITS = {*range(1, 16)} - {8}

_tiff_errors = contextvars.ContextVar[list[str] | None]("tiff_errors", default=None)


def is_tiff(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def open_with_pillow(file: IO[bytes]) -> Image.Image:
    """Reads the header of `file`, and checks the pixel count before anything is allocated."""
    image = Image.open(file, formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    _rescale_color_key(image)
    return image


def has_8_bit_samples(image: Image.Image) -> bool:
    """Returns whether Pillow decodes `image`, which is not loaded yet, without losing depth."""
    if image.format == "PNG":
        return ";16" not in _get_decoder_arguments(image)[0]
    return image.format != "PPM" or (image.mode != "F" and _get_netpbm_max_value(image) == 255)


def get_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation. In a PNG that is not loaded, only the header is searched."""
    try:
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except SyntaxError, ValueError, TypeError, struct.error:  # viewers ignore corrupt tags too
        return 1


def count_frames(file: IO[bytes]) -> int:
    """Counts pages or animation frames, excluding thumbnails and the extra images of an MPO."""
    if not is_tiff(file):
        image = open_with_pillow(file)
        return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    with _open_tiff(file) as (tiff, _):
        pages = [page for page in tiff.pages if not (page.is_reduced or page.is_mask)]
        # A large ImageJ stack has one directory for all of its images.
        stack_size = (tiff.imagej_metadata or {}).get("images", 1) if len(pages) == 1 else 1
        return max(sum(page.imagedepth for page in pages), stack_size, 1)


def decode_stored(file: IO[bytes]) -> StoredImage:
    """Decodes the first frame of `file`."""
    return _decode_tiff(file) if is_tiff(file) else _decode_with_pillow(file)


def _decode_with_pillow(file: IO[bytes]) -> StoredImage:
    image = open_with_pillow(file)
    if image.format != "AVIF" and has_8_bit_samples(image):
        stored = _convert_8_bit_image(image)
    elif image.format == "PPM":
        stored = _decode_netpbm(image, file)
    else:
        stored = _decode_with_imagecodecs(image, file)
    orientation = get_orientation(image)
    return dataclasses.replace(
        stored,
        samples=apply_orientation(stored.samples, orientation),
        icc_profile=None if image.mode == "LAB" else image.info.get("icc_profile"),
        orientation=orientation,
        resolution=_orient_resolution(image.info.get("dpi", image.info.get("aspect")), orientation),
        resolution_is_dpi="dpi" in image.info,
        is_lossy=_is_lossy(image, file),
    )


def _convert_8_bit_image(image: Image.Image) -> StoredImage:
    image.load()
    if image.mode == "P":
        swatch = image.crop((0, 0, 256, 1))  # inherits the palette and its transparency
        swatch.frombytes(bytes(range(256)))
        indices = np.atleast_3d(np.asarray(image))
        color_count = max(len(image.getpalette() or ()) // 3, int(indices.max()) + 1)
        palette = np.asarray(swatch.convert("RGBA"))[0, :color_count]
        return StoredImage(samples=indices, max_value=255, palette=palette)
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
    elif image.mode not in ("1", "L", "RGB", "CMYK"):
        image = image.convert("RGB")
    return StoredImage(
        samples=np.atleast_3d(np.asarray(image).astype("uint8", copy=False)),
        max_value=1 if image.mode == "1" else 255,
        packed_bits=1 if image.mode == "1" else None,
        extra_channels=(STRAIGHT_ALPHA,) if image.mode in ("LA", "RGBA") else (),
    )


def _decode_with_imagecodecs(image: Image.Image, file: IO[bytes]) -> StoredImage:
    """Decodes AVIF, or 16-bit PNG."""
    import imagecodecs

    file.seek(0)
    data, max_value = file.read(), None
    if image.format == "AVIF":
        samples = np.atleast_3d(imagecodecs.avif_decode(data, index=0))
        max_value = 2 ** imagecodecs.avif_info(data)["bitspersample"] - 1
    else:
        if b"eXIf" in data or b"Raw profile type exif" in data:
            image.load()  # Pillow finds metadata after the pixels only by decoding them
        samples = np.atleast_3d(imagecodecs.png_decode(data))  # a color key becomes alpha
    extra_channels = (STRAIGHT_ALPHA,) if samples.shape[2] in (2, 4) else ()
    return StoredImage(samples=samples, max_value=max_value, extra_channels=extra_channels)


def _decode_netpbm(image: Image.Image, file: IO[bytes]) -> StoredImage:
    """Reads the samples after the header. Pillow would rescale them, in a Python loop."""
    if image.mode == "F":
        return StoredImage(samples=np.atleast_3d(np.asarray(image)), max_value=1)
    max_value = _get_netpbm_max_value(image)
    dtype = np.dtype("uint8" if max_value < 256 else "uint16")
    shape = image.height, image.width, len(image.getbands())
    sample_count = shape[0] * shape[1] * shape[2]
    tile = image.tile[0]  # type: ignore[attr-defined]
    file.seek(tile.offset)
    if tile.codec_name == "ppm_plain":
        samples = np.array(re.sub(rb"#[^\r\n]*", b"", file.read()).split()[:sample_count], dtype)
    else:
        samples = np.frombuffer(file.read(sample_count * dtype.itemsize), dtype.newbyteorder(">"))
    if samples.size < sample_count:
        raise OSError("image file is truncated")
    return StoredImage(
        samples=np.minimum(samples, max_value, dtype=dtype).reshape(shape),
        max_value=None if max_value == 65535 else max_value,
    )


def _get_decoder_arguments(image: Any) -> tuple[Any, ...]:
    """Returns the arguments of Pillow's decoder. The first is the layout of the stored samples."""
    arguments = image.tile[0].args if image.tile else ""
    return arguments if isinstance(arguments, tuple) else (arguments,)


def _get_netpbm_max_value(image: Image.Image) -> int:
    raw_mode, *max_value = _get_decoder_arguments(image)
    default = 65535 if raw_mode == "I;16B" else 255
    return max_value[0] if max_value else default


def _rescale_color_key(image: Image.Image) -> None:
    """Pillow scales 2-bit and 4-bit PNG samples to 8 bits, but not their transparent value."""
    key = image.info.get("transparency")
    if key is not None and image.format == "PNG":
        max_value = {"L;2": 3, "L;4": 15}.get(_get_decoder_arguments(image)[0])
        if max_value and key <= max_value:
            image.info["transparency"] = key * 255 // max_value


def _is_lossy(image: Image.Image, file: IO[bytes]) -> bool:
    if image.format == "WEBP":
        file.seek(0)
        return b"VP8L" not in file.read()
    return image.format in ("JPEG", "MPO", "AVIF") or image.info.get("compression") == "jpeg"


def _orient_resolution(resolution: Any, orientation: int) -> tuple[float, float] | None:
    if resolution is None or not all(0 < value < 1e8 for value in resolution):
        return None
    horizontal, vertical = map(float, resolution)
    return (vertical, horizontal) if orientation in (5, 6, 7, 8) else (horizontal, vertical)


@contextlib.contextmanager
def _open_tiff(file: IO[bytes]) -> Iterator[tuple[Any, list[str]]]:
    """Yields a `TiffFile`, and the errors that tifffile logs instead of raising, as for padding."""
    import tifffile

    tifffile.logger().addFilter(_capture_tiff_log)
    errors: list[str] = []
    file.seek(0)
    with _tiff_errors.set(errors), tifffile.TiffFile(file) as tiff:
        yield tiff, errors


def _capture_tiff_log(record: logging.LogRecord) -> bool:
    errors = _tiff_errors.get()
    if errors is not None and record.levelno >= logging.ERROR:
        errors.append(record.getMessage())
    return errors is None


def _decode_tiff(file: IO[bytes]) -> StoredImage:
    with _open_tiff(file) as (tiff, errors):
        if not tiff.pages:
            raise OSError("the TIFF file is truncated or has no pages")
        page = tiff.pages.first
        if page.imagewidth * page.imagelength * page.imagedepth > MAX_PIXELS:
            raise Image.DecompressionBombError
        orientation = int(page.tags.valueof("Orientation", 1))
        if _needs_color_conversion(page):
            return dataclasses.replace(_decode_with_pillow(file), orientation=orientation)
        _validate_tiff_page(page)
        extra_channels = _get_extra_channels(page)
        errors.clear()  # corrupt metadata does not affect the samples
        # The axes are (separate samples, depth, height, width, contiguous samples).
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        if errors:
            raise OSError(f"the TIFF data is corrupt ({errors[0]})")
        samples = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)
        samples = samples.astype("uint8") if samples.dtype == bool else samples
        scale = _UNITS_PER_INCH.get(page.resolutionunit, 1)
        resolution = [x * scale for x in page.resolution] if "XResolution" in page.tags else None
        has_polarity = "PhotometricInterpretation" in page.tags or page.bitspersample == 1
        return StoredImage(
            samples=apply_orientation(samples, orientation),
            max_value=_get_tiff_max_value(page, samples),
            extra_channels=extra_channels,
            white_is_zero=has_polarity and page.photometric == _WHITE_IS_ZERO,
            palette=_get_tiff_palette(page) if page.photometric == _PALETTE else None,
            icc_profile=page.iccprofile,
            orientation=orientation,
            resolution=_orient_resolution(resolution, orientation),
            resolution_is_dpi=page.resolutionunit in _UNITS_PER_INCH,
            packed_bits=page.bitspersample if page.bitspersample in _PACKED_BITS else None,
            is_lossy=page.compression == _JPEG,
        )


def _needs_color_conversion(page: Any) -> bool:
    """Returns whether `page` is 8-bit YCbCr or Lab, which only Pillow converts to RGB."""
    return (
        (page.photometric in (_YCBCR, _LAB) or page.compression == _OLD_JPEG)
        and page.bitspersample == 8
        and page.samplesperpixel in ((3,) if page.photometric == _LAB else (1, 3))
        and page.compression in _PILLOW_COMPRESSIONS
    )


def _validate_tiff_page(page: Any) -> None:
    import tifffile

    if not (page.imagewidth and page.imagelength and page.dataoffsets):
        raise OSError("the TIFF header is truncated or corrupt")
    end = max(map(operator.add, page.dataoffsets, page.databytecounts, strict=False))
    if page.compression != _UNCOMPRESSED and end > page.parent.filehandle.size:
        raise OSError("image file is truncated")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise NotImplementedError(f"TIFF compression {name}")
    if page.photometric not in _COLOR_COUNTS:
        name = getattr(page.photometric, "name", page.photometric)
        raise NotImplementedError(f"{page.bitspersample}-bit TIFF in the color space {name}")
    if page.dtype is None or page.dtype.kind not in "buif" or isinstance(page.bitspersample, tuple):
        raise NotImplementedError(
            f"TIFF with SampleFormat={int(page.sampleformat)}, BitsPerSample={page.bitspersample}"
        )


def _get_extra_channels(page: Any) -> tuple[int, ...]:
    color_count = _COLOR_COUNTS[page.photometric]
    extra_count = page.samplesperpixel - color_count
    if not 0 <= extra_count <= (1 if color_count == 1 else 3):
        raise NotImplementedError(f"multi-channel TIFF ({page.samplesperpixel} channels)")
    stated = [min(int(value), STRAIGHT_ALPHA) for value in page.extrasamples]
    return tuple([*(stated or [STRAIGHT_ALPHA]), 0, 0][:extra_count])


def _get_tiff_max_value(page: Any, samples: np.ndarray) -> int | None:
    is_float = samples.dtype.kind == "f"
    if not is_float and page.bitspersample < 16:
        return 2**page.bitspersample - 1
    # Some writers store the image's actual extremes in these tags, which does not state a depth.
    for prefix in ("", "S"):
        minimum = np.max(page.tags.valueof(f"{prefix}MinSampleValue", 0))
        maximum = np.max(page.tags.valueof(f"{prefix}MaxSampleValue", 0))
        is_depth = minimum == 0 and maximum in [2**depth - 1 for depth in BIT_DEPTHS[:-1]]
        if is_depth and samples.max() <= maximum:
            return int(maximum)
    return 1 if is_float else None


def _get_tiff_palette(page: Any) -> np.ndarray:
    colors = page.colormap.T
    colors = colors >> 8 if colors.max() > 255 else colors  # old writers store 8-bit values
    return np.pad(colors.astype("uint8"), [(0, 0), (0, 1)], constant_values=255)
