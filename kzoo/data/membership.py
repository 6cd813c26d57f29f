"""Tracks a run's training and held-out examples by their content hashes."""

import dataclasses
import hashlib
from collections.abc import Buffer, Iterable
from pathlib import Path
from typing import Self

import numpy as np

from kzoo.core.errors import DataError, RunError
from kzoo.data.dataset import Dataset, ImageSplit, compute_digest
from kzoo.io.files import ARCHIVE_ERRORS, atomic_write

_ROWS_PER_READ = 256
_NO_KEYS = np.empty(0, "uint64")


def compute_key(content: Buffer) -> int:
    """Returns a 64-bit hash of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def compute_row_keys(batches: Iterable[np.ndarray]) -> np.ndarray:
    """Returns the `(count, 1)` keys of the rows of `batches`."""
    rows = (row for batch in batches for row in np.ascontiguousarray(batch))
    return np.fromiter((compute_key(row.data) for row in rows), "uint64")[:, None]


def compute_index_keys(origin: str, indices: np.ndarray) -> np.ndarray:
    """Returns the `(count, 1)` keys of examples that `origin` and an index determine."""
    return (indices.astype("uint64") + np.uint64(compute_key(origin.encode())))[:, None]


def identify_examples(dataset: Dataset) -> Dataset:
    """Gives every example a key, and `dataset` a fingerprint of its keys, labels and splits."""
    train = _add_keys(dataset.train)
    held_out = None if dataset.held_out is None else _add_keys(dataset.held_out)
    parts = [compute_split_fingerprint(split, dataset.classes) for split in (train, held_out)]
    fingerprint = compute_digest(part.encode() for part in [dataset.fingerprint, *parts])
    dataset = dataclasses.replace(dataset, format_1_fingerprint=dataset.fingerprint)
    return dataclasses.replace(dataset, train=train, held_out=held_out, fingerprint=fingerprint)


def compute_split_fingerprint(split: ImageSplit | None, class_names: tuple[str, ...]) -> str:
    """Hashes the examples of `split` and their labels, in order."""
    if not split:
        return ""
    parts = [get_keys(split)[:, 0].tobytes()]
    if split.labels is not None:
        labels = np.array([*class_names, ""])[split.labels] if class_names else split.labels
        is_numeric = labels.dtype.kind in "buif"
        text = "" if is_numeric else ascii(labels.tolist())
        parts.append(labels.astype("float64").tobytes() if is_numeric else text.encode())
    return compute_digest(parts)


def get_keys(split: ImageSplit) -> np.ndarray:
    assert split.keys is not None, "`identify_examples` has not been called"
    return split.keys


def _add_keys(split: ImageSplit) -> ImageSplit:
    if split.keys is not None:
        return split
    starts = range(0, len(split), _ROWS_PER_READ)
    batches = (split.read(slice(start, start + _ROWS_PER_READ)) for start in starts)
    images = (batch[0] if isinstance(batch, tuple) else batch for batch in batches)
    return dataclasses.replace(split, keys=compute_row_keys(images))


@dataclasses.dataclass(frozen=True, eq=False)
class Membership:
    """The sorted keys of all examples that have ever been in a run's splits.

    An example with a key in `train` is training data, whether or not it is in `held_out` too.
    """

    train: np.ndarray = dataclasses.field(default_factory=_NO_KEYS.copy)
    held_out: np.ndarray = dataclasses.field(default_factory=_NO_KEYS.copy)

    def add(self, train: ImageSplit, held_out: ImageSplit | None = None) -> Self:
        """Returns a copy that includes the examples of two splits."""
        held_out_keys = _merge_keys(self.held_out, get_keys(held_out) if held_out else _NO_KEYS)
        return type(self)(_merge_keys(self.train, get_keys(train)), held_out_keys)

    def inherit(self, earlier: Membership) -> Self:
        """Returns a copy that includes the training examples of the run that a run starts from."""
        return type(self)(_merge_keys(self.train, earlier.train), self.held_out)

    def find_trained(self, split: ImageSplit) -> np.ndarray:
        """Returns a boolean mask of the examples in `split` that are training data."""
        return _contains_keys(self.train, get_keys(split)).any(axis=1)

    def find_held_out(self, split: ImageSplit) -> np.ndarray:
        """Returns a boolean mask of the examples in `split` that have always been held out."""
        is_held_out = _contains_keys(self.held_out, get_keys(split)).any(axis=1)
        return is_held_out & ~self.find_trained(split)

    def save(self, path: Path) -> None:
        # Generated examples have consecutive keys, whose differences compress to almost nothing.
        train, held_out = (np.diff(x, prepend=np.uint64(0)) for x in (self.train, self.held_out))
        with atomic_write(path) as temporary_path:
            np.savez_compressed(temporary_path, train=train, held_out=held_out)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with np.load(path) as file:
                return cls(file["train"].cumsum(), file["held_out"].cumsum())
        except ARCHIVE_ERRORS as error:
            raise RunError(f"Cannot read the run's split from {path}: {error}") from None


def _merge_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    merged = np.sort(np.concatenate([sorted_keys, keys.ravel()]))
    return np.delete(merged, np.flatnonzero(merged[1:] == merged[:-1]))


def _contains_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    if not len(sorted_keys):
        return np.zeros(keys.shape, bool)
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


def split_dataset(
    dataset: Dataset,
    held_out_fraction: float,
    batch_size: int,
    membership: Membership | None = None,
    is_resumed: bool = False,
) -> Dataset:
    """Returns `dataset` with a held-out split that contains no training example.

    Args:
        dataset: The result of `identify_examples`.
        held_out_fraction: The fraction to hold out of a source that has no such split.
        batch_size: The minimum size of the training split.
        membership: The examples that the run, or the runs that it starts from, have used.
        is_resumed: Whether `membership` belongs to this run, whose held-out split is retained.
    """
    membership, examples = membership or Membership(), dataset.train
    min_count = 1 if examples.is_repeatable else batch_size
    if dataset.held_out is not None:
        _validate_training_count(dataset, min_count)
        return remove_trained(dataset, membership.add(examples))

    is_held_out = membership.find_held_out(examples)
    # If a training example has disappeared, an unknown one may be an edited copy of it.
    if not is_held_out.any() and (not is_resumed or _has_all_trained(examples, membership)):
        count = count_held_out(len(examples), held_out_fraction, min_count)
        is_held_out = _choose_held_out(examples, ~membership.find_trained(examples), count)
    train, held_out = examples.subset(~is_held_out), examples.subset(is_held_out)
    dataset = dataclasses.replace(dataset, train=train, held_out=held_out)
    _validate_training_count(dataset, min_count)
    return dataset


def remove_trained(dataset: Dataset, membership: Membership) -> Dataset:
    """Removes the training examples of `membership` from the held-out split, and reports it."""
    held_out = dataset.held_out
    if not held_out or not (is_trained := membership.find_trained(held_out)).any():
        return dataset
    message = f"{is_trained.sum():,} of {len(held_out):,} are not evaluated: they are training data"
    held_out = held_out.subset(~is_trained)
    return dataclasses.replace(dataset, held_out=held_out, messages=(*dataset.messages, message))


def count_held_out(example_count: int, fraction: float, min_training_count: int) -> int:
    return max(min(int(example_count * fraction), example_count - min_training_count), 0)


def get_split_order(example_count: int) -> np.ndarray:
    """Returns the order in which examples are held out, the same for every seed and version."""
    return np.random.RandomState(0).permutation(example_count)


def _choose_held_out(examples: ImageSplit, is_eligible: np.ndarray, count: int) -> np.ndarray:
    """Returns a mask of up to `count` eligible examples. Identical examples get the same split."""
    keys, order = get_keys(examples)[:, -1], get_split_order(len(examples))
    groups, first_indices, sizes = np.unique(
        keys[order[is_eligible[order]]], return_index=True, return_counts=True
    )
    ranking = np.argsort(first_indices)
    ranking = ranking[sizes[ranking] <= count]
    return _contains_keys(np.sort(groups[ranking[np.cumsum(sizes[ranking]) <= count]]), keys)


def _has_all_trained(examples: ImageSplit, membership: Membership) -> bool:
    return bool(_contains_keys(np.sort(get_keys(examples), axis=None), membership.train).all())


def _validate_training_count(dataset: Dataset, min_count: int) -> None:
    if len(dataset.train) < min_count:
        details = "".join(f" Also {message}." for message in dataset.messages)
        raise DataError(
            f"There are {len(dataset.train)} {dataset.train.noun} to train on, too few for a batch "
            f"of {min_count}. Add more, or lower train.batch_size.{details}"
        )
