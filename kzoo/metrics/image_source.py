"""Image sets for computing metrics. Each image has 8 bits, and is read at its original size."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kzoo.core.errors import ConfigError, DataError
from kzoo.data import read_image
from kzoo.data.arrays import Arrays, iterate_chunks, measure_range, to_channels_last
from kzoo.data.dataset import ImageSplit, compute_digest
from kzoo.data.directory import reject_corrupt_files
from kzoo.data.listing import format_skipped, list_directory
from kzoo.data.source_parser import BuiltinSource, PathSource, parse_source, validate_unambiguous
from kzoo.data.sources import read_source_arrays

logger = logging.getLogger(__name__)

Range = tuple[float, float]
"""The pixel values of zero and of full intensity."""

Reader = tuple[int, Callable[[int], np.ndarray]]
"""An image count, and a function from an index to that `(h, w, 1 or 3)` uint8 image."""

MAX_SAMPLES = 10_000_000
"""The largest sample count to generate. Shuffling the indices takes memory for each sample."""

_MAX_SAMPLER_BATCH_SIZE = 256
_MAX_OUTLIER_FRACTION = 0.01
_MAX_10_BIT_VALUE = 1023


@dataclasses.dataclass(frozen=True)
class ImageSource:
    """A set of images to compute features of. Without `iterate_content` it is never cached."""

    source: str  # a description of the set, including its split
    count: int
    iterate_readers: Callable[[], Iterable[Reader]]  # they cover all the images, in order
    iterate_content: Callable[[], Iterable[bytes]] | None = None  # changes if any image does


def open_image_source(source: Any, value_range: Range | None = None) -> ImageSource:
    """Opens a directory, an array, an array file, or a name such as `cifar10` or `cifar10:test`."""
    if isinstance(source, ImageSource):
        return source
    if not isinstance(source, str | os.PathLike):
        return _open_array(_to_array(source), "an array", value_range)
    validate_unambiguous(source)
    parsed = parse_source(source, allow_split=True)
    if isinstance(parsed, PathSource) and parsed.split is None and parsed.path.is_dir():
        return _open_directory(parsed.path)
    train, held_out = read_source_arrays(parsed, "The image set")
    assert isinstance(parsed, BuiltinSource | PathSource)  # other text sources have raised
    name = parsed.text
    value_range = (0, 255) if isinstance(parsed, BuiltinSource) else value_range
    if parsed.split == "test":
        if held_out is None:
            raise DataError(f"{name} has no test split.")
        return _open_array(held_out.images, f"{name}, test split", value_range)
    return _open_array(train.images, f"{name}, train split" if held_out else name, value_range)


def _open_directory(root: Path) -> ImageSource:
    """Opens all images in `root`, or in its `train` subdirectory if it has splits."""
    if (root / "run.json").exists():
        raise DataError(f"{root} is a run directory, not an image directory: use `kzoo evaluate`.")
    listing = list_directory(root)
    for message in format_skipped(listing.skipped):
        logger.warning(f"{root}: {message}")
    paths = [listing.root / name for name in listing.train]
    jpeg_count = sum(path.suffix.lower().startswith(".j") for path in paths)

    def iterate_readers() -> Iterator[Reader]:
        bit_depth = reject_corrupt_files(listing.root, listing.train)  # before computing features
        yield len(paths), lambda index: read_image(paths[index], bit_depth=bit_depth)

    def iterate_content() -> Iterator[bytes]:
        yield b"files decoded at their depth"
        for path in paths:
            yield compute_digest([path.read_bytes()]).encode() if os.access(path, os.R_OK) else b"?"

    source = f"{root}, train split" if listing.has_split_directories else str(root)
    if jpeg_count:
        source += f", {jpeg_count:,} JPEG files"
    return ImageSource(source, len(paths), iterate_readers, iterate_content)


def _open_array(images: np.ndarray, source: str, value_range: Range | None) -> ImageSource:
    images = _validate_shape(images)
    resolved_range = _resolve_range(images, value_range)

    def read(index: int) -> np.ndarray:
        return _quantize_images(images[index], resolved_range)

    def iterate_content() -> Iterator[bytes]:
        yield repr((images.shape, images.dtype, *resolved_range)).encode()
        yield from (chunk.tobytes() for chunk in iterate_chunks(images))

    return ImageSource(source, len(images), lambda: [(len(images), read)], iterate_content)


def open_split(split: ImageSplit, source: str, max_count: int) -> ImageSource:
    """Opens `split` as a model reads it, limited to a fixed random subset of `max_count` images."""
    split = split.subset(np.sort(np.random.RandomState(0).permutation(len(split))[:max_count]))
    count = len(split)

    def read(index: int) -> np.ndarray:
        return split.read(slice(index, index + 1))[0]

    def iterate_content() -> Iterator[bytes]:
        yield repr(read(0).shape).encode()
        yield from (split.read(slice(i, i + 256)).tobytes() for i in range(0, count, 256))

    return ImageSource(source, count, lambda: [(count, read)], iterate_content)


def open_sampler(
    sampler: Callable[[int, int], Any], count: int, seed: int, value_range: Range | None
) -> ImageSource:
    """Generates `count` images by calling `sampler(size, seed)` with equal sizes and new seeds."""
    if count > MAX_SAMPLES:
        raise ConfigError(
            f"FID `samples` (monitor.fid_samples) must be at most {MAX_SAMPLES:,}. "
            f"Received: {count:,}."
        )
    call_count = math.ceil(count / _MAX_SAMPLER_BATCH_SIZE)
    size = math.ceil(count / call_count)
    seeds = np.random.SeedSequence(seed).generate_state(call_count) >> 1

    def iterate_readers() -> Iterator[Reader]:
        for start, call_seed in zip(range(0, count, size), seeds.tolist(), strict=False):
            images = _to_array(sampler(size, call_seed))
            if images.shape[:1] != (size,):
                raise DataError(
                    f"`sampler` must return the {size} requested images. "
                    f"Received: shape={images.shape}."
                )
            images = _validate_shape(images)
            images = _quantize_images(images, _resolve_range(images, value_range, generated=True))
            yield min(size, count - start), images.__getitem__

    return ImageSource(f"samples of seed {seed}", count, iterate_readers)


def _to_array(images: Any) -> np.ndarray:
    if isinstance(images, Arrays):
        return images.images
    if isinstance(images, np.ndarray | list):
        return np.asarray(images)
    if not hasattr(images, "__array__"):
        raise DataError(f"Images must be an array or a path. Received: {type(images).__name__}.")
    from keras import ops

    return ops.convert_to_numpy(images)


def _validate_shape(images: np.ndarray) -> np.ndarray:
    images = to_channels_last(images, (0, 0, 3))
    if images.shape[3] == 4:
        raise DataError("Images must be grayscale or RGB. Received: 4 channels.")
    return images


def _resolve_range(images: np.ndarray, value_range: Range | None, generated: bool = False) -> Range:
    """Returns the range to quantize `images` with, after checking it against their values.

    One `value_range` is passed for both sets of a comparison, so it is not applied to an 8-bit or
    binary set that it cannot describe, such as a uint8 reference for samples in `(-1, 1)`.
    `generated` images are one batch from a sampler, which may be almost black.
    """
    low, high, is_integral = measure_range([images])
    is_8_bit = is_integral and low >= 0 and high <= 255
    is_binary = is_8_bit and high == 1
    inferred_range = (0.0, 1.0 if is_binary else 255.0)
    if value_range is None and is_8_bit:
        return inferred_range
    if value_range is None and images.dtype.kind == "f":
        raise DataError(
            "`value_range` is required for float images: pass one such as value_range=(-1, 1) or "
            f"--range -1 1, or convert the images to uint8. Received: dtype={images.dtype}."
        )
    minimum, maximum = map(float, (0, 255) if value_range is None else value_range)
    if not (minimum < maximum and np.isfinite(maximum - minimum)):
        raise DataError(f"`value_range` must be a finite (min, max). Received: {value_range}.")
    is_float_range = maximum <= 1 or minimum < 0
    margin = (maximum - minimum) / 4  # a generator may overshoot
    if (
        (is_binary and minimum < 0 and maximum <= 1)
        or (is_8_bit and images.dtype.kind != "f" and is_float_range and high > maximum + margin)
        or (images.dtype == np.uint8 and maximum >= _MAX_10_BIT_VALUE)
    ):
        return inferred_range

    outlier_count = sum(
        np.count_nonzero((chunk < minimum - margin) | (chunk > maximum + margin))
        for chunk in iterate_chunks(images)
    )
    # Floats from 0 to 1 fit into the other usual ranges too, and would lose their contrast.
    is_unit_range = not is_integral and low >= 0 and high <= 1
    if (
        not np.isfinite([low, high]).all()
        or (is_unit_range and (minimum < 0 or (maximum > 1 and not generated)))
        or outlier_count > _MAX_OUTLIER_FRACTION * images.size
    ):
        raise DataError(
            f"The pixel values must match the stated range [{minimum:g}, {maximum:g}]. Received: "
            f"values in [{low:g}, {high:g}]. Correct `value_range` or --range, or clip the images "
            "and convert them to uint8."
        )
    return minimum, maximum


def _quantize_images(images: np.ndarray, value_range: Range) -> np.ndarray:
    """Maps `value_range` to 0..255, and clips and rounds the result to uint8."""
    if images.dtype == np.uint8 and value_range == (0, 255):
        return images
    minimum, maximum = value_range
    scaled = (images.astype("float32") - minimum) * (255 / (maximum - minimum))
    return np.rint(scaled.clip(0, 255)).astype("uint8")
