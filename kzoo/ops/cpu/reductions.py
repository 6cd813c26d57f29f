"""Reductions and their gradients, written as operations on slices, which XLA runs faster."""

import math

from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.tensors import is_xla_on_cpu

_SLICE_COUNT = 16


def count_below(x: Tensor, threshold: Tensor) -> Tensor:
    """Returns the int32 number of elements of `x` below `threshold`. 16 must divide their total."""
    if not is_xla_on_cpu():
        return ops.cast(ops.count_nonzero(x < threshold), "int32")
    # XLA stores the whole input of a reduction, but fuses an elementwise sum of slices.
    slices = ops.reshape(x, (_SLICE_COUNT, -1))
    return ops.sum(sum(ops.cast(slices[i] < threshold, "int32") for i in range(_SLICE_COUNT)))


def compute_channel_means(x: Tensor) -> Tensor:
    """Averages over all but the last of 4 axes. XLA adds slices 5 times as fast as it reduces."""
    pixel_count = x.shape[1] * x.shape[2]
    slice_count = math.gcd(pixel_count, _SLICE_COUNT)
    slices = ops.reshape(x, (-1, slice_count, pixel_count // slice_count, x.shape[3]))
    total = sum((slices[:, i] for i in range(1, slice_count)), slices[:, 0])
    return ops.mean(total, axis=(0, 1)) / slice_count


def add_bias_by_slices(x: Tensor, bias: Tensor) -> Tensor:
    """Returns `x + bias`, with the bias gradient computed by `compute_channel_means`."""

    def backpropagate(upstream: Tensor) -> tuple[Tensor, Tensor]:
        means = compute_channel_means(ops.cast(upstream, "float32"))
        return upstream, ops.cast(means * math.prod(upstream.shape[:3]), upstream.dtype)

    return ops.custom_gradient(lambda x, bias: (x + bias, backpropagate))(x, bias)


def max_pool_by_slices(x: Tensor) -> Tensor:
    """Applies 2x2 max pooling. XLA's own gradient of max pooling is a scalar loop."""
    rows, columns = x.shape[1] // 2, x.shape[2] // 2
    blocks = ops.reshape(x[:, : 2 * rows, : 2 * columns], (-1, rows, 2, columns, 2, x.shape[3]))

    @ops.custom_gradient
    def compute_maximum(blocks: Tensor) -> tuple[Tensor, object]:
        a, b, c, d = (blocks[:, :, i, :, j][:, :, None, :, None] for i in (0, 1) for j in (0, 1))
        maximum = ops.maximum(ops.maximum(a, b), ops.maximum(c, d))
        argmax = ops.where(
            a == maximum, 0, ops.where(b == maximum, 1, ops.where(c == maximum, 2, 3))
        )
        indices = ops.reshape(ops.arange(4, dtype="int32"), (2, 1, 2, 1))

        def backpropagate(upstream: Tensor) -> Tensor:
            return ops.where(argmax == indices, upstream, ops.zeros_like(upstream))

        return maximum, backpropagate

    return compute_maximum(blocks)[:, :, 0, :, 0]
