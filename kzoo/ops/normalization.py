"""Per-channel operations: batch normalization in training mode, and adding a bias."""

import math
from typing import Any

from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.tensors import is_xla_on_cpu
from kzoo.ops.cpu.reductions import add_bias_by_slices, compute_channel_means


def batch_norm(
    x: Tensor, scale: Tensor, offset: Tensor, epsilon: float, shared: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalizes float32 `(batch, height, width, channels)` by the batch's statistics.

    Args:
        shared: Whether the statistics are synchronized over all replicas.

    Returns:
        The output, and each channel's mean and biased variance, which have no gradient.
    """
    is_local = not shared or backend.get_replica_info()[1] == 1
    if is_local and (fused := backend.fused_batch_norm(x, scale, offset, epsilon)):
        return fused

    def synchronize(means: list[Tensor]) -> list[Tensor]:
        return means if is_local else backend.all_reduce_mean(means)

    detached = ops.stop_gradient(x)
    (mean,) = synchronize([compute_channel_means(detached)])
    (variance,) = synchronize([compute_channel_means(ops.square(detached - mean))])

    @ops.custom_gradient
    def normalize(
        x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, inverse_std: Tensor
    ) -> Any:
        def backpropagate(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor | None, ...]:
            upstream = args[0] if upstream is None else upstream  # torch passes it by keyword
            standardized, count = (x - mean) * inverse_std, math.prod(x.shape[:3])
            offset_term = compute_channel_means(upstream)
            scale_term = compute_channel_means(upstream * standardized)
            intercept, slope = synchronize([offset_term, scale_term])
            x_gradient = (upstream - intercept - standardized * slope) * (inverse_std * scale)
            return x_gradient, scale_term * count, offset_term * count, None, None

        return (x - mean) * (inverse_std * scale) + offset, backpropagate

    return normalize(x, scale, offset, mean, ops.rsqrt(variance + epsilon)), mean, variance


def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """Returns `x + bias` for `x` of shape `(batch, height, width, channels)`."""
    return add_bias_by_slices(x, bias) if is_xla_on_cpu() and None not in x.shape else x + bias
