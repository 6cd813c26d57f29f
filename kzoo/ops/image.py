"""Rearranging, resampling and pooling `(batch, height, width, channels)` images.

Keras' `space_to_depth` and `depth_to_space` give the same values as these, but reject a block size
of 1, and on 3-channel images they are slower on jax and tensorflow.
"""

import functools
from typing import Literal

import numpy as np
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.tensors import is_xla_on_cpu
from kzoo.ops.cpu.reductions import max_pool_by_slices

Method = Literal["cubic", "linear"]


def space_to_depth(x: Tensor, size: int) -> Tensor:
    """Moves each `size` x `size` block of pixels into the channel axis."""
    _, height, width, channels = x.shape
    if size == 1:
        return x
    x = ops.reshape(x, (-1, height // size, size, width // size, size * channels))
    x = ops.transpose(x, (0, 1, 3, 2, 4))
    return ops.reshape(x, (-1, height // size, width // size, size * size * channels))


def depth_to_space(x: Tensor, size: int) -> Tensor:
    """Inverts `space_to_depth`."""
    _, rows, columns, depth = x.shape
    x = ops.transpose(ops.reshape(x, (-1, rows, columns, size, depth // size)), (0, 1, 3, 2, 4))
    return ops.reshape(x, (-1, rows * size, columns * size, depth // size**2))


def upsample_nearest(x: Tensor, size: int) -> Tensor:
    """Repeats each pixel as a `size` x `size` block."""
    _, rows, columns, channels = x.shape
    x = ops.broadcast_to(x[:, :, None, :, None], (x.shape[0], rows, size, columns, size, channels))
    return ops.reshape(x, (-1, rows * size, columns * size, channels))


def downsample_nearest(x: Tensor, size: int) -> Tensor:
    """Selects the center pixel of each `size` x `size` block."""
    return x[:, size // 2 :: size, size // 2 :: size]


def max_pool(x: Tensor) -> Tensor:
    """Applies 2x2 max pooling. An odd last row or column is dropped."""
    if is_xla_on_cpu():
        return max_pool_by_slices(x)
    return ops.max_pool(x, 2, 2, data_format="channels_last")


def average_pool(x: Tensor) -> Tensor:
    """Applies 2x2 average pooling. An odd last row or column is averaged separately."""
    _, height, width, channels = x.shape
    if height % 2:
        x = ops.concatenate([x, x[:, -1:]], axis=1)
    if width % 2:
        x = ops.concatenate([x, x[:, :, -1:]], axis=2)
    if not backend.uses_xla():
        return ops.average_pool(x, 2, 2, data_format="channels_last")
    blocks = ops.reshape(x, (-1, (height + 1) // 2, 2, (width + 1) // 2, 2, channels))
    return ops.sum(blocks, axis=(2, 4)) / 4


def resize(x: Tensor, size: tuple[int, int], method: Method = "cubic") -> Tensor:
    """Resizes `(batch, height, width, channels)` floats, with antialiasing when downsampling.

    It takes one matrix product per axis, since the backends' bicubic resizing differs.
    """
    if tuple(x.shape[1:3]) == size:
        return x
    rows, columns = (
        ops.convert_to_tensor(make_resize_matrix(in_size, out_size, method), x.dtype)
        for in_size, out_size in zip(x.shape[1:3], size, strict=True)
    )
    return ops.einsum("bhcj,ih->bijc", ops.einsum("bhwc,jw->bhcj", x, columns), rows)


@functools.lru_cache(64)
def make_resize_matrix(in_size: int, out_size: int, method: Method) -> np.ndarray:
    """Returns `(out_size, in_size)` interpolation weights. Each row is normalized to sum to 1."""
    centers = (np.arange(out_size)[:, None] + 0.5) * in_size / out_size - 0.5
    t = np.abs(np.arange(in_size) - centers) / max(in_size / out_size, 1)
    if method == "linear":
        weights = np.maximum(1 - t, 0)
    else:  # Keys (1981), with a = -1/2
        near, far = (1.5 * t - 2.5) * t**2 + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2
        weights = np.select([t <= 1, t < 2], [near, far])
    return (weights / weights.sum(axis=1, keepdims=True)).astype("float32")
