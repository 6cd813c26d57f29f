"""Winograd's F(4x4, 3x3) for large batches of small images, as five matrix products.

With the batch behind the two image axes, the tiling, the zero padding and the transform of an axis
are one product with a banded matrix. Nothing gathers tiles, and autodiff derives gradients that
share their transforms. The zeros of a band are multiplied too, so the cost grows with image size.
"""

import functools
import math

import keras
import numpy as np
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.ops.cpu.winograd import make_winograd_pair

_TILE_SIZE, _PRODUCT_COUNT = 4, 6
_MIN_BATCH_SIZE = 32  # in a smaller batch, transforming the kernel takes most of the saving
_MAX_SIDE = 16  # in pixels. At 128 channels, longer bands cost as much as Winograd saves.


def suits_banded(kernel: Tensor, pixels: tuple[int, int, int]) -> bool:
    """Returns whether `convolve_banded` is fastest on a CPU, for a kernel of 128+ channels."""
    size, (batch, *sides) = kernel.shape[0], pixels
    return (
        not backend.uses_xla()  # which fuses the transforms of `Winograd` into one pass each
        and (size, keras.backend.standardize_dtype(kernel.dtype)) == (3, "float32")
        and batch >= _MIN_BATCH_SIZE
        and 1 < max(sides) <= _MAX_SIDE
    )


def convolve_banded(x: Tensor, kernel: Tensor) -> Tensor:
    """Returns the same-padded convolution of float32 images by a `(3, 3, in, out)` kernel."""
    (batch, height, width, _), (*_, in_channels, out_channels) = x.shape, kernel.shape
    tile_rows, untile_rows = _make_bands(height, tiles_first=True)
    tile_columns, untile_columns = _make_bands(width, tiles_first=False)
    row_count, column_count = len(tile_rows), len(tile_columns)

    # Each row of tiles has its own 36 products, whose rows are the tile's column and the example.
    prepared = make_winograd_pair(_TILE_SIZE, 3, pool=False, fused=False)[0].prepare(kernel)
    prepared = ops.concatenate([prepared] * (row_count // _PRODUCT_COUNT))
    x = _multiply(tile_rows, ops.reshape(ops.transpose(x, (1, 2, 0, 3)), (height, -1)))
    x = _multiply(tile_columns, ops.reshape(x, (row_count, width, -1)))
    y = ops.matmul(ops.reshape(x, (prepared.shape[0], -1, in_channels)), prepared)
    y = _multiply(untile_columns, ops.reshape(y, (row_count, column_count, -1)))
    y = _multiply(untile_rows, ops.reshape(y, (row_count, -1)))
    y = ops.transpose(ops.reshape(y, (height * width, batch, out_channels)), (1, 0, 2))
    # The flat shape makes torch copy the transposed view, which other layers would read slowly.
    return ops.reshape(ops.reshape(y, (batch, -1)), (batch, height, width, out_channels))


def _multiply(matrix: np.ndarray, x: Tensor) -> Tensor:
    # Without the explicit broadcast, torch would transpose `x` to multiply it as one matrix.
    shape = *x.shape[:-2], *matrix.shape
    return ops.matmul(ops.broadcast_to(ops.convert_to_tensor(matrix), shape), x)


@functools.cache
def _make_bands(length: int, tiles_first: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the input and output transforms of all tiles along an axis of `length` pixels.

    Args:
        tiles_first: Whether transformed values are ordered by tile and then product, or conversely.
    """
    winograd, _ = make_winograd_pair(_TILE_SIZE, 3, pool=False, fused=False)
    tile_count = math.ceil(length / _TILE_SIZE)
    bands = np.zeros((2, tile_count, _PRODUCT_COUNT, tile_count * _TILE_SIZE + 2), "float32")
    for tile, start in enumerate(range(0, length, _TILE_SIZE)):
        bands[0, tile, :, start : start + _PRODUCT_COUNT] = winograd.input_transform
        bands[1, tile, :, start + 1 : start + 1 + _TILE_SIZE] = winograd.output_transform.T
    bands = bands if tiles_first else bands.swapaxes(1, 2)
    inputs, outputs = bands[..., 1 : length + 1].reshape(2, -1, length)
    return inputs.copy(), outputs.T.copy()
