"""Tiled inference: inpainting an image of any size in windows around its masked regions."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image
from scipy import ndimage
from tqdm.auto import tqdm

Network = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps a uint8 or float32 RGB image and a boolean mask to an inpainted image of that dtype."""

_SIZE_STEP = 64  # window sizes are rounded up to a multiple, since each size is compiled separately


def inpaint_tiled(
    image: np.ndarray, mask: np.ndarray, network: Network, window_size: int, size_multiple: int
) -> None:
    """Inpaints the pixels of an RGB `image` where the boolean `mask` is true, in place.

    Each input of `network` is at most `window_size` high and wide, in steps of `size_multiple`.
    """

    def get_padding(size: int) -> tuple[int, int]:
        step = size_multiple if size <= _SIZE_STEP else math.lcm(size_multiple, _SIZE_STEP)
        return 0, -size % step

    def predict_padded(window: np.ndarray, window_mask: np.ndarray) -> np.ndarray:
        height, width = window_mask.shape
        padding = [get_padding(height), get_padding(width)]
        padded = np.pad(window, [*padding, (0, 0)], "symmetric")
        output = network(padded, np.pad(window_mask, padding, "symmetric"))
        progress.update()
        return output[:height, :width]

    image[mask] = 0
    with tqdm(desc="inpainting", unit="window", leave=False, delay=10) as progress:
        _inpaint_windows(image, mask.copy(), mask.copy(), predict_padded, window_size)


def _inpaint_windows(
    image: np.ndarray, mask: np.ndarray, pending: np.ndarray, network: Network, window_size: int
) -> None:
    """Inpaints the `pending` subset of `mask`. Each window's output is context for later ones."""
    if max(mask.shape) <= window_size:
        if pending.any():
            image[pending] = network(image, mask)[pending]
        return
    margin = window_size // 4
    _inpaint_interior(image, mask, pending, network, window_size)
    for top in np.flatnonzero(pending.any(axis=1)):
        while pending[top].any():
            band = pending[top : top + 2 * margin]
            left = int(band.any(axis=0).argmax())
            rows, columns = np.nonzero(band[:, left : left + 2 * margin])
            spans = (top + rows.min(), top + rows.max() + 1), (left, left + columns.max() + 1)
            min_size = max(stop - start for start, stop in spans) + 2 * margin
            size = math.ceil(min_size / _SIZE_STEP) * _SIZE_STEP
            box_rows, inner_rows = _center_window(*spans[0], size, margin, mask.shape[0])
            box_columns, inner_columns = _center_window(*spans[1], size, margin, mask.shape[1])
            box, inner = (box_rows, box_columns), (inner_rows, inner_columns)
            selected = np.zeros_like(pending[box])
            selected[inner] = pending[box][inner]
            image[box][selected] = network(image[box], mask[box])[selected]
            mask[box][selected] = pending[box][selected] = False


def _center_window(
    start: int, stop: int, size: int, margin: int, axis_length: int
) -> tuple[slice, slice]:
    """Returns a window of `size` around `start:stop`, and its part with `margin` of context."""
    offset = max(min((start + stop - size) // 2, axis_length - size), 0)
    inner = slice(margin if offset else 0, size - margin if offset + size < axis_length else None)
    return slice(offset, offset + size), inner


def _inpaint_interior(
    image: np.ndarray, mask: np.ndarray, pending: np.ndarray, network: Network, window_size: int
) -> None:
    """Inpaints at half resolution the regions too wide for a window to contain enough context."""
    size = window_size // 4 + 1
    interior = ndimage.maximum_filter(ndimage.minimum_filter(mask, size), size) & pending
    if not interior.any():
        return
    small, small_mask = _map_planes(image, lambda plane: plane.reduce(2)), _downsample_mask(mask)
    # Bicubic upsampling reads two pixels in each direction.
    small_pending = ndimage.maximum_filter(_downsample_mask(interior), 5) & small_mask
    _inpaint_windows(small, small_mask, small_pending, network, window_size)
    full_size = 2 * small.shape[1], 2 * len(small)
    upsampled = _map_planes(small, lambda plane: plane.resize(full_size, Image.Resampling.BICUBIC))
    image[interior] = upsampled[: len(mask), : mask.shape[1]][interior]
    mask[interior] = pending[interior] = False


def _map_planes(image: np.ndarray, function: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    """Applies a Pillow operation to each channel, since Pillow has no float RGB mode."""
    planes = (function(Image.fromarray(image[..., index])) for index in range(3))
    result = np.dstack([np.asarray(plane) for plane in planes])
    return result.clip(0, 1) if result.dtype.kind == "f" else result


def _downsample_mask(mask: np.ndarray) -> np.ndarray:
    mask = np.pad(mask, [(0, size % 2) for size in mask.shape])
    return mask[::2, ::2] | mask[1::2, ::2] | mask[::2, 1::2] | mask[1::2, 1::2]
