"""Restricting a decoder to the region around a mask, since inference discards its other outputs.

The region is a fixed fraction of the input, so a window size needs at most one more compilation.
"""

import math

import numpy as np
from keras import ops

from kzoo.core.backend import Tensor

_FRACTION = 5 / 8  # tiling centers each hole in at most half of its window
_CELL_SIZE = 4  # the stride of the decoder's input, in pixels


def fits_region(mask: np.ndarray, depth: int) -> bool:
    """Returns whether the region contains the receptive field of each masked pixel in a decoder."""
    margin = 3 * (depth + 1) + 1 + _CELL_SIZE  # two blocks, the output layer, and rounding
    extents = np.array([np.ptp(indices) + 1 if indices.size else 0 for indices in mask.nonzero()])
    return bool((extents + 2 * margin <= _FRACTION * np.array(mask.shape)).all())


class Region:
    """The cells around the center of the bounding box of `(batch, height, width, 1)` masks."""

    def __init__(self, masks: Tensor) -> None:
        self.spans = []
        for axis in (1, 2):
            is_masked = ops.max(masks, axis=(0, 3 - axis, 3))
            cell_count = masks.shape[axis] // _CELL_SIZE
            size = math.ceil(_FRACTION * cell_count)
            imbalance = ops.argmax(is_masked) - ops.argmax(ops.flip(is_masked, 0))
            start = (cell_count - size + imbalance // _CELL_SIZE + 1) // 2
            self.spans.append((axis, ops.clip(start, 0, cell_count - size), size, cell_count))

    def crop(self, features: Tensor) -> Tensor:
        """Selects the region from `features`, which has one position for each cell."""
        for axis, start, size, _ in self.spans:
            features = ops.take(features, start + ops.arange(size, dtype="int32"), axis)
        return features

    def pad(self, pixels: Tensor) -> Tensor:
        """Extends the region's `pixels` to the size of the masks, by repeating their edges."""
        for axis, start, size, cell_count in self.spans:
            indices = ops.arange(_CELL_SIZE * cell_count, dtype="int32") - _CELL_SIZE * start
            pixels = ops.take(pixels, ops.clip(indices, 0, _CELL_SIZE * size - 1), axis)
        return pixels
