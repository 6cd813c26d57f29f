"""Full-reference image metrics on `(height, width, channels)` images.

Floats span 0 to 1. Integers of any dtype span 0 to 255, unless all of them are 0 or 1.
"""

import numpy as np
from scipy import ndimage

from kzoo.core.errors import DataError

SSIM_MIN_SIZE, MS_SSIM_MIN_SIZE = 11, 161
"""The minimum height and width for each metric."""

_SCALE_EXPONENTS = np.array([0.0448, 0.2856, 0.3001, 0.2363, 0.1333])
_MIN_SQUARED_ERROR = 1e-10
_MAX_FLOAT = 8  # a network's output may overshoot 1


def psnr(a: np.ndarray, b: np.ndarray) -> float:
    """Returns the peak signal-to-noise ratio in dB, at most 100. Integers span 0 to 255."""
    a, b = _normalize_pair(a, b, 0)
    return float(-10 * np.log10(max(np.mean(np.square(a - b), dtype=float), _MIN_SQUARED_ERROR)))


def ssim(a: np.ndarray, b: np.ndarray) -> float:
    """Returns the structural similarity of Wang et al. (2004), with its Gaussian window."""
    a, b = _normalize_pair(a, b, SSIM_MIN_SIZE)
    pairs = zip(_split_channels(a), _split_channels(b), strict=True)
    return float(np.mean([_compute_ssim_terms(x, y)[0] for x, y in pairs]))


def ms_ssim(a: np.ndarray, b: np.ndarray) -> float:
    """Returns the structural similarity over five scales, of Wang et al. (2003)."""
    a, b = _normalize_pair(a, b, MS_SSIM_MIN_SIZE)
    products = []
    for x, y in zip(_split_channels(a), _split_channels(b), strict=True):
        factors = []
        for _ in _SCALE_EXPONENTS[1:]:
            factors.append(_compute_ssim_terms(x, y)[1])
            x, y = _downsample(x), _downsample(y)
        factors.append(_compute_ssim_terms(x, y)[0])
        products.append(np.prod(np.maximum(factors, 0) ** _SCALE_EXPONENTS))
    return float(np.mean(products))


def _normalize_pair(a: np.ndarray, b: np.ndarray, min_size: int) -> tuple[np.ndarray, np.ndarray]:
    a, b = np.asarray(a), np.asarray(b)
    if a.shape != b.shape:
        raise DataError(f"`a` and `b` must have the same shape. Received: {a.shape} and {b.shape}.")
    if min_size and (a.ndim not in (2, 3) or min(a.shape[:2]) < min_size):
        raise DataError(
            "`a` and `b` must have shape (height, width, channels), with a height and width of at "
            f"least {min_size}. Received: shape={a.shape}."
        )
    is_binary = all(image.max() <= 1 for image in (a, b) if image.dtype.kind in "iu")
    return _to_unit_range(a, is_binary), _to_unit_range(b, is_binary)


def _to_unit_range(image: np.ndarray, is_binary: bool) -> np.ndarray:
    is_float = image.dtype.kind == "f"
    minimum, maximum = (-_MAX_FLOAT, _MAX_FLOAT) if is_float else (0, 255)
    if not (image.min() >= minimum and image.max() <= maximum):
        raise DataError(
            "Pixels must be integers from 0 to 255, or floats from 0 to 1. Received: "
            f"{image.dtype} values from {image.min():g} to {image.max():g}."
        )
    if is_float:
        return image.astype(np.promote_types(image.dtype, "float32"), copy=False)
    return image.astype("float32") / (1 if is_binary or image.dtype == bool else 255)


def _split_channels(x: np.ndarray) -> np.ndarray:
    return np.moveaxis(np.atleast_3d(x), 2, 0)


def _compute_ssim_terms(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Returns the mean SSIM of two planes, and the mean of its contrast-structure factor."""
    radius = SSIM_MIN_SIZE // 2

    def compute_local_mean(z: np.ndarray) -> np.ndarray:
        return ndimage.gaussian_filter(z, 1.5, radius=radius)[radius:-radius, radius:-radius]

    x, y = x.astype(float), y.astype(float)
    mean_x, mean_y = compute_local_mean(x), compute_local_mean(y)
    product, squares = 2 * mean_x * mean_y, mean_x**2 + mean_y**2
    covariances = 2 * compute_local_mean(x * y) - product
    variances = compute_local_mean(x * x + y * y) - squares
    structure = (covariances + 0.03**2) / (variances + 0.03**2)
    return np.mean((product + 0.01**2) / (squares + 0.01**2) * structure), np.mean(structure)


def _downsample(x: np.ndarray) -> np.ndarray:
    x = np.pad(x, [(0, size % 2) for size in x.shape], "edge")
    return x.reshape(len(x) // 2, 2, -1, 2).mean(axis=(1, 3), dtype=float)
