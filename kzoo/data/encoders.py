"""Writing a `StoredImage` as PNG or TIFF without losing sample depth."""

import dataclasses
import io
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from kzoo.core.errors import RunError
from kzoo.data.images import render_stored
from kzoo.data.stored_image import BIT_DEPTHS, STRAIGHT_ALPHA, StoredImage
from kzoo.io.files import atomic_write

LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff")

_COMPRESSION_LEVEL = 3  # a higher level takes as long as inpainting, and saves a few percent
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk
_METERS_PER_INCH = 0.0254


def choose_suffix(image: StoredImage) -> str:
    """Returns `.png` if PNG can store the samples of `image` unchanged, else `.tif`."""
    is_8_bit = image.samples.dtype == np.uint8
    is_16_bit = image.samples.dtype == np.uint16 and image.max_value is None
    fits_png = (
        (is_8_bit or (is_16_bit and not image.white_is_zero))
        and image.color_count != 4
        and image.extra_channels in ((), (STRAIGHT_ALPHA,))
    )
    return ".png" if fits_png else ".tif"


def validate_output_format(path: Path, image: StoredImage) -> None:
    """Raises `RunError` if the format that `path` names would lose depth or channels."""
    if path.suffix.lower() != ".png":
        return
    if image.samples.dtype.kind == "f":
        feature = f"{image.samples.dtype} samples"
    elif image.color_count == 4 and image.samples.itemsize > 1:
        feature = "16-bit CMYK"
    elif 0 in image.extra_channels:
        feature = "extra channels"
    else:
        return
    raise RunError(f"Cannot write {path}: PNG cannot store {feature}. Use the suffix .tif.")


def write_stored_image(path: Path, image: StoredImage) -> None:
    """Writes `image` in the format that the suffix of `path` names, with profile and resolution."""
    validate_output_format(path, image)
    with atomic_write(path) as temporary_path:
        if path.suffix.lower() == ".png":
            temporary_path.write_bytes(_encode_png(_convert_for_png(image)))
        else:
            _write_tiff(temporary_path, _convert_for_tiff(image))


def _scale_to_full_range(image: StoredImage) -> StoredImage:
    """Converts to 8 or 16 bits, black as zero and straight alpha. Distinct values stay distinct."""
    dtype = np.dtype("uint8" if image.samples.itemsize == 1 else "uint16")
    max_value = 2 ** (8 * dtype.itemsize) - 1
    samples = np.rint(image.normalize(image.max_value or 65535) * max_value).astype(dtype)
    return dataclasses.replace(
        image,
        samples=samples,
        max_value=max_value,
        packed_bits=None,
        white_is_zero=False,
        extra_channels=() if image.alpha is None else (STRAIGHT_ALPHA,),
    )


def _convert_for_png(image: StoredImage) -> StoredImage:
    if image.palette is not None:
        fits_png = image.samples.itemsize == 1 and not image.extra_channels
        return image if fits_png else image.expand_palette()
    if image.color_count == 4:
        return dataclasses.replace(
            image, samples=render_stored(image), max_value=255, extra_channels=(), icc_profile=None
        )
    if image.max_value == 1 and image.samples.shape[2] == 1:
        return dataclasses.replace(image, samples=image.samples != image.white_is_zero)
    is_full_range = image.max_value in (255, None) and choose_suffix(image) == ".png"
    return image if is_full_range and not image.white_is_zero else _scale_to_full_range(image)


def _encode_png(image: StoredImage) -> bytes:
    samples = np.ascontiguousarray(_squeeze_channels(image.samples))
    if samples.dtype == np.uint16:
        import imagecodecs

        data = bytes(imagecodecs.png_encode(samples, _COMPRESSION_LEVEL))
    else:
        pillow_image, options = Image.fromarray(samples), dict[str, Any]()
        if image.palette is not None:
            pillow_image.putpalette(image.palette[:, :3].tobytes())
            if image.palette[:, 3].min() < 255:
                options["transparency"] = image.palette[:, 3].tobytes()
        buffer = io.BytesIO()
        pillow_image.save(buffer, "PNG", compress_level=_COMPRESSION_LEVEL, **options)
        data = buffer.getvalue()
    # imagecodecs writes no resolution, so both encoders get their metadata chunks here.
    chunks = b""
    if image.icc_profile:
        chunks += _make_png_chunk(b"iCCP", b"ICC Profile\0\0" + zlib.compress(image.icc_profile))
    if image.resolution:
        divisor = _METERS_PER_INCH if image.resolution_is_dpi else 1
        densities = (max(round(value / divisor), 1) for value in image.resolution)
        chunks += _make_png_chunk(b"pHYs", struct.pack(">II?", *densities, image.resolution_is_dpi))
    return data[:_PNG_HEADER_BYTES] + chunks + data[_PNG_HEADER_BYTES:]


def _make_png_chunk(chunk_type: bytes, body: bytes) -> bytes:
    checksum = zlib.crc32(chunk_type + body)
    return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", checksum)


def _convert_for_tiff(image: StoredImage) -> StoredImage:
    if image.palette is not None:
        fits_tiff = image.palette[:, 3].min() == 255 and not image.extra_channels
        return image if fits_tiff else image.expand_palette()
    can_state_depth = (
        image.packed_bits
        or image.max_value in (None, *(2**depth - 1 for depth in BIT_DEPTHS))
        or (image.max_value == 1 and image.samples.dtype.kind == "f")
    )
    return image if can_state_depth else _scale_to_full_range(image)


def _write_tiff(path: Path, image: StoredImage) -> None:
    import tifffile

    samples, options = _squeeze_channels(image.samples), dict[str, Any]()
    photometric = {1: "minisblack", 3: "rgb", 4: "separated"}[image.color_count]
    if image.palette is not None:
        photometric = "palette"
        options["colormap"] = np.zeros((3, 256**samples.itemsize), "uint16")
        options["colormap"][:, : len(image.palette)] = image.palette[:, :3].T * np.uint16(257)
    elif image.packed_bits:
        options["bitspersample"] = image.packed_bits
    elif image.max_value not in (None, 1) and samples.itemsize > 1:
        is_float = samples.dtype.kind == "f"
        tag, tag_type = ("SMaxSampleValue", "d") if is_float else ("MaxSampleValue", "H")
        count = image.samples.shape[2]
        options["extratags"] = [(tag, tag_type, count, [image.max_value] * count)]
    tifffile.imwrite(
        path,
        samples,
        photometric="miniswhite" if image.white_is_zero else photometric,
        planarconfig="contig" if samples.ndim == 3 else None,
        extrasamples=image.extra_channels or None,
        iccprofile=image.icc_profile,
        resolution=image.resolution,
        resolutionunit="inch" if image.resolution and image.resolution_is_dpi else "none",
        metadata=None,
        **options,
    )


def _squeeze_channels(samples: np.ndarray) -> np.ndarray:
    return samples[..., 0] if samples.shape[2] == 1 else samples
