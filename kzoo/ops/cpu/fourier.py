"""A convolution along one short axis, by the discrete Fourier transform, in `keras.ops`.

A complex product takes three real products, so an axis of n pixels costs about 1.5 n products per
pair of channels, for any kernel length. Unlike Winograd's, the transforms lose no accuracy.
"""

import dataclasses
import functools

import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.ops.cpu.winograd import transform_first_axis


@dataclasses.dataclass(frozen=True)
class Fourier:
    """A same-padded convolution by a `(taps, 1)` or `(1, taps)` kernel.

    Attributes:
        axis: 1 for a `(taps, 1)` kernel, 2 for a `(1, taps)` kernel.
        input_transform: `(products, pixels)`.
        kernel_transform: `(products, taps)`.
        output_transform: `(pixels, products)`.
    """

    axis: int
    input_transform: np.ndarray
    kernel_transform: np.ndarray
    output_transform: np.ndarray

    def prepare(self, kernel: Tensor) -> Tensor:
        """Transforms a kernel to `(products, in, out)`."""
        taps = ops.reshape(kernel, (-1, *kernel.shape[2:]))
        return transform_first_axis(self.kernel_transform, taps)

    def apply(self, x: Tensor, prepared: Tensor) -> Tensor:
        """Convolves `(batch, height, width, in)` with a prepared kernel."""
        x = transform_first_axis(self.input_transform, ops.moveaxis(x, self.axis, 0))
        y = ops.matmul(ops.reshape(x, (x.shape[0], -1, x.shape[-1])), prepared)
        y = transform_first_axis(self.output_transform, ops.reshape(y, (*x.shape[:-1], -1)))
        return ops.moveaxis(y, 0, self.axis)


@functools.cache
def make_fourier(axis: int, length: int, tap_count: int) -> Fourier:
    """Returns the algorithm for an odd `tap_count` along an `axis` of `length` pixels."""
    padding = tap_count // 2
    period = length + padding  # the zero padding wraps around, so it serves both ends
    products = []
    for frequency in range(period // 2 + 1):
        angle = 2j * np.pi * frequency / period
        x = np.exp(-angle * np.arange(length))
        w = np.exp(angle * (np.arange(tap_count) - padding))
        if 2 * frequency % period == 0:
            products.append((x.real, w.real, x.real))
            continue
        # With k₁ = (a + b) c, k₂ = a (d - c) and k₃ = b (c + d), Gauss's identity is
        # (a + ib)(c + id) = k₁ - k₃ + i (k₁ + k₂). The factor 2 covers the conjugate frequency.
        products += [
            (x.real + x.imag, w.real, 2 * (x.real + x.imag)),
            (x.real, w.imag - w.real, 2 * x.imag),
            (x.imag, w.real + w.imag, -2 * x.real),
        ]
    input_rows, kernel_rows, output_rows = map(np.array, zip(*products, strict=True))
    return Fourier(axis, input_rows, kernel_rows, output_rows.T / period)
