"""Selecting the fastest convolution algorithm on a CPU, and attaching its gradients."""

import math
from typing import Any

import keras
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.tensors import prevent_recomputation
from kzoo.ops.convolution import (
    Convolution,
    ConvolutionSpec,
    flip_kernel,
    prepare_builtin_convolution,
)
from kzoo.ops.cpu.direct import Direct, extract_patches
from kzoo.ops.cpu.fourier import Fourier, make_fourier
from kzoo.ops.cpu.winograd import Winograd, make_winograd_pair
from kzoo.ops.image import average_pool, upsample_nearest

_MATRIX_READ_ROWS = 48  # reading a matrix takes as long as multiplying this many rows by it


def prepare_cpu_convolution(kernel: Tensor, spec: ConvolutionSpec) -> Convolution:
    """Returns the fastest convolution by `kernel` on a CPU."""
    uses_xla = backend.uses_xla()
    dtype = keras.backend.standardize_dtype(kernel.dtype)
    if uses_xla and dtype in ("bfloat16", "float16"):
        # XLA computes these in float32 anyway, and would repeat the cast in each consumer.
        convolve = prepare_cpu_convolution(ops.cast(kernel, "float32"), spec)
        return lambda x: ops.cast(convolve(prevent_recomputation(ops.cast(x, "float32"))), dtype)
    if uses_xla and spec.dilation > 1:
        return _prepare_dilated(kernel, spec)
    if uses_xla and spec.upsample:
        return _prepare_upsampling(kernel, spec)
    if spec.dilation > 1 or spec.upsample or spec.pixels[1:] == (1, 1):
        return prepare_builtin_convolution(kernel, spec)
    if spec.is_float32_inference(kernel):
        algorithm = select_inference_algorithm(tuple(kernel.shape), spec.pixels, spec.stride)
        prepared = algorithm.prepare(kernel)
        return lambda x: algorithm.apply(x, prepared)
    if spec.stride == 1 and (tile_size := select_winograd_tile(kernel.shape, dtype, spec.pixels)):
        return _prepare_winograd(kernel, spec, tile_size)
    return _prepare_direct(kernel, spec) if uses_xla else prepare_builtin_convolution(kernel, spec)


def select_inference_algorithm(
    shape: tuple[int, ...], pixels: tuple[int, int, int], stride: int = 1, padding: str = "same"
) -> Winograd | Fourier | Direct:
    """Selects the algorithm for a constant float32 kernel of any odd height and width.

    Cache `prepared = algorithm.prepare(kernel)`, and call `algorithm.apply(x, prepared)`. On an
    accelerator the result is always `Direct`.

    Args:
        shape: The kernel's `(height, width, in, out)`.
        pixels: The `(batch, height, width)` of the inputs.
    """
    rows, columns, in_channels, out_channels = shape
    may_tile = stride == 1 and rows == columns and not _is_memory_bound(shape, pixels)
    if may_tile and (tile_size := select_winograd_tile(shape, "float32", pixels)):
        winograd, _ = make_winograd_pair(tile_size, rows, pool=False, fused=backend.uses_xla())
        return winograd if padding == "same" else winograd.remove_padding()
    tap_count, axis = max(rows, columns), 1 if columns == 1 else 2
    if stride == 1 and padding == "same" and min(rows, columns) == 1 and backend.is_cpu():
        length = pixels[axis]
        product_cost = 1.5 * (length + tap_count // 2)
        transform_cost = product_cost * length * (1 / in_channels + 1 / out_channels)
        if product_cost + transform_cost < 0.75 * tap_count * length:
            return make_fourier(axis, length, tap_count)
    return Direct(rows, stride, padding)


def select_winograd_tile(
    shape: tuple[int, ...], dtype: Any, pixels: tuple[int, int, int]
) -> int | None:
    """Returns the Winograd tile size for a kernel of `shape`, or None if direct is faster."""
    size, _, in_channels, out_channels = shape
    batch, height, width = pixels
    is_float32 = keras.backend.standardize_dtype(dtype) == "float32"
    if size not in (3, 5) or not is_float32 or not backend.is_cpu() or None in pixels:
        return None
    # The cost of the transforms is linear in the channel count; the saving is quadratic.
    uses_xla = backend.uses_xla()
    min_channels = 24 if uses_xla else {3: 128, 5: 96}[size]
    if min(in_channels, out_channels) < min_channels:
        return None
    if backend.NAME == "tensorflow" and not uses_xla and size == 3:
        return None
    costs: dict[int | None, int] = {None: size**2 * (math.prod(pixels) + _MATRIX_READ_ROWS)}
    for tile_size in (2, 4) if uses_xla or size == 3 else (4,):
        tile_count = batch * math.ceil(height / tile_size) * math.ceil(width / tile_size)
        costs[tile_size] = (tile_size + size - 1) ** 2 * (tile_count + _MATRIX_READ_ROWS)
    return min(costs, key=costs.__getitem__)


def _is_memory_bound(shape: tuple[int, ...], pixels: tuple[int, int, int]) -> bool:
    """Returns whether memory bandwidth would limit Winograd: few channels and many pixels."""
    size, _, in_channels, out_channels = shape
    is_narrow = size == 3 and in_channels * out_channels <= 32 * (in_channels + out_channels)
    return is_narrow and math.prod(pixels) * (in_channels + out_channels) > 2**21


def _prepare_winograd(kernel: Tensor, spec: ConvolutionSpec, tile_size: int) -> Convolution:
    size = kernel.shape[0]
    if not spec.pool and _is_memory_bound(kernel.shape, spec.pixels):
        winograd, _ = make_winograd_pair(tile_size, size, pool=False, fused=True)
        direct = Direct(size, gradient_algorithm=winograd)
        return _attach_convolution_gradient(direct, direct, kernel, spec.constant)
    fused = backend.uses_xla() and (spec.constant or size == 3)
    forward, backward = make_winograd_pair(tile_size, size, spec.pool, fused)
    if size == 5 and not (spec.constant or spec.pool):
        return _attach_adjoint_gradient(forward, kernel)
    return _attach_convolution_gradient(forward, backward, kernel, spec.constant)


def _prepare_direct(kernel: Tensor, spec: ConvolutionSpec) -> Convolution:
    """Avoids the convolutions that autodiff derives, which XLA runs 15 times slower in a loop."""
    size = kernel.shape[0]
    if spec.stride > 1:
        matrix = ops.reshape(kernel, (-1, kernel.shape[-1]))
        return lambda x: ops.matmul(extract_patches(x, size, spec.stride), matrix)
    convolve = _attach_convolution_gradient(Direct(size), Direct(size), kernel, spec.constant)
    return (lambda x: average_pool(convolve(x))) if spec.pool else convolve


def _prepare_dilated(kernel: Tensor, spec: ConvolutionSpec) -> Convolution:
    """Applies a standard convolution to each of the `dilation`² interleaved subimages."""
    (batch, height, width), rate = spec.pixels, spec.dilation
    rows, columns = math.ceil(height / rate), math.ceil(width / rate)
    subimage_spec = spec.derive_standard((batch * rate**2, rows, columns))
    convolve = prepare_cpu_convolution(kernel, subimage_spec)

    def convolve_dilated(x: Tensor) -> Tensor:
        x = ops.pad(x, [(0, 0), (0, -height % rate), (0, -width % rate), (0, 0)])
        x = ops.reshape(x, (batch, rows, rate, columns, rate, -1))
        x = ops.transpose(x, (0, 2, 4, 1, 3, 5))
        y = convolve(prevent_recomputation(ops.reshape(x, (-1, rows, columns, x.shape[-1]))))
        y = ops.reshape(prevent_recomputation(y), (batch, rate, rate, rows, columns, -1))
        y = ops.transpose(y, (0, 3, 1, 4, 2, 5))
        return ops.reshape(y, (batch, rows * rate, columns * rate, -1))[:, :height, :width]

    return convolve_dilated


def _prepare_upsampling(kernel: Tensor, spec: ConvolutionSpec) -> Convolution:
    """Upsampling is the adjoint of pooling, so it also folds into Winograd's transforms."""
    batch, height, width = spec.pixels
    upsampled_spec = spec.derive_standard((batch, 2 * height, 2 * width))
    if tile_size := select_winograd_tile(kernel.shape, kernel.dtype, upsampled_spec.pixels):
        pooling, upsampling = make_winograd_pair(tile_size, kernel.shape[0], pool=True, fused=True)
        return _attach_convolution_gradient(upsampling, pooling, 4 * kernel, spec.constant)
    convolve = prepare_cpu_convolution(kernel, upsampled_spec)
    return lambda x: convolve(upsample_nearest(x, 2))


def _attach_convolution_gradient(
    forward: Winograd | Direct, backward: Winograd | Direct, kernel: Tensor, constant: bool
) -> Convolution:
    """Returns `forward` with an input gradient that `backward` computes from the flipped kernel."""
    prepared = forward.prepare(kernel)
    flipped = backward.prepare(flip_kernel(kernel))

    @ops.custom_gradient
    def convolve(x: Tensor, prepared: Tensor, flipped: Tensor) -> tuple[Tensor, Any]:
        def backpropagate(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor, None]:
            upstream = args[0] if upstream is None else upstream  # torch passes it by keyword
            kernel_gradient = None if constant else forward.compute_kernel_gradient(x, upstream)
            return backward.apply(upstream, flipped), kernel_gradient, None

        return forward.apply(x, prepared), backpropagate

    return lambda x: convolve(x, prepared, flipped)


def _attach_adjoint_gradient(winograd: Winograd, kernel: Tensor) -> Convolution:
    """Returns `winograd` with the gradients of `Winograd.compute_gradients`."""
    prepared = winograd.prepare(kernel)

    @ops.custom_gradient
    def convolve(x: Tensor, prepared: Tensor) -> tuple[Tensor, Any]:
        def backpropagate(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor]:
            upstream = args[0] if upstream is None else upstream  # torch passes it by keyword
            return winograd.compute_gradients(x, upstream, prepared)

        return winograd.apply(x, prepared), backpropagate

    return lambda x: convolve(x, prepared)
