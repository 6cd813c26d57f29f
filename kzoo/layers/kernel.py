"""A convolution's weights, for networks that select how to apply them."""

import math
from typing import Any, Literal

import keras
import numpy as np
from keras import ops
from scipy import special

from kzoo.core.backend import Tensor
from kzoo.core.state import add_weight
from kzoo.layers.convolution import prepare_convolution
from kzoo.ops.convolution import Convolution
from kzoo.ops.image import space_to_depth
from kzoo.ops.normalization import add_bias

Distribution = Literal["normal", "uniform", "truncated"]

TRUNCATED_STD = 0.87962566  # of a standard normal truncated at ±2


def sample_unit_variance(
    rng: np.random.Generator, shape: tuple[int, ...], distribution: Distribution
) -> np.ndarray:
    """Samples float32 with mean 0 and variance 1. `truncated` is a normal truncated at ±2 std."""
    if distribution == "normal":
        return rng.standard_normal(shape, "float32")
    uniform = 2 * rng.random(shape, "float32") - 1
    if distribution == "uniform":
        return math.sqrt(3) * uniform
    return math.sqrt(2) / TRUNCATED_STD * special.erfinv(math.erf(math.sqrt(2)) * uniform)


class Kernel(keras.Layer):
    """A `(size, size, in, out)` kernel and an optional bias.

    Args:
        shape: `(size, in, out)`.
        dtype: The dtype of the activations.
        variance: The variance of the initial kernel. None uses Glorot initialization.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, int, int],
        rng: np.random.Generator,
        dtype: str,
        bias: bool = True,
        variance: float | None = None,
        distribution: Distribution = "normal",
    ) -> None:
        super().__init__(name=name)
        size, in_channels, out_channels = shape
        values = sample_unit_variance(rng, (size, size, in_channels, out_channels), distribution)
        if variance is None:
            variance = 2 / (size**2 * (in_channels + out_channels))
        values *= math.sqrt(variance)
        self.kernel = add_weight(self, "kernel", values)
        self.bias = add_weight(self, "bias", np.zeros(out_channels, "float32")) if bias else None
        self.activation_dtype = dtype
        self.built = True

    def get_kernel(self) -> Tensor:
        """Returns the kernel in `activation_dtype`."""
        return ops.cast(self.kernel, self.activation_dtype)

    def add_bias(self, y: Tensor) -> Tensor:
        """Adds the bias, if there is one, to `(batch, height, width, out)`."""
        return y if self.bias is None else add_bias(y, ops.cast(self.bias, self.activation_dtype))

    def prepare_convolution(
        self, pixels: tuple[int, int, int], requires_grad: bool, **options: Any
    ) -> Convolution:
        """Calls the function `prepare_convolution` on the kernel. The result adds the bias."""
        kernel = self.get_kernel()
        convolve = prepare_convolution(kernel, pixels, forward_only=not requires_grad, **options)
        return lambda x: self.add_bias(convolve(x))

    def convolve(self, x: Tensor, requires_grad: bool, **options: Any) -> Tensor:
        """Applies the result of `prepare_convolution` once."""
        return self.prepare_convolution(tuple(x.shape[:3]), requires_grad, **options)(x)

    def convolve_blocks(self, x: Tensor) -> Tensor:
        """Convolves non-overlapping blocks: the stride equals the kernel size."""
        size, _, _, out_channels = self.kernel.shape
        blocks = space_to_depth(x, size)
        return self.add_bias(ops.matmul(blocks, ops.reshape(self.get_kernel(), (-1, out_channels))))

    def project_to_grid(self, x: Tensor) -> Tensor:
        """Maps `(batch, in)` to `(batch, size, size, out)`, as a transposed convolution does."""
        return self.add_bias(ops.einsum("bc,ijco->bijo", x, self.get_kernel()))
