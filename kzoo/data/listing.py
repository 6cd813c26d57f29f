"""Lists the image files of a directory, with the split and class of each."""

import dataclasses
import logging
import os
import unicodedata
from collections.abc import Collection
from pathlib import Path

import numpy as np

from kzoo.core.errors import DataError
from kzoo.data.split_names import find_split_directories

logger = logging.getLogger(__name__)

_IMAGE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "jif", "pjpeg", "mpo", "png", "apng", "webp", "tif", "tiff"),
    *("bmp", "dib", "gif", "avif", "ppm", "pgm", "pbm", "pnm"),
}
_UNSUPPORTED_SUFFIXES = {
    *("heic", "heif", "jxl", "svg", "psd", "jp2"),
    *("dng", "cr2", "cr3", "nef", "arw"),  # camera raw
}
_SYSTEM_FILE_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}


@dataclasses.dataclass
class Listing:
    """The images under `root`, as relative paths in a platform-independent order."""

    root: Path
    train: list[str]
    held_out: list[str] | None  # None if the directory has no such split
    skipped: dict[str, list[str]]  # paths, by the reason for skipping them
    has_split_directories: bool = False  # whether each path begins with its split's directory
    wrapper_name: str = ""  # the innermost directory around all images, if `root` moved into one

    def compute_labels(self) -> tuple[tuple[str, ...], np.ndarray | None]:
        """Returns the class names, and the label of each training and then each held-out image.

        Classes that only the held-out split has come last, and an image without one is labeled -1.
        """
        train_names = self._get_class_names(self.train, ())
        if "" in train_names:
            return (), None
        held_out_names = self._get_class_names(self.held_out or [], set(train_names))
        class_names = sorted(set(train_names)) + sorted(set(held_out_names) - {"", *train_names})
        indices = {name: index for index, name in enumerate(class_names)}
        labels = [indices.get(name, -1) for name in train_names + held_out_names]
        return tuple(class_names), np.array(labels)

    def _get_class_names(self, paths: list[str], known_names: Collection[str]) -> list[str]:
        if self.has_split_directories:
            paths = [path.partition("/")[2] for path in paths]
        while (wrapper := _find_wrapper(paths)) and _normalize_unicode(wrapper) not in known_names:
            paths = [path.partition("/")[2] for path in paths]
        return [_normalize_unicode(_get_top_directory(path)) for path in paths]


def format_skipped(skipped: dict[str, list[str]]) -> tuple[str, ...]:
    """Formats one message for each reason for which files were skipped."""
    return tuple(
        f"skipped {len(paths):,} ({reason}): {format_truncated_list(paths, ', ', 3)}"
        for reason, paths in skipped.items()
    )


def list_directory(root: Path) -> Listing:
    """Lists the images at any depth under `root`, following symbolic links."""
    paths, skipped = walk_directory(root)
    if not paths:
        details = "".join(f"\n  {message}" for message in format_skipped(skipped))
        raise DataError(f"There are no images in {root}.{details or ' The directory is empty.'}")
    return split_listing(root, paths, skipped)


def find_images(path: Path) -> tuple[Path, list[str]]:
    """Returns the directory and relative image paths of a file or directory. Logs skipped files."""
    if path.is_file():
        return path.parent, [path.name]
    if not path.is_dir():
        raise DataError(f"There is no file or directory {path}.")
    paths, skipped = walk_directory(path)
    for message in format_skipped(skipped):
        logger.warning(message)
    if not paths:
        raise DataError(f"There are no images in {path}.")
    return path, paths


def split_listing(root: Path, paths: list[str], skipped: dict[str, list[str]]) -> Listing:
    """Assigns the `paths` from `walk_directory` to the training and held-out splits."""
    wrapper_name = ""
    while wrapper := _find_wrapper(paths):  # an unpacked archive often has more directories
        root, wrapper_name = root / wrapper, _normalize_unicode(wrapper)
        paths = [path.partition("/")[2] for path in paths]
    if not (splits := find_split_directories(set(map(_get_top_directory, paths)))):
        return Listing(root, paths, None, skipped, wrapper_name=wrapper_name)
    names = splits.train + splits.held_out
    if unused := [path for path in paths if _get_top_directory(path) not in names]:
        skipped[f"outside {'/ and '.join(names).lower()}/"] = unused
    train, held_out = ([path for path in paths if _get_top_directory(path) in x] for x in splits)
    return Listing(root, train, held_out or None, skipped, has_split_directories=True)


def _find_wrapper(paths: list[str]) -> str:
    """Returns the top directory if all `paths` are in the same one, and else an empty string."""
    wrapper = _get_top_directory(paths[0]) if paths else ""
    return wrapper if all(path.startswith(f"{wrapper}/") for path in paths) else ""


def format_truncated_list(items: list[str], separator: str, max_count: int) -> str:
    """Joins the first `max_count` of `items`, with unprintable characters escaped."""
    shown = [item if item.isprintable() else ascii(item) for item in items[:max_count]]
    if len(items) > max_count:
        shown.append(f"and {len(items) - max_count:,} more")
    return separator.join(shown)


def _get_top_directory(path: str) -> str:
    return path.partition("/")[0] if "/" in path else ""


def _normalize_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def walk_directory(
    root: Path, suffixes: Collection[str] = _IMAGE_SUFFIXES
) -> tuple[list[str], dict[str, list[str]]]:
    """Returns the paths under `root` with one of `suffixes`, and the skipped paths by reason."""
    paths: list[str] = []
    skipped: dict[str, list[str]] = {}
    pending, visited = [""], {root.resolve()}
    while pending:
        directory = pending.pop(0)
        try:
            entries = sorted(os.scandir(root / directory), key=lambda e: (e.is_symlink(), e.name))
        except OSError as error:
            raise DataError(f"Cannot list {root / directory}: {error.strerror}.") from None
        for entry in entries:
            name, path = entry.name.lower(), directory + entry.name
            suffix = name.rpartition(".")[2].strip()
            if name.startswith(".") or name in _SYSTEM_FILE_NAMES:
                reason = "hidden or system files"
            elif entry.is_dir():
                target = Path(entry).resolve()
                if target not in visited and not root.resolve().is_relative_to(target):
                    visited.add(target)
                    pending.append(path + "/")
                    continue
                reason = "links to directories already read"
            elif suffix in suffixes and (entry.is_file() or entry.is_symlink()):
                paths.append(path)
                continue
            elif suffix in _UNSUPPORTED_SUFFIXES and suffixes is _IMAGE_SUFFIXES:
                reason = f".{suffix} is not supported; convert to PNG or JPEG"
            else:
                reason = "not named as images" if suffixes is _IMAGE_SUFFIXES else "other files"
            skipped.setdefault(reason, []).append(path)
    return sorted(paths, key=_normalize_unicode), skipped
