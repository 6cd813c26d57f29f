"""A directory of images as a source. Each file is verified by decoding it before training."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import loky
import numpy as np
from tqdm.auto import tqdm

from kzoo.core.errors import DataError, RunError
from kzoo.core.paths import get_cache_directory
from kzoo.core.processes import terminate_with_parent
from kzoo.data.arrays import resolve_bit_depth
from kzoo.data.dataset import Dataset, ImageSplit, compute_digest, fits_in_memory
from kzoo.data.images import Shape, UnsupportedImageError, decode_image, read_image
from kzoo.data.listing import format_skipped, format_truncated_list, list_directory
from kzoo.data.membership import compute_key
from kzoo.data.random_crop import RandomCropSplit
from kzoo.io.files import ARCHIVE_ERRORS, atomic_write

_MIN_FILES_FOR_PROCESSES = 8_000  # with fewer, starting them costs more than the GIL does
_VERIFICATION_SHAPE = (8, 8, 3)  # a file decodes fastest at a small size


@dataclasses.dataclass
class _ScanResult:
    """The result of decoding a list of files."""

    keys: np.ndarray  # (count, 2) hashes of each file's bytes and of its decoded pixels
    max_sample: int = -1  # the largest value in any 16-bit file, or -1 if there is none
    max_pixel: int = 0  # the largest decoded value
    errors: dict[int, DataError] = dataclasses.field(default_factory=dict)  # by file index

    def resolve_bit_depth(self, bit_depth: int | None) -> int | None:
        return None if self.max_sample < 0 else resolve_bit_depth(self.max_sample, bit_depth)


def load_directory(
    root: Path, shape: Shape | None, skip_damaged: bool, bit_depth: int | None = None
) -> Dataset:
    """Lists and verifies a directory's images. Small sets stay in memory, and large ones stream."""
    listing = list_directory(root)
    root, names = listing.root, listing.train + (listing.held_out or [])
    images = None
    if shape and fits_in_memory(len(names), shape):
        images = np.empty((len(names), *shape), "uint8")

    def scan_files(depth: int) -> _ScanResult:
        if shape and images is not None:
            return _scan_all(root, names, shape, depth, images)
        return _scan_with_cache(root, names, shape or _VERIFICATION_SHAPE, depth)

    scan = scan_files(bit_depth or 16)
    if scan.errors and (not skip_damaged or len(scan.errors) == len(names)):
        raise _make_read_error(scan.errors, len(names), ", or set data.skip_damaged")
    depth = scan.resolve_bit_depth(bit_depth)
    if depth not in (None, bit_depth or 16):
        scan = scan_files(depth or 16)
    for index, error in scan.errors.items():
        listing.skipped.setdefault(_classify_error(error), []).append(names[index])
    is_binary = shape is not None and scan.max_pixel == 1  # 1 is full intensity, as in arrays

    def fetch_images(ids: np.ndarray) -> np.ndarray:
        if images is not None:
            batch = images[ids]
        else:
            batch = np.stack([read_image(f"{root}/{names[index]}", shape, depth) for index in ids])
        return batch * np.uint8(255) if is_binary else batch

    classes, labels = listing.compute_labels()
    examples = ImageSplit(fetch_images, np.arange(len(names)), labels, keys=scan.keys)
    if shape is None:
        examples, classes = RandomCropSplit.from_split(examples, tuple(names), root), ()
    readable = np.delete(examples.ids, list(scan.errors))
    train, held_out = np.split(readable, [np.searchsorted(readable, len(listing.train))])
    return Dataset(
        examples.subset(train),
        None if listing.held_out is None else examples.subset(held_out),
        _compute_format_1_fingerprint(root, names),
        classes,
        format_skipped(listing.skipped),
        bit_depth=depth,
        implied_class=listing.wrapper_name if labels is None else "",
    )


def reject_corrupt_files(root: Path, names: list[str]) -> int | None:
    """Raises `DataError` for unreadable files. Returns the depth of the data in 16-bit ones."""
    scan = _scan_all(root, names, _VERIFICATION_SHAPE, 16)
    if scan.errors:
        raise _make_read_error(scan.errors, len(names))
    return scan.resolve_bit_depth(None)


def _classify_error(error: DataError) -> str:
    return "unsupported" if isinstance(error, UnsupportedImageError) else "unreadable"


def _make_read_error(errors: dict[int, DataError], count: int, other_fix: str = "") -> DataError:
    causes = " or ".join(sorted(set(map(_classify_error, errors.values()))))
    lines = format_truncated_list(list(map(str, errors.values())), "\n  ", 20)
    return DataError(
        f"{len(errors):,} of {count:,} images are {causes}. "
        f"Replace or remove them{other_fix}.\n  {lines}"
    )


def _scan_with_cache(root: Path, names: list[str], shape: Shape, bit_depth: int) -> _ScanResult:
    """Like `_scan_all`, but reuses an error-free result until any file changes."""

    def describe_files() -> Iterator[bytes]:
        yield ascii((root, shape, bit_depth)).encode()
        for name in names:
            with contextlib.suppress(OSError):  # decoding reports the file
                status = os.stat(f"{root}/{name}")  # noqa: PTH116 (3x faster)
                yield b"%d,%d,%d," % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            yield os.fsencode(name)

    path = get_cache_directory() / "directories" / f"{compute_digest(describe_files())}.npz"
    with contextlib.suppress(*ARCHIVE_ERRORS), np.load(path) as cached:
        return _ScanResult(cached["keys"], *cached["maxima"].tolist())
    scan = _scan_all(root, names, shape, bit_depth)
    if not scan.errors:
        # The cache directory may be read-only.
        with contextlib.suppress(RunError), atomic_write(path) as temporary_path:
            np.savez(temporary_path, keys=scan.keys, maxima=[scan.max_sample, scan.max_pixel])
    return scan


def _scan_all(
    root: Path, names: list[str], shape: Shape, bit_depth: int, images: np.ndarray | None = None
) -> _ScanResult:
    """Decodes all files in parallel, into `images` if that is provided."""
    worker_count = loky.cpu_count()
    chunk_size = min(math.ceil(len(names) / (8 * worker_count)), 512)
    starts = range(0, len(names), chunk_size)
    scan_chunk = functools.partial(_scan_chunk, str(root), shape, bit_depth, images is not None)
    # Unlike the standard library's processes, loky's need no `__main__` guard in a user's script.
    if len(names) >= _MIN_FILES_FOR_PROCESSES and worker_count > 1:
        pool = loky.ProcessPoolExecutor(
            worker_count, timeout=10, initializer=terminate_with_parent, initargs=(os.getpid(),)
        )
    else:
        pool = ThreadPoolExecutor(worker_count)
    scan = _ScanResult(np.empty((len(names), 2), "uint64"))
    with pool, tqdm(total=len(names), desc="checking", unit="file", leave=False, delay=1) as bar:
        results = pool.map(scan_chunk, [names[start : start + chunk_size] for start in starts])
        for start, (chunk_images, chunk) in zip(starts, results, strict=True):
            if images is not None:
                images[start : start + chunk_size] = chunk_images
            scan.keys[start : start + chunk_size] = chunk.keys
            scan.max_sample = max(scan.max_sample, chunk.max_sample)
            scan.max_pixel = max(scan.max_pixel, chunk.max_pixel)
            scan.errors |= {start + index: error for index, error in chunk.errors.items()}
            bar.update(len(chunk.keys))
    return scan


def _scan_chunk(
    root: str, shape: Shape, bit_depth: int, return_images: bool, names: list[str]
) -> tuple[np.ndarray, _ScanResult]:
    images = np.zeros((len(names) if return_images else 0, *shape), "uint8")
    scan = _ScanResult(np.zeros((len(names), 2), "uint64"))
    for index, name in enumerate(names):
        path = f"{root}/{name}"
        try:
            image, max_sample = decode_image(path, shape, bit_depth)
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (faster)
                scan.keys[index] = compute_key(file.read()), compute_key(image.tobytes())
        except DataError as error:
            scan.errors[index] = error.with_traceback(None)
            continue
        except OSError as error:
            scan.errors[index] = DataError(f"Cannot read {path}: {error.strerror}.")
            continue
        scan.max_sample = max(scan.max_sample, -1 if max_sample is None else max_sample)
        if scan.max_pixel < 2:  # only 0/1 data needs the true maximum
            scan.max_pixel = max(scan.max_pixel, int(image.max()))
        if return_images:
            images[index] = image
    return images, scan


def _compute_format_1_fingerprint(root: Path, names: list[str]) -> str:
    """Hashes every file's size, and the beginning of up to 64 evenly spaced files."""

    def read_parts() -> Iterator[bytes]:
        stride = math.ceil(len(names) / 64)
        for index, name in enumerate(names):
            try:
                yield b"%d," % os.stat(f"{root}/{name}").st_size  # noqa: PTH116 (3x faster)
                if index % stride == 0:
                    with (root / name).open("rb") as file:
                        yield file.read(2**16)
            except OSError:
                yield b"?"

    return compute_digest(read_parts())
