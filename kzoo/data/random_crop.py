"""Full-resolution images, which are read as square crops."""

import dataclasses
import math
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil

from kzoo.data.dataset import ImageSplit
from kzoo.data.images import fit_image

_MAX_CACHED_SPLIT_SIZE = 20_000  # in a larger split, the cache hit rate would be too low


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.rng = np.random.RandomState()  # seeding one is far faster than constructing one


_thread_state = _ThreadState()


@dataclasses.dataclass(frozen=True)
class RandomCropSplit(ImageSplit):
    """A split of images of any size, whose `fetch` is called with one id per call."""

    is_repeatable = True

    names: tuple[str, ...] = ()  # the path of each id relative to `root`, if the images are files
    crop_size: int = 1  # the height and width of the crops. A smaller image is upsampled to it
    root: Path | None = None

    @classmethod
    def from_split(
        cls, split: ImageSplit, names: tuple[str, ...] = (), root: Path | None = None
    ) -> Self:
        """Wraps a split whose `fetch` returns full-resolution images, and drops its labels."""
        fetch = _add_cache(split.fetch) if len(split) <= _MAX_CACHED_SPLIT_SIZE else split.fetch
        return cls(fetch, split.ids, keys=split.keys, names=names, root=root)

    def read_full_image(self, index: int) -> np.ndarray:
        return self.fetch(self.ids[[index]])[0]

    def read(self, indices: np.ndarray | slice) -> np.ndarray:
        """Returns the center crops of the images at `indices`."""
        return np.stack([self._read_crop(index, None) for index in np.arange(len(self))[indices]])

    def shuffle_indices(self, rng: np.random.RandomState) -> np.ndarray:
        """Returns `index + seed * len(self)` for each example, where `seed` determines its crop."""
        indices = rng.permutation(len(self))
        return indices + len(self) * rng.randint(2**31, size=len(self), dtype=int)

    def read_batch_shard(self, indices: np.ndarray, rows: slice) -> tuple[Any, ...]:
        seeds, indices = np.divmod(indices[rows], len(self))
        return (np.stack(list(map(self._read_crop, indices, seeds, strict=True))),)

    def _read_crop(self, index: int, seed: int | None) -> np.ndarray:
        image, size = self.read_full_image(index), self.crop_size
        if (scale := size / min(image.shape[:2])) > 1:
            message = f"Images under {size} pixels in height or width are upsampled to that size."
            warnings.warn(message, stacklevel=1)
            height, width = (math.ceil(scale * length) for length in image.shape[:2])
            image = fit_image(image, (height, width, 3))
        margins = [length - size for length in image.shape[:2]]
        if seed is None:
            top, left = (margin // 2 for margin in margins)
        else:
            _thread_state.rng.seed(seed)
            top, left = (_thread_state.rng.randint(margin + 1) for margin in margins)
        return image[top : top + size, left : left + size]


def _add_cache(fetch: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Wraps `fetch` to cache decoded images, in up to a quarter of the available memory."""
    cache: dict[int, np.ndarray] = {}
    free_bytes, lock = psutil.virtual_memory().available // 4, threading.Lock()

    def fetch_cached(ids: np.ndarray) -> np.ndarray:
        nonlocal free_bytes
        key = int(ids[0])
        if (image := cache.get(key)) is None:
            image = fetch(ids)
            with lock:
                if image.nbytes <= free_bytes:
                    cache[key] = image
                    free_bytes -= image.nbytes
        return image

    return fetch_cached
