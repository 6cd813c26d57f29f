"""Batches as a function of seed and step, prefetched by threads."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import loky
import numpy as np

from kzoo.data.dataset import ImageSplit

Batch = tuple[Any, ...]
"""Images, followed by their labels if they have any."""


def generate_shuffled_indices(
    split: ImageSplit, batch_size: int, seed: int, step: int
) -> Iterator[np.ndarray]:
    """Yields the example indices of each batch indefinitely, beginning after `step` steps.

    Batches are consecutive slices of concatenated shuffled epochs, so every example is used
    equally often.
    """
    rng = np.random.RandomState()

    @functools.lru_cache(2)
    def shuffle_epoch(epoch: int) -> np.ndarray:
        rng.seed([seed, epoch])  # far faster than constructing a generator
        return split.shuffle_indices(rng)

    for start in itertools.count(step * batch_size, batch_size):
        epoch, offset = divmod(start, len(split))
        indices = shuffle_epoch(epoch)[offset : offset + batch_size]
        while len(indices) < batch_size:
            epoch += 1
            indices = np.concatenate([indices, shuffle_epoch(epoch)[: batch_size - len(indices)]])
        yield indices


def make_ordered_indices(count: int, batch_size: int) -> list[np.ndarray]:
    """Returns the indices of each batch of `count` examples, in order. The last may be partial."""
    return np.split(np.arange(count), range(batch_size, count, batch_size))


class PrefetchIterator:
    """An iterator over the batches of a split, which threads decode ahead of their use.

    Use it as a context manager. On exit it stops the threads, and re-raises a read error that
    TensorFlow's input pipeline has wrapped in another exception.

    `training_rows` are the rows to read of each training batch. None reads evaluation batches.
    """

    def __init__(
        self, split: ImageSplit, indices: Iterable[np.ndarray], training_rows: slice | None = None
    ) -> None:
        self._split, self._training_rows = split, training_rows
        self._batch_indices = iter(indices)
        self._prefetch_count = min(loky.cpu_count(), 8) + 1
        self._pool = ThreadPoolExecutor(self._prefetch_count - 1)
        self._pending: collections.deque[Future[Batch]] = collections.deque()
        self.error: BaseException | None = None  # from reading the latest batch

    def _read_batch(self, indices: np.ndarray) -> Batch:
        if self._training_rows is None:
            return self._split.read_batch(indices)
        return self._split.read_batch_shard(indices, self._training_rows)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        free_slots = self._prefetch_count - len(self._pending)
        for indices in itertools.islice(self._batch_indices, free_slots):
            self._pending.append(self._pool.submit(self._read_batch, indices))
        if not self._pending:
            raise StopIteration
        batch = self._pending.popleft()
        self.error = batch.exception()
        return batch.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._batch_indices = iter(())
        self._pool.shutdown(cancel_futures=True)
        if isinstance(error, Exception) and self.error and self.error is not error:
            raise self.error from None
