"""Pairing image files with mask files, and reading a pair, for `kzoo inpaint` and evaluation."""

import collections
import dataclasses
import re
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from kzoo.core.errors import DataError
from kzoo.data.images import read_stored_image, validate_range
from kzoo.data.listing import format_truncated_list, walk_directory
from kzoo.data.stored_image import StoredImage, apply_orientation
from kzoo.models.inpaint.masks import binarize_mask

_MASK_AFFIX = re.compile(r"[-_. ]mask\d*$|^mask[-_. ]")


@dataclasses.dataclass(frozen=True)
class FilePair:
    """An image file and its mask file. `name` is the image's path relative to its directory."""

    name: str
    image_path: Path
    mask_path: Path

    def read(self, invert: bool = False) -> tuple[StoredImage, np.ndarray]:
        """Returns the EXIF-transposed image at its stored depth, and the boolean mask."""
        image, mask = read_stored_image(self.image_path), read_stored_image(self.mask_path)
        if np.array_equal(image.samples, mask.samples):
            raise DataError(
                f"{self.mask_path} is ambiguous: it is identical to the image {self.image_path}. "
                "An image cannot be its own mask."
            )
        values, size = _get_mask_values(mask), image.samples.shape[:2]
        is_transposed = values.shape[1::-1] == size and size[0] != size[1]
        if is_transposed and mask.orientation == 1 and image.orientation >= 5:
            warnings.warn(
                f"{self.mask_path} matches its image before EXIF rotation, so it is rotated too.",
                stacklevel=1,
            )
            values = apply_orientation(values, image.orientation)
        binary = binarize_mask(values, size, invert, str(self.mask_path), mask.is_lossy)
        validate_range(image.colors[~binary], image.max_value, str(self.image_path))
        return image, binary


def _get_mask_values(mask: StoredImage) -> np.ndarray:
    """Returns the grayscale or RGB values of a mask file, with any alpha, at full depth."""
    if mask.palette is not None:
        indices = mask.samples[..., 0]
        used = mask.palette[np.unique(indices)]
        intensity = used[:, :3].max(axis=1)
        # Without exactly one black background color, the colors only visualize the indices.
        has_background = intensity.min() <= intensity.max() / 10 and (intensity == 0).sum() <= 1
        if not has_background and used[:, 3].min() == 255 and np.mean(indices == 0) > 0.5:
            return indices
        mask = mask.expand_palette()
    if mask.color_count == 4:
        inverted = 1 - mask.normalize(mask.max_value or 65535)
        return inverted[..., :3] * inverted[..., 3:4]
    colors = mask.colors
    if mask.white_is_zero:
        colors = max(mask.max_value or 0, colors.max()) - colors
    return colors if mask.alpha is None else np.dstack([colors, mask.alpha])


def pair_files(
    root: Path,
    names: Sequence[str],
    mask_source: Path,
    selected: Collection[str] | None = None,
    output_directory: Path | None = None,
) -> list[FilePair]:
    """Pairs each image with the mask of the same name, in any format, or with `NAME_mask`.

    `names` lists the files in `root`, and `selected` those to pair. Masks, and the results in
    `output_directory`, get no pair. `mask_source` is one mask for all images, or a directory. A
    mask is searched in the image's subdirectory of that directory, and then in any subdirectory.

    Raises:
        DataError: An image has no mask or several, or there is no image.
    """
    if not mask_source.exists():
        raise DataError(f"There is no file or directory of masks {mask_source}.")
    names = _exclude_subdirectory(root, names, output_directory)
    names = list_image_names(root, names, mask_source)
    selected_names = [name for name in names if selected is None or name in selected]
    if mask_source.is_dir():
        mask_names = walk_directory(mask_source)[0]
        mask_names = _exclude_subdirectory(mask_source, mask_names, output_directory)
        mask_names = _exclude_images(mask_source, mask_names, [root / name for name in names])
        masks = _match_names(selected_names, mask_names, mask_source)
    else:
        masks = dict.fromkeys(selected_names, mask_source)
    if not masks:
        raise DataError(
            f"There is no image: each selected file of '{root}' is named as "
            f"a mask or is the mask '{mask_source}'. An image cannot be its own mask."
        )
    return [FilePair(name, root / name, mask_path) for name, mask_path in masks.items()]


def list_image_names(root: Path, names: Sequence[str], mask_source: Path) -> list[str]:
    """Returns the `names` in `root` that are not masks.

    A file that is in both directories, directly or through a link, is a mask only if its path
    says so: it has a mask affix, or is in a subdirectory of masks.
    """
    names = exclude_named_masks(_exclude_subdirectory(root, names, mask_source))
    if not mask_source.is_dir():
        return [name for name in names if get_file_id(root / name) != get_file_id(mask_source)]
    mask_names = walk_directory(mask_source)[0]
    mask_ids = {get_file_id(mask_source / name) for name in mask_names}
    masked_keys = set(map(_get_image_key, mask_names))

    def is_mask(name: str) -> bool:
        directories = PurePosixPath(name.lower()).parent.parts
        is_named_as_mask = _has_mask_affix(name) or "mask" in directories or "masks" in directories
        has_mask = _get_keys(name)[0] in masked_keys  # `face_mask` with `face_mask_mask`
        return is_named_as_mask and not has_mask and get_file_id(root / name) in mask_ids

    return [name for name in names if not is_mask(name)]


def exclude_named_masks(names: Sequence[str]) -> list[str]:
    """Removes each `NAME_mask` whose `NAME` is listed too. `face_mask.jpg` alone is an image."""
    paths = {_get_keys(name)[0] for name in names}
    return [name for name in names if _get_image_key(name) not in paths]


def get_file_id(path: Path) -> tuple[int, int] | Path:
    """Returns a value that is equal for all symbolic and hard links to one file."""
    try:
        status = path.stat()
    except OSError:
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _exclude_subdirectory(root: Path, names: Sequence[str], directory: Path | None) -> list[str]:
    """Removes the names that are inside `directory`, unless `root` is inside it too."""
    if directory is None or root.resolve().is_relative_to(resolved := directory.resolve()):
        return list(names)
    return [name for name in names if not (root / name).parent.resolve().is_relative_to(resolved)]


def _exclude_images(directory: Path, mask_names: list[str], image_paths: list[Path]) -> list[str]:
    """Removes the images, and files next to them without a mask affix, as `a.png` by `a.jpg`."""
    image_ids = set(map(get_file_id, image_paths))
    image_directories = {path.parent.resolve() for path in image_paths}
    return [
        name
        for name in mask_names
        if get_file_id(directory / name) not in image_ids
        and (_has_mask_affix(name) or (directory / name).parent.resolve() not in image_directories)
    ]


def _match_names(names: list[str], mask_names: list[str], directory: Path) -> dict[str, Path]:
    masks_by_key = collections.defaultdict[str, list[str]](list)
    for name in mask_names:
        for key in {*_get_keys(name), *_get_keys(name, strip_affix=True)}:
            masks_by_key[key].append(name)
    image_counts = collections.Counter(key for name in names for key in _get_keys(name))
    masks, problems = {}, []
    for name in names:
        key = next((key for key in _get_keys(name) if masks_by_key[key]), "")
        matches = list(filter(_has_mask_affix, masks_by_key[key])) or masks_by_key[key]
        if len(matches) != 1:
            problems.append(f"{name} has {' and '.join(matches) or 'none'}")
        elif image_counts[key] > 1:
            problems.append(f"{name} and another image both match {matches[0]}")
        else:
            masks[name] = directory / matches[0]
    if problems:
        raise DataError(
            f"Each image needs one mask in {directory}: another file of the same name, or "
            "NAME_mask if it is next to the image.\n  "
            + format_truncated_list(problems, "\n  ", 20)
        )
    return masks


def _has_mask_affix(name: str) -> bool:
    return bool(_MASK_AFFIX.search(PurePosixPath(name).stem.lower()))


def _get_image_key(name: str) -> str | None:
    """Returns the path key of `NAME` for a `name` of the form `NAME_mask`, and otherwise None."""
    return _get_keys(name, strip_affix=True)[0] if _has_mask_affix(name) else None


def _get_keys(name: str, strip_affix: bool = False) -> tuple[str, str]:
    """Returns the path and the file name to match by, without case or suffix."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).casefold())
    stem = _MASK_AFFIX.sub("", path.stem, count=1) if strip_affix else path.stem
    return f"/{path.parent}/{stem}", stem
