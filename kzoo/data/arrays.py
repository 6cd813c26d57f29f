"""Arrays as a source: passed in Python, or saved as `.npy` or `.npz`."""

import dataclasses
import functools
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from kzoo.core.errors import DataError
from kzoo.data.dataset import MEMORY_BYTES, Dataset, ImageSplit, compute_digest
from kzoo.data.images import Shape, fit_image, infer_bit_depth
from kzoo.data.membership import compute_row_keys
from kzoo.data.npy_file import NpyFile
from kzoo.data.random_crop import RandomCropSplit
from kzoo.io.files import translate_read_errors

ARRAYS_PREFIX = "arrays:"
"""The prefix of the placeholder that a saved recipe stores for arrays passed in Python."""

_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "pictures"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "viewpoints", "cameras"}
_HELD_OUT_WORDS = ("val", "valid", "validation", "test", "testing", "dev", "eval")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Arrays:
    """The images and optional labels of one split. Instances compare equal by content."""

    images: Any
    labels: np.ndarray | None = None

    @functools.cached_property
    def fingerprint(self) -> str:
        stride = -(-self.images.nbytes // MEMORY_BYTES) or 1  # subsamples a large array
        arrays = [x for x in (self.images[::stride], self.labels) if x is not None]
        content = (chunk.tobytes() for array in arrays for chunk in iterate_chunks(array))
        return compute_digest([str(self.images.shape).encode(), compute_digest(content).encode()])

    def __repr__(self) -> str:
        return ARRAYS_PREFIX + self.fingerprint

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arrays) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)


def load_arrays(
    train: Arrays, held_out: Arrays | None, shape: Shape | None, bit_depth: int | None = None
) -> Dataset:
    """Validates arrays, and resizes their images to `shape`. None gives `RandomCropSplit`s."""
    splits = [train] if held_out is None else [train, held_out]
    images = [to_channels_last(split.images, shape or (0, 0, 3)) for split in splits]
    max_value = _infer_max_value(images, bit_depth)
    return Dataset(
        _load_split(images[0], train.labels, shape, max_value),
        None if held_out is None else _load_split(images[1], held_out.labels, shape, max_value),
        train.fingerprint,
        bit_depth=max_value.bit_length() if max_value > 255 else None,
    )


def read_array_file(path: Path) -> tuple[Arrays, Arrays | None]:
    """Returns the training and held-out arrays of a `.npy` or `.npz` file. Nothing is unpickled."""
    with translate_read_errors(path, "NumPy arrays"):
        if not zipfile.is_zipfile(path):
            return Arrays(_open_npy(path)), None
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            if not (splits := _find_split_members(names)):
                raise ValueError(
                    "cannot identify the images. Name the arrays `images` and `labels`, or "
                    f"`x_train`, `y_train`, `x_test` and `y_test`. Received: {names}."
                )
            arrays = [Arrays(*(_read_member(archive, name) for name in split)) for split in splits]
            return arrays[0], arrays[1] if len(arrays) > 1 else None


def _find_split_members(names: list[str]) -> list[list[str]]:
    """Returns the names of the images and any labels, for the training and any held-out split."""
    if len(names) == 1 or names == ["arr_0", "arr_1"]:
        return [names]
    words = {name: set(name.lower().replace("-", "_").split("_")) for name in names}

    def find_members(*split_words: str) -> list[str]:
        def match_names(keywords: set[str]) -> list[str]:
            candidates = [name for name in names if words[name] & keywords]
            return [name for name in candidates if words[name] - keywords == set(split_words)]

        images = match_names(_IMAGE_WORDS) or [x for x in names if (x.lower(),) == split_words]
        if "images" in images:  # scikit-learn's data sets also contain them flattened, as `data`
            images = ["images"]
        return images + match_names(_LABEL_WORDS)[:1] if len(images) == 1 else []

    train = find_members("train") or find_members("training") or find_members()
    held_out = filter(None, map(find_members, _HELD_OUT_WORDS))
    return [train, *held_out][:2] if train else []


def _read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        return _read_or_map(member, archive.getinfo(f"{name}.npy").file_size)


def _open_npy(path: Path) -> np.ndarray | NpyFile:
    """Opens a `.npy` file so that overwriting it later cannot crash the process."""
    header = np.lib.format.open_memmap(path, "r")
    if header.nbytes > MEMORY_BYTES and header.flags.c_contiguous:
        return NpyFile(path, header)
    with path.open("rb") as file:
        return _read_or_map(file, header.nbytes)


def _read_or_map(file: IO[bytes], byte_count: int) -> np.ndarray:
    if byte_count <= MEMORY_BYTES:
        return np.lib.format.read_array(file)
    with tempfile.NamedTemporaryFile() as copy:  # the mapping outlives the name
        shutil.copyfileobj(file, copy)
        copy.flush()
        return np.lib.format.open_memmap(copy.name, "r")


def _load_split(
    images: np.ndarray, labels: np.ndarray | None, shape: Shape | None, max_value: int
) -> ImageSplit:
    if shape is None:
        original_shape = images.shape[1], images.shape[2], 3
        return RandomCropSplit.from_split(_load_split(images, None, original_shape, max_value))
    if labels is not None:
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if labels.shape[:1] != images.shape[:1]:
            raise DataError(
                f"`labels` must have one row for each of the {len(images)} images. "
                f"Received: labels.shape={labels.shape}."
            )

    def convert_to_uint8(batch: np.ndarray) -> np.ndarray:
        if batch.dtype == np.uint8 and max_value == 255:
            return batch
        return np.rint(batch * np.float32(255 / max_value)).astype("uint8")

    def fetch_images(ids: np.ndarray) -> np.ndarray:
        batch = convert_to_uint8(np.asarray(images[ids]))
        return batch if batch.shape[1:] == shape else np.stack([fit_image(x, shape) for x in batch])

    keys = compute_row_keys(map(convert_to_uint8, iterate_chunks(images)))
    split = ImageSplit(fetch_images, np.arange(len(images)), labels, keys=keys)
    return split if images.shape[1:] == shape else split.cache_in_memory(shape)


def to_channels_last(images: np.ndarray, shape: Shape) -> np.ndarray:
    """Returns `images` as `(count, height, width, channels)`, convertible to `shape`."""
    input_shape = images.shape
    if images.ndim == 3 and (input_shape[2] > 4 or input_shape[1:] == shape[:2]):
        images = images.reshape(*input_shape, 1)
    if images.ndim != 4:
        hint = " For one color image, pass `image[None]`." if images.ndim == 3 else ""
    elif not images.size:
        raise DataError(f"The images must not be empty. Received: shape {input_shape}.")
    elif images.shape[3] == shape[2] or (images.shape[3] in (1, 3, 4) and shape[2] in (1, 3)):
        return images
    elif input_shape[1] in (1, 3, 4):
        hint = " If the channels come first, pass `images.transpose(0, 2, 3, 1)`."
    else:
        hint = f" The model takes {shape[2]} channels."
    raise DataError(
        "The images must have shape (count, height, width, channels). "
        f"Received: shape {input_shape}.{hint}"
    )


def _infer_max_value(splits: list[np.ndarray], bit_depth: int | None) -> int:
    """Returns the full-intensity value of all `splits`. An ambiguous range raises `DataError`."""
    low, high, is_integral = measure_range(splits, stop_at_8_bits=True)
    if low >= 0 and high <= 1:
        return 1
    if low >= 0 and is_integral:
        is_16_bit = all(x.dtype.kind == "u" and x.dtype.itemsize == 2 for x in splits)
        if is_16_bit or (bit_depth and high > 255):
            return 2 ** resolve_bit_depth(int(high), bit_depth) - 1
        if high <= 255:
            return 255
    raise DataError(
        f"The images are {splits[0].dtype} in the range [{low:g}, {high:g}]. Pass integers from 0 "
        "to 255, values from 0 to 1, or deeper integers as uint16 or with data.bit_depth."
    )


def measure_range(arrays: list[Any], stop_at_8_bits: bool = False) -> tuple[float, float, bool]:
    """Returns the minimum and the maximum of `arrays`, and whether all values are integers.

    With `stop_at_8_bits`, a uint8 array is read only until a value above 1 determines the scale.
    """
    low, high, is_integral = np.inf, -np.inf, True
    for array in arrays:
        if array.dtype.kind not in "buif":
            raise DataError(f"The images must be numbers. Received: dtype={array.dtype}.")
        for chunk in iterate_chunks(array):
            low, high = np.minimum(low, float(chunk.min())), np.maximum(high, float(chunk.max()))
            if stop_at_8_bits and array.dtype == np.uint8 and high > 1:
                break
            if is_integral and chunk.dtype.kind == "f":
                is_integral = np.array_equal(chunk, np.rint(chunk))
    return low, high, is_integral


def resolve_bit_depth(max_sample: int, bit_depth: int | None) -> int:
    """Returns `bit_depth` if it represents `max_sample`. None infers the depth."""
    bit_depth = bit_depth or infer_bit_depth(max_sample)
    if max_sample >= 2**bit_depth:
        raise DataError(
            f"The images have values up to {max_sample:,}, which exceeds the {bit_depth} bits that "
            "data.bit_depth states or that the run was trained on. Set data.bit_depth to evaluate "
            "them, or to train a new run."
        )
    return bit_depth


def iterate_chunks(array: Any) -> Iterator[np.ndarray]:
    """Yields an array's rows in chunks of about 16 MB, since it may be larger than memory."""
    row_count = max(2**24 // max(array[:1].nbytes, 1), 1)
    return (array[start : start + row_count] for start in range(0, len(array), row_count))
