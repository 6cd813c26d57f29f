"""Convolutions computed by the backend's built-in kernels."""

import dataclasses
from collections.abc import Callable

import keras
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.ops.image import upsample_nearest

type Convolution = Callable[[Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class ConvolutionSpec:
    """The arguments of `kzoo.layers.convolution.prepare_convolution` that follow the kernel."""

    pixels: tuple[int, int, int]
    stride: int = 1
    dilation: int = 1
    pool: bool = False
    upsample: bool = False
    constant: bool = False
    forward_only: bool = False

    def derive_standard(self, pixels: tuple[int, int, int]) -> ConvolutionSpec:
        """Returns the spec of a stride-1 convolution on `pixels`, with the same gradients."""
        return ConvolutionSpec(pixels, constant=self.constant, forward_only=self.forward_only)

    def is_float32_inference(self, kernel: Tensor) -> bool:
        """Returns whether this is a float32 convolution without gradients or pooling."""
        is_float32 = keras.backend.standardize_dtype(kernel.dtype) == "float32"
        return is_float32 and self.forward_only and not self.pool


def prepare_builtin_convolution(kernel: Tensor, spec: ConvolutionSpec) -> Convolution:
    """Returns a convolution by `kernel` that uses only the backend's kernels and gradients."""
    size = kernel.shape[0]
    if spec.dilation > 1:
        return lambda x: ops.conv(x, kernel, 1, "same", "channels_last", spec.dilation)
    if spec.upsample and backend.uses_xla():
        return lambda x: conv(upsample_nearest(x, 2), kernel)
    if spec.upsample:
        return _prepare_transposed(kernel)
    is_pointwise = size == spec.stride == 1 and spec.is_float32_inference(kernel)
    if is_pointwise or spec.pixels[1:] == (1, 1):  # any other tap reads only padding
        center_tap = kernel[size // 2, size // 2]
        return lambda x: ops.matmul(x, center_tap)
    if spec.pool:
        return lambda x: _convolve_and_pool(x, kernel)
    return lambda x: conv(x, kernel, spec.stride)


def conv(x: Tensor, kernel: Tensor, stride: int = 1, padding: str = "same") -> Tensor:
    """Calls `keras.ops.conv` on channels-last images."""
    return ops.conv(x, kernel, stride, padding, data_format="channels_last")


def flip_kernel(kernel: Tensor) -> Tensor:
    """Returns the kernel of the adjoint convolution: spatially flipped, with channels swapped."""
    return ops.transpose(ops.flip(kernel, (0, 1)), (0, 1, 3, 2))


def _prepare_transposed(kernel: Tensor) -> Convolution:
    """Folds 2x upsampling into `kernel`, which gives a transposed convolution with stride 2."""
    kernel = sum(ops.pad(kernel, [(i, 1 - i), (0, 0), (0, 0), (0, 0)]) for i in (0, 1))
    kernel = sum(ops.pad(kernel, [(0, 0), (i, 1 - i), (0, 0), (0, 0)]) for i in (0, 1))
    flipped = flip_kernel(kernel)
    return lambda x: ops.conv_transpose(x, flipped, 2, "same", data_format="channels_last")


def _convolve_and_pool(x: Tensor, kernel: Tensor) -> Tensor:
    """Averages first and computes a quarter of the outputs: averaging commutes with convolution."""
    padding = (kernel.shape[0] // 2,) * 2
    x = ops.pad(x, [(0, 0), padding, padding, (0, 0)])
    return conv(ops.average_pool(x, 2, 1, data_format="channels_last"), kernel, 2, "valid")
