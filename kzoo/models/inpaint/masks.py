"""Converting user-provided masks to boolean arrays."""

import warnings
from typing import Any

import numpy as np

from kzoo.core.errors import DataError
from kzoo.models.inpaint.foreground import find_foreground, is_bimodal, is_label_mask

_FIX = "Mark the region to inpaint in white on a black background."


def validate_planes(array: np.ndarray, name: str) -> np.ndarray:
    """Returns `array`, if it is one numeric image or mask with its channels last."""
    has_image_shape = array.ndim in (2, 3) and array.size and np.atleast_3d(array).shape[2] <= 4
    if array.dtype.kind not in "buif" or not has_image_shape:
        raise DataError(
            f"{name} must be numeric, of shape (height, width) or with up to 4 channels last. "
            f"Received: dtype={array.dtype}, shape={array.shape}."
        )
    return array


def binarize_mask(
    mask: Any,
    size: tuple[int, ...],
    invert: bool = False,
    name: str = "The mask",
    is_lossy: bool = False,
) -> np.ndarray:
    """Returns a boolean array of shape `size` that is true in the region to inpaint.

    That region is the foreground on the dark background, as `find_foreground` defines it. If an
    alpha channel defines the mask, the region is the smaller of the opaque and transparent parts.

    `mask` is `(height, width)`, or has 1 to 4 channels, of which a second or fourth is alpha. A
    mask of another size or an ambiguous one raises a `DataError` that calls it `name`.
    """
    mask = validate_planes(np.asarray(mask), name)
    if mask.shape[:2] != size:
        rotation_hint = " One of them has been rotated." if mask.shape[1::-1] == size else ""
        raise DataError(
            f"{name} must have the image's size, {size[1]}x{size[0]} pixels. "
            f"Received: {mask.shape[1]}x{mask.shape[0]}.{rotation_hint}"
        )
    mask = mask.view("uint8") if mask.dtype == bool else mask
    if mask.dtype.kind == "f" and mask.min() < 0 and mask.min() >= -0.2 * mask.max():
        mask = mask.clip(0) if len(np.unique(mask)) > 3 else mask  # bicubic resizing undershoots
    if not (mask.min() >= 0 and np.isfinite(mask.max())):
        raise DataError(
            f"{name} must be finite and non-negative. Received: negative values, NaN or infinity. "
            f"{_FIX}"
        )
    planes = list(np.moveaxis(np.atleast_3d(mask), 2, 0))
    alpha = planes.pop() if len(planes) in (2, 4) else None
    if alpha is not None and not alpha.any() and _is_constant(planes):
        binary = np.zeros(size, bool)
    elif alpha is not None and (
        alpha.min() < alpha.max() / 2 or (_is_constant(planes) and not _is_constant([alpha]))
    ):
        binary = _binarize_alpha(planes, alpha, name)
    else:
        binary = _binarize_colors(planes, name, is_lossy, invert)
    binary ^= invert
    if not binary.any():
        warnings.warn(f"{name} is empty, so nothing is inpainted. {_FIX}", stacklevel=3)
    elif (fraction := binary.mean()) > 0.5:
        warnings.warn(
            f"{name} covers {fraction:.0%} of the image, which leaves little context. If the "
            "complement was intended, invert the mask.",
            stacklevel=3,
        )
    return binary


def _is_constant(planes: list[np.ndarray]) -> bool:
    return all(plane.min() == plane.max() for plane in planes)


def _binarize_colors(
    planes: list[np.ndarray], name: str, is_lossy: bool, invert: bool
) -> np.ndarray:
    """Returns the bright part, which the caller inverts if `invert` is set."""
    intensity = np.maximum.reduce(planes)
    maximum = intensity.max()
    is_full_scale = float(maximum) in (1, 255, 65535)
    if _is_constant(planes) and (is_full_scale or not maximum):
        return intensity > 0
    if invert and is_full_scale and np.mean(intensity >= 0.9 * maximum) > 0.5:
        # On a white background, the faint shapes are the slightly darker ones.
        dark = find_foreground(maximum - intensity, is_lossy)
        if dark is not None:
            return ~dark
    if (binary := find_foreground(intensity, is_lossy)) is None:
        raise DataError(
            f"{name} is ambiguous: it is not a bright shape on black. It may be a photograph, or "
            f"have another background color. {_FIX}"
        )
    return binary


def _binarize_alpha(planes: list[np.ndarray], alpha: np.ndarray, name: str) -> np.ndarray:
    intensity = np.maximum.reduce(planes)
    opaque = alpha - alpha.min() >= (alpha.max() - alpha.min()) / 2
    fraction = opaque.mean()
    minority_alpha = alpha if fraction < 0.5 else alpha.max() - alpha
    if (binary := find_foreground(minority_alpha)) is None:
        binary = opaque if fraction < 0.5 else ~opaque
    is_one_color = _is_constant([plane[opaque] for plane in planes])
    is_shape = is_one_color and np.array_equal(intensity > intensity.max() / 2, opaque)
    # A mostly opaque mask in several colors can be an image with an erased part.
    is_labels = fraction < 0.6 and np.array_equal(intensity > 0, opaque)
    if is_shape or (is_labels and is_label_mask(intensity)):
        return binary if fraction < 0.5 else opaque  # the colors mark the same pixels
    visible = intensity[opaque]
    is_extreme = (visible <= visible.max() / 50) | (visible >= 0.98 * visible.max())
    if fraction > 0.4 and is_bimodal(visible) and is_extreme.mean() > 0.9:
        raise DataError(f"{name} is ambiguous: both its colors and its alpha form a shape. {_FIX}")
    if 0.4 < fraction < 0.6:
        raise DataError(
            f"{name} is ambiguous: {fraction:.0%} of it is opaque, so either the opaque or the "
            f"transparent part could be the region to inpaint. {_FIX}"
        )
    part = "opaque" if fraction < 0.5 else "transparent"
    warnings.warn(
        f"{name} is defined by transparency. Its {part} part is smaller, and is inpainted.",
        stacklevel=4,
    )
    return binary
