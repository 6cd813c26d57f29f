"""Winograd's minimal filtering (Lavin and Gray, 2016), in `keras.ops`.

Along one axis, m outputs of an r-tap filter are `Aᵀ[(G g) ⊙ (Bᵀ d)]`, which takes m + r - 1
products instead of m·r. Over channels, each product is a matrix product.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial import polynomial

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.tensors import prevent_recomputation

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)


def _share_trace(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Traces `method` once for all layers with the same algorithm and shapes."""
    bind = functools.lru_cache(64)(lambda self: backend.share_trace(method.__get__(self)))
    return functools.wraps(method)(lambda self, *tensors: bind(self)(*tensors))


@dataclasses.dataclass(frozen=True, eq=False)
class Winograd:
    """A same-padded convolution by tiles, optionally fused with 2x2 pooling or upsampling.

    Attributes:
        input_transform: Bᵀ, `(products, pixels read)`.
        kernel_transform: G, `(products, taps)`.
        output_transform: Aᵀ, `(pixels written, products)`.
        stride: The distance between adjacent tiles, in input pixels.
        padding: The number of input pixels read before the first pixel of a tile.
        fused: Whether to write the transforms as sums of slices, which XLA fuses into one pass.
            Fused transforms run 20% faster than matrix products, and take twice as long to compile.
        trim: The reduction of the output's height and width, nonzero for "valid" padding.
    """

    input_transform: np.ndarray
    kernel_transform: np.ndarray
    output_transform: np.ndarray
    stride: int
    padding: int
    fused: bool
    trim: int = 0

    def remove_padding(self) -> Winograd:
        """Returns the algorithm for the same convolution with "valid" padding."""
        return dataclasses.replace(self, padding=0, trim=2 * self.padding)

    def prepare(self, kernel: Tensor) -> Tensor:
        """Transforms a `(taps, taps, in, out)` kernel to `(products², in, out)`."""
        matrix = np.kron(self.kernel_transform, self.kernel_transform)
        # With more than 2 axes in this product, a GQN step under XLA is a third slower.
        flat = transform_first_axis(matrix, ops.reshape(kernel, (matrix.shape[1], -1)))
        return ops.reshape(flat, (-1, *kernel.shape[2:]))

    def backpropagate_prepare(self, gradient: Tensor) -> Tensor:
        """Converts the gradient for a prepared kernel to the gradient for the kernel."""
        matrix = np.kron(self.kernel_transform, self.kernel_transform).T
        flat = transform_first_axis(matrix, ops.reshape(gradient, (matrix.shape[1], -1)))
        return ops.reshape(flat, (self.kernel_transform.shape[1], -1, *gradient.shape[1:]))

    @_share_trace
    def apply(self, x: Tensor, prepared: Tensor) -> Tensor:
        """Convolves `(batch, height, width, in)` with a prepared kernel."""
        height, width = (length - self.trim for length in x.shape[1:3])
        tile_size, product_count = self.output_transform.shape
        rows, columns = math.ceil(height / self.stride), math.ceil(width / self.stride)
        y = ops.matmul(self._transform_inputs(x), prepared)
        y = ops.reshape(y, (product_count, product_count, -1, rows, columns, prepared.shape[-1]))
        if backend.NAME == "torch":
            y = ops.transpose(_transform_two_axes(self.output_transform, y), (2, 3, 0, 4, 1, 5))
        else:
            y = self._combine(self.output_transform, y, axis=3)
            y = self._combine(self.output_transform, y, axis=4)
        y = ops.reshape(y, (-1, rows * tile_size, columns * tile_size, prepared.shape[-1]))
        return y[:, : height * tile_size // self.stride, : width * tile_size // self.stride]

    @_share_trace
    def compute_kernel_gradient(self, x: Tensor, upstream: Tensor) -> Tensor:
        """Returns the gradient of `apply` with respect to the prepared kernel."""
        inputs, outputs = self._transform_inputs(x), self._transform_upstream(upstream)
        return ops.matmul(ops.transpose(inputs, (0, 2, 1)), outputs)

    def compute_gradients(
        self, x: Tensor, upstream: Tensor, prepared: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradients of `apply` for `x` and for the prepared kernel.

        The gradient for `x` is the adjoint of `apply`. Unlike a convolution by the flipped kernel,
        it transforms no second kernel, which is faster when kernels are larger than activations.
        """
        _, height, width, channels = x.shape
        product_count = len(self.input_transform)
        rows, columns = math.ceil(height / self.stride), math.ceil(width / self.stride)
        inputs, outputs = self._transform_inputs(x), self._transform_upstream(upstream)
        inputs = ops.transpose(prevent_recomputation(inputs), (0, 2, 1))
        kernel_gradient = ops.matmul(inputs, outputs)
        y = ops.matmul(prepared, ops.transpose(outputs, (0, 2, 1)))
        y = ops.transpose(prevent_recomputation(y), (0, 2, 1))
        y = ops.reshape(y, (product_count, product_count, -1, rows, columns, channels))
        y = self._overlap_add(self._combine(self.input_transform.T, y, axis=3), axis=2)
        y = self._overlap_add(self._combine(self.input_transform.T, y, axis=3), axis=2)
        return y[:, self.padding :, self.padding :][:, :height, :width], kernel_gradient

    def _overlap_add(self, x: Tensor, axis: int) -> Tensor:
        """Merges the tiles on `axis` and their pixels on `axis + 1`, summing overlaps."""
        leading, trailing = x.shape[:axis], x.shape[axis + 2 :]
        tile_count, size = x.shape[axis : axis + 2]
        x = ops.reshape(x, (math.prod(leading), tile_count, size, -1))
        count = math.ceil(size / self.stride)
        parts = [x[:, :, k * self.stride : (k + 1) * self.stride] for k in range(count)]
        padded = [
            ops.pad(part, [(0, 0), (k, count - 1 - k), (0, self.stride - part.shape[2]), (0, 0)])
            for k, part in enumerate(parts)
        ]
        return ops.reshape(sum(padded[1:], padded[0]), (*leading, -1, *trailing))

    def _transform_inputs(self, x: Tensor) -> Tensor:
        return self._transform_tiles(x, self.input_transform, self.stride, self.padding)

    def _transform_upstream(self, upstream: Tensor) -> Tensor:
        tile_size = len(self.output_transform)
        return self._transform_tiles(upstream, self.output_transform.T, tile_size, padding=0)

    def _transform_tiles(self, x: Tensor, matrix: np.ndarray, stride: int, padding: int) -> Tensor:
        """Splits images into tiles and transforms them, to `(products², tiles, channels)`."""
        _, height, width, channels = x.shape
        size = matrix.shape[1]
        last_row, last_column = ((n - self.trim - 1) // stride * stride for n in (height, width))
        bottom = last_row + size - padding - height
        right = last_column + size - padding - width
        x = ops.pad(x, [(0, 0), (padding, bottom), (padding, right), (0, 0)])
        if backend.NAME == "torch":  # it fuses nothing, so all tiles are copied in one pass
            indices = _index_tiles(tuple(x.shape[:3]), size, stride)
            x = _transform_two_axes(matrix, ops.take(ops.reshape(x, (-1, channels)), indices, 0))
        else:
            for last in (last_column, last_row):
                x = self._combine(matrix, [x[:, :, i : i + last + 1 : stride] for i in range(size)])
        return ops.reshape(x, (len(matrix) ** 2, -1, channels))

    def _combine(
        self, matrix: np.ndarray, parts: Sequence[Tensor] | Tensor, axis: int = 0
    ) -> Tensor:
        """Stacks along `axis` one weighted sum of `parts` for each row of `matrix`."""
        if self.fused:
            parts = [parts[i] for i in range(matrix.shape[1])]
            rows = [
                [part if w == 1 else w * part for w, part in zip(row, parts, strict=True) if w]
                for row in matrix.tolist()
            ]
            return ops.stack([sum(terms[1:], terms[0]) for terms in rows], axis)
        stacked = ops.stack(parts) if isinstance(parts, list) else parts
        return ops.moveaxis(transform_first_axis(matrix, stacked), 0, axis)


def transform_first_axis(matrix: np.ndarray, x: Tensor) -> Tensor:
    """Multiplies `(rows, columns)` by float32 `(columns, ...)`."""
    return ops.tensordot(ops.convert_to_tensor(matrix, "float32"), x, 1)


def _transform_two_axes(matrix: np.ndarray, x: Tensor) -> Tensor:
    """Applies `matrix` along axes 0 and 1 of `x`, without transposing `x`."""
    y = ops.reshape(transform_first_axis(matrix, x), (*matrix.shape, -1))
    y = ops.matmul(ops.convert_to_tensor(matrix, "float32"), y)
    return ops.reshape(y, (len(matrix), len(matrix), *x.shape[2:]))


@functools.lru_cache(64)
def _index_tiles(pixels: tuple[int, ...], size: int, stride: int) -> np.ndarray:
    """Returns the flat index of each tile's pixels, `(size, size, batch, rows, columns)`."""
    indices = np.arange(math.prod(pixels), dtype="int32").reshape(pixels)
    tiles = sliding_window_view(indices, (size, size), axis=(1, 2))[:, ::stride, ::stride]
    return tiles.transpose(3, 4, 0, 1, 2).copy()


@functools.cache
def make_winograd_pair(
    tile_size: int, tap_count: int, pool: bool, fused: bool
) -> tuple[Winograd, Winograd]:
    """Returns the algorithms for a convolution and for its input gradient.

    The matrices are Toom-Cook's, for `_POINTS` and the point at infinity. Averaging neighbors is
    the filter 1 + z, which vanishes at the point -1, so `pool` eliminates that product.
    """
    points = np.array(_POINTS[: tile_size + tap_count - 2], float)
    basis = [polynomial.polyfromroots(np.delete(points, i)) for i in range(len(points))]
    scales = np.array([polynomial.polyval(*pair) for pair in zip(points, basis, strict=True)])
    b_t = np.vstack([np.pad(basis, [(0, 0), (0, 1)]), polynomial.polyfromroots(points)])
    g = np.vstack([np.vander(points, tap_count, True) / scales[:, None], np.eye(tap_count)[-1]])
    a_t = np.vstack([np.vander(points, tile_size, True), np.eye(tile_size)[-1]]).T
    padding = tap_count // 2
    if not pool:
        return (Winograd(b_t, g, a_t, tile_size, padding, fused),) * 2

    pooled_a_t = (a_t[0::2] + a_t[1::2]) / 2
    pooled_indices = np.arange(-padding, tile_size + padding) // 2  # of each input pixel
    upsampled_b_t = b_t @ (pooled_indices[:, None] == np.unique(pooled_indices)) / 2
    down, up = pooled_a_t.any(axis=0), upsampled_b_t.any(axis=1)  # masks of the nonzero products
    pooled_padding = -int(pooled_indices[0])
    return (
        Winograd(b_t[down], g[down], pooled_a_t[:, down], tile_size, padding, fused),
        Winograd(upsampled_b_t[up], g[up], a_t[:, up], tile_size // 2, pooled_padding, fused),
    )
