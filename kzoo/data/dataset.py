"""The loaded form of a source: indexed uint8 images of one shape, in memory or read on demand."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from kzoo.core.errors import DataError
from kzoo.data.images import Shape
from kzoo.data.listing import format_truncated_list

MEMORY_BYTES = 2**30
"""The maximum size in bytes, at the model's image shape, of a data set that is cached in memory."""


@dataclasses.dataclass(frozen=True)
class ImageSplit:
    """One split of a data set. Two examples with any of their `keys` in common are the same."""

    noun: ClassVar[str] = "images"  # the plural name of the examples, for messages
    is_repeatable: ClassVar[bool] = False  # each read differs, so a batch may repeat an example

    fetch: Callable[[np.ndarray], np.ndarray]  # maps ids to (count, height, width, channels) uint8
    ids: np.ndarray
    labels: np.ndarray | None = None
    keys: np.ndarray | None = dataclasses.field(default=None, kw_only=True)  # (count, n) uint64

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, indices: np.ndarray | slice) -> np.ndarray:
        """Returns the images at `indices`."""
        return self.fetch(self.ids[indices])

    def select_indices(self, count: int) -> np.ndarray:
        """Returns the indices of up to `count` examples that represent the split."""
        return np.linspace(0, len(self) - 1, min(count, len(self))).astype(int)

    def read_evenly_spaced(self, count: int) -> Any:
        """Reads the examples of `select_indices`."""
        return self.read(self.select_indices(count))

    def read_preview(self, count: int) -> np.ndarray:
        """Returns up to `count` representative images for a preview."""
        return self.read_evenly_spaced(count)

    def read_batch(self, indices: np.ndarray) -> tuple[Any, ...]:
        """Returns a step's input: the images at `indices`, and their labels if numeric."""
        if self.labels is None or self.labels.dtype.kind not in "buif":
            return (self.read(indices),)
        return self.read(indices), self.labels[indices]

    def read_batch_shard(self, indices: np.ndarray, rows: slice) -> tuple[Any, ...]:
        """Returns `rows` of the training batch at `indices`, without reading the other rows."""
        return self.read_batch(indices[rows])

    def shuffle_indices(self, rng: np.random.RandomState) -> np.ndarray:
        """Returns every index once, in the order of one epoch."""
        return rng.permutation(len(self))

    def subset(self, indices: np.ndarray) -> Self:
        """Returns a split of the examples at `indices`, which may be a boolean mask."""
        labels = None if self.labels is None else self.labels[indices]
        keys = None if self.keys is None else self.keys[indices]
        return dataclasses.replace(self, ids=self.ids[indices], labels=labels, keys=keys)

    def cache_in_memory(self, shape: Shape) -> Self:
        """Returns the split, cached in memory if its images of `shape` fit in `MEMORY_BYTES`."""
        if not fits_in_memory(len(self), shape):
            return self
        cache = np.empty((len(self), *shape), "uint8")
        for start in range(0, len(self), 1024):
            cache[start : start + 1024] = self.read(slice(start, start + 1024))
        return dataclasses.replace(self, fetch=cache.__getitem__, ids=np.arange(len(self)))


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A loaded source."""

    train: ImageSplit
    held_out: ImageSplit | None  # None if the source defines none and it is not yet split
    fingerprint: str  # changes with any example, label or split, but not when the data only moves
    classes: tuple[str, ...] = ()  # the name of each label, where known
    messages: tuple[str, ...] = ()  # for the report, such as which files were skipped and why
    bit_depth: int | None = None  # the depth at which 16-bit samples are read, if there are any
    implied_class: str = ""  # the name of the one subdirectory that contains every image, if any
    format_1_fingerprint: str = ""  # the weaker fingerprint that a run in format 1 recorded

    def format_report(self) -> str:
        """Formats the split sizes, the classes, the bit depth and the skipped files."""
        held_out_count = len(self.held_out or ())
        report = f"{len(self.train):,} {self.train.noun} to train on, {held_out_count:,} held out"
        if self.classes:
            report += f", {describe_classes(self.classes)}"
        if self.bit_depth:
            report += f"\n  16-bit samples are read as {self.bit_depth}-bit data"
        return "\n  ".join([report, *self.messages])


def describe_classes(class_names: Sequence[str]) -> str:
    """Lists the first classes with their label indices."""
    labels = [f"{index}={name}" for index, name in enumerate(class_names)]
    return f"{len(labels):,} classes: {format_truncated_list(labels, ', ', 20)}"


def fits_in_memory(count: int, shape: Shape) -> bool:
    return count * shape[0] * shape[1] * shape[2] <= MEMORY_BYTES


def validate_grayscale_or_rgb(shape: Shape | None) -> None:
    if shape and shape[2] not in (1, 3):
        raise DataError(
            "A model that reads image files must take 1 or 3 channels. Pass arrays for other "
            f"counts. Received: image_channels={shape[2]}."
        )


def compute_digest(parts: Iterable[bytes]) -> str:
    """Returns the first 16 hexadecimal digits of the SHA-256 of the concatenated `parts`."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:16]
