"""Scene files: the HDF5 of musyoku/chainer-gqn, and the TFRecords of DeepMind's data sets."""

import contextlib
import functools
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import loky
import numpy as np
from tqdm.auto import tqdm

from kzoo.core.errors import DataError, RunError
from kzoo.core.paths import get_cache_directory
from kzoo.data.dataset import compute_digest
from kzoo.data.images import fit_image, read_image
from kzoo.data.listing import format_skipped, format_truncated_list, split_listing, walk_directory
from kzoo.data.membership import compute_index_keys
from kzoo.io.downloads import compute_file_hash
from kzoo.io.files import atomic_write
from kzoo.models.gqn.cameras import validate_viewpoints


class _Summary(NamedTuple):
    scene_count: int
    view_count: int
    checksum: str


class Shards:
    """The files of one split. Each is loaded entirely on first use, into an LRU cache of three."""

    SUFFIXES = (".h5", ".hdf5", ".tfrecord", ".tfrecords")

    def __init__(self, summaries: dict[Path, _Summary], image_size: int) -> None:
        self.paths, self.image_size = list(summaries), image_size
        scene_counts, view_counts, checksums = zip(*summaries.values(), strict=True)
        keys = map(compute_index_keys, checksums, map(np.arange, scene_counts), strict=True)
        self.keys = np.concatenate(list(keys))
        self.ends, self.view_count = np.cumsum(scene_counts), int(view_counts[0])
        for path, view_count in zip(self.paths, view_counts, strict=True):
            if view_count != self.view_count:
                raise DataError(
                    "All shards must have the same number of views per scene. Received: "
                    f"{self.view_count} in {self.paths[0]} and {view_count} in {path}. "
                    "Pass a single data set."
                )
        self.fingerprint = compute_digest(map(_read_signature, self.paths))
        self._open_shard, self._lock = functools.lru_cache(3)(_open_shard), threading.Lock()

    def fetch(self, ids: np.ndarray, views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the images and viewpoints of scenes `ids`, at view indices `(count, views)`."""
        scenes = []
        for scene_id, view_indices in zip(ids, views, strict=True):
            shard_index = np.searchsorted(self.ends, scene_id, "right")
            path = self.paths[shard_index]
            index = scene_id - (self.ends[shard_index - 1] if shard_index else 0)
            try:
                with self._lock:
                    shard = self._open_shard(path)
                scenes.append(shard.read_scene(index, view_indices, self.image_size))
            except DataError as error:
                raise DataError(f"{path}, scene {index}: {error}") from None
        images, viewpoints = zip(*scenes, strict=True)
        return np.array(images), np.array(viewpoints)


class _HDF5Shard:
    def __init__(self, path: Path) -> None:
        try:
            with h5py.File(path, "r") as file:
                for name in ("images", "viewpoints"):
                    if name not in file:
                        raise DataError(f"The file must contain `{name}`. Received: {list(file)}.")
                self.images, viewpoints = file["images"][()], file["viewpoints"][()]
        except (OSError, TypeError) as error:
            raise DataError(f"The file is not valid HDF5: {error}") from None
        shape, dtype = np.shape(self.images), np.asarray(self.images).dtype
        if len(shape) != 5 or shape[4] != 3 or dtype != np.uint8:
            raise DataError(
                "`images` must be uint8 with shape (scenes, views, height, width, 3). "
                f"Received: dtype={dtype}, shape={shape}."
            )
        self.viewpoints = validate_viewpoints(viewpoints, shape[:2])

    def validate_scenes(self) -> tuple[int, int]:
        return self.images.shape[:2]

    def read_scene(self, index: int, views: np.ndarray, size: int) -> tuple[Any, np.ndarray]:
        images = self.images[index, views]
        if images.shape[1:3] != (size, size):
            images = [fit_image(image, (size, size, 3)) for image in images]
        return images, self.viewpoints[index, views]


class _TFRecordShard:
    def __init__(self, path: Path) -> None:
        from kzoo.core.backend import tfrecords

        self.records, self.parse_example = tfrecords.read_records(path), tfrecords.parse_example

    def validate_scenes(self) -> tuple[int, int]:
        """Returns the scene and view counts. Records have checksums, so one frame is decoded."""
        view_counts = {len(self._parse_scene(index)[0]) for index in range(len(self.records))}
        if not view_counts:
            raise DataError("The file is empty.")
        if len(view_counts) > 1:
            raise DataError(f"Scenes must have equal view counts. Received: {sorted(view_counts)}.")
        self.read_scene(0, np.zeros(1, int), 8)
        return len(self.records), view_counts.pop()

    def _parse_scene(self, index: int) -> tuple[Any, np.ndarray]:
        features = self.parse_example(self.records[index])
        frames = features["frames"].bytes_list.value
        cameras = np.array(features["cameras"].float_list.value)
        if not frames or len(cameras) != 5 * len(frames):
            raise DataError(
                f"Scene {index} must have 5 values in `cameras` for each of its `frames`. "
                f"Received: {len(frames)} frames and {len(cameras)} values."
            )
        return frames, validate_viewpoints(cameras.reshape(-1, 5))

    def read_scene(self, index: int, views: np.ndarray, size: int) -> tuple[Any, np.ndarray]:
        frames, viewpoints = self._parse_scene(index)
        images = [read_image(io.BytesIO(frames[view]), (size, size, 3)) for view in views]
        return images, viewpoints[views]


def _is_tfrecord(path: Path) -> bool:
    return "tfrecord" in path.suffix.lower()


def _open_shard(path: Path) -> _HDF5Shard | _TFRecordShard:
    return _TFRecordShard(path) if _is_tfrecord(path) else _HDF5Shard(path)


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return b"%d," % path.stat().st_size + file.read(2**14)


def find_shards(
    root: Path, image_size: int, skip_corrupt: bool
) -> tuple[Shards, Shards | None, tuple[str, ...]]:
    """Returns the training shards, the held-out shards or None, and messages on skipped files.

    Every file is validated before training. The result is cached until the file changes.
    """
    directory = root if root.is_dir() else root.parent
    suffixes = [suffix[1:] for suffix in Shards.SUFFIXES]
    names, skipped = walk_directory(root, suffixes) if root.is_dir() else ([root.name], {})
    if not names:
        raise DataError(
            f"There are no .h5 or .tfrecord files in {root}. A GQN needs scenes: such shards, "
            "`cubes`, or arrays (images, viewpoints)."
        )
    listing = split_listing(directory, names, skipped)
    if any({"train", "test"} & set(Path(name).parts[1:]) for name in listing.train):
        raise DataError(f"{root} contains several data sets. Pass the directory of one of them.")
    if any(_is_tfrecord(Path(name)) for name in names) and not find_spec("tensorflow"):
        raise DataError("Reading TFRecords requires kzoo's `tensorflow` extra, on any backend.")
    paths = [listing.root / name for name in listing.train + (listing.held_out or [])]
    with ThreadPoolExecutor(min(loky.cpu_count(), 4)) as pool:
        bar = tqdm(pool.map(_summarize_shard, paths), "checking", len(paths), leave=False, delay=1)
        results = dict(zip(paths, bar, strict=True))
    errors = [f"{path}: {result}" for path, result in results.items() if isinstance(result, str)]
    valid = {path: result for path, result in results.items() if isinstance(result, _Summary)}
    train, held_out = (
        {path: valid[path] for path in split if path in valid}
        for split in (paths[: len(listing.train)], paths[len(listing.train) :])
    )
    if errors and not (skip_corrupt and train):
        raise DataError(
            f"{len(errors):,} of {len(paths):,} shards are invalid. Repair or remove them, or "
            "set data.skip_damaged.\n  " + format_truncated_list(errors, "\n  ", 20)
        )
    messages = (*format_skipped(listing.skipped), *(f"skipped {error}" for error in errors))
    return Shards(train, image_size), Shards(held_out, image_size) if held_out else None, messages


def _summarize_shard(path: Path) -> _Summary | str:
    """Returns the summary of the shard at `path`, or an error message if it is invalid."""
    try:
        status = path.stat()
        key = compute_digest([repr((path.resolve(), status.st_size, status.st_mtime_ns)).encode()])
    except OSError as error:
        return f"{error.strerror}."
    cache_path = get_cache_directory() / "shards" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return _Summary(*json.loads(cache_path.read_bytes()))
    try:
        summary = _Summary(*_open_shard(path).validate_scenes(), compute_file_hash(path))
    except DataError as error:
        return str(error)
    # The cache may be read-only.
    with contextlib.suppress(RunError), atomic_write(cache_path) as temporary_path:
        temporary_path.write_text(json.dumps(summary))
    return summary
