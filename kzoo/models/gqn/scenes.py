"""Data sets of scenes: from arrays, the built-in cubes, or shards on disk."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kzoo.core.errors import DataError
from kzoo.data import Data
from kzoo.data.arrays import Arrays, load_arrays
from kzoo.data.cubes import Cubes
from kzoo.data.dataset import Dataset, ImageSplit, compute_digest
from kzoo.data.membership import compute_index_keys, compute_row_keys
from kzoo.data.source_parser import BuiltinSource, PathSource, TfdsSource, parse_source
from kzoo.data.sources import read_source_arrays
from kzoo.models.gqn.cameras import validate_viewpoints
from kzoo.models.gqn.shards import Shards, find_shards

_SUPPORTED_SOURCES = (
    "Use `cubes`, a directory of .h5 or .tfrecord shards, or arrays (images, viewpoints)."
)


@dataclasses.dataclass(frozen=True)
class Scenes(ImageSplit):
    """One split of scenes. Reading it returns a pair of images and viewpoints.

    Attributes:
        fetch: Maps scene ids and `(count, views)` view indices to images and viewpoints.
        view_count: The number of views of each scene.
        max_views: The maximum context size. One more view is read, for the query.
        shard_ends: The exclusive end of each shard's id range, or None without shards.
    """

    noun = "scenes"

    fetch: Callable[[np.ndarray, np.ndarray], Any]  # type: ignore[assignment]
    view_count: int = 1
    max_views: int = 1
    shard_ends: np.ndarray | None = None

    def read(self, indices: np.ndarray | slice) -> Any:
        ids = self.ids[indices]
        # The views are evenly spaced, since consecutive views of a maze follow one trajectory.
        count = min(self.view_count, self.max_views + 1)
        views = np.linspace(0, self.view_count - 1, count).astype(int)
        return self.fetch(ids, np.tile(views, (len(ids), 1)))

    def read_batch(self, indices: np.ndarray) -> Any:
        return self.read(indices)

    def read_batch_shard(self, indices: np.ndarray, rows: slice) -> Any:
        if self.view_count <= self.max_views + 1:
            return self.read(indices[rows])
        # Only the views that a step may use are decoded. The batch's indices seed the selection.
        rng, count = np.random.RandomState(indices.astype("uint32")), len(indices)
        context = rng.random_sample((count, self.view_count)).argsort(1)[:, : self.max_views]
        views = np.hstack([context, rng.randint(self.view_count, size=(count, 1))])
        arrays = self.fetch(self.ids[indices[rows]], views[rows])
        return tuple((x[:, :-1], x[:, -1]) for x in arrays)

    def select_indices(self, count: int) -> np.ndarray:
        return np.arange(min(count, len(self)))  # evenly spaced scenes would load every shard

    def read_preview(self, count: int) -> np.ndarray:
        return self.read_evenly_spaced(count)[0][:, 0]

    def shuffle_indices(self, rng: np.random.RandomState) -> np.ndarray:
        """Shuffles the order of the shards, and the scenes within each shard."""
        if self.shard_ends is None:
            return super().shuffle_indices(rng)
        shards = np.split(np.arange(len(self)), np.searchsorted(self.ids, self.shard_ends[:-1]))
        return np.concatenate([rng.permutation(shards[i]) for i in rng.permutation(len(shards))])


def read_scenes(data: Data, size: int, max_views: int) -> Dataset:
    """Loads and validates the scenes of `data.source`, with images resized to `size`."""
    source = parse_source(data.source)
    if isinstance(source, BuiltinSource) and source.name == "cubes":
        return _load_cubes(Cubes.from_options(source.options), size, max_views)
    if isinstance(source, PathSource) and _is_shard_source(source.path):
        train_shards, held_out_shards, messages = find_shards(source.path, size, data.skip_damaged)
        held_out = None if held_out_shards is None else _load_shards(held_out_shards, max_views)
        train = _load_shards(train_shards, max_views)
        return Dataset(train, held_out, train_shards.fingerprint, messages=messages)
    if isinstance(source, TfdsSource):
        raise DataError(
            f"In data.source, a GQN needs scenes. Received: {data.source!r}. {_SUPPORTED_SOURCES}"
        )
    arrays, held_out_arrays = read_source_arrays(source, "data.source")
    held_out = None if held_out_arrays is None else _load_arrays(held_out_arrays, size, max_views)
    return Dataset(_load_arrays(arrays, size, max_views), held_out, arrays.fingerprint)


def _is_shard_source(path: Path) -> bool:
    return path.is_dir() or (path.suffix.lower() in Shards.SUFFIXES and path.exists())


def _load_shards(shards: Shards, max_views: int) -> Scenes:
    ids, view_count = np.arange(shards.ends[-1]), shards.view_count
    return Scenes(shards.fetch, ids, None, view_count, max_views, shards.ends, keys=shards.keys)


def _load_cubes(cubes: Cubes, size: int, max_views: int) -> Dataset:
    def fetch_views(ids: np.ndarray, views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return cubes.draw(ids, size, views)

    # Held-out scenes have the lowest ids, so they do not depend on the training scene count.
    ids = np.arange(cubes.held_out + cubes.scenes)
    namespace = f"cubes of {cubes.parts} parts"  # no other option changes a scene's geometry
    held_out, train = (
        Scenes(fetch_views, x, None, cubes.views, max_views, keys=compute_index_keys(namespace, x))
        for x in np.split(ids, [cubes.held_out])
    )
    return Dataset(train, held_out, compute_digest([repr(cubes).encode()]))


def _load_arrays(arrays: Arrays, size: int, max_views: int) -> Scenes:
    images = arrays.images
    if images.ndim != 5 or arrays.labels is None or not images.size:
        raise DataError(
            "In data.source, a GQN needs images of shape (scenes, views, height, width, channels) "
            f"and their viewpoints. Received: shape={images.shape}. {_SUPPORTED_SOURCES}"
        )
    viewpoints, view_count = validate_viewpoints(arrays.labels, images.shape[:2]), images.shape[1]
    flat = load_arrays(Arrays(images.reshape(-1, *images.shape[2:])), None, (size, size, 3)).train

    def fetch_views(ids: np.ndarray, views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        selected = flat.read((ids[:, None] * view_count + views).ravel())
        return selected.reshape(*views.shape, size, size, 3), viewpoints[ids[:, None], views]

    assert flat.keys is not None
    keys = compute_row_keys([np.sort(flat.keys.reshape(len(images), view_count))])
    return Scenes(fetch_views, np.arange(len(images)), viewpoints, view_count, max_views, keys=keys)
