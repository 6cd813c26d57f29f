"""Direct convolution, with the gradients and special cases that XLA computes slowly on a CPU."""

import dataclasses

from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.tensors import is_xla_on_cpu
from kzoo.ops.convolution import conv, flip_kernel
from kzoo.ops.cpu.winograd import Winograd


@dataclasses.dataclass(frozen=True)
class Direct:
    """The backend's convolution, with the same methods as `Winograd`.

    Attributes:
        gradient_algorithm: Computes the kernel's gradient. None uses a product with input patches.
    """

    kernel_size: int
    stride: int = 1
    padding: str = "same"
    gradient_algorithm: Winograd | None = None

    def prepare(self, kernel: Tensor) -> Tensor:
        return kernel

    def apply(self, x: Tensor, kernel: Tensor) -> Tensor:
        rows, columns, in_channels, out_channels = kernel.shape
        if rows == columns == self.stride == 1:
            return ops.matmul(x, kernel[0, 0])
        is_standard = (rows, self.stride, self.padding) == (columns, 1, "same")
        if is_standard and _has_few_outputs(in_channels, out_channels) and is_xla_on_cpu():
            return _convolve_by_shifting_outputs(x, kernel)
        return conv(x, kernel, self.stride, self.padding)

    def compute_kernel_gradient(self, x: Tensor, upstream: Tensor) -> Tensor:
        """Returns the gradient of `apply` for the kernel, at stride 1 with "same" padding."""
        if winograd := self.gradient_algorithm:
            return winograd.backpropagate_prepare(winograd.compute_kernel_gradient(x, upstream))
        if _has_few_outputs(x.shape[-1], upstream.shape[-1]):
            return flip_kernel(self.compute_kernel_gradient(upstream, x))
        size = self.kernel_size
        gradient = ops.tensordot(extract_patches(x, size, 1), upstream, [(0, 1, 2), (0, 1, 2)])
        return ops.reshape(gradient, (size, size, x.shape[-1], -1))


def extract_patches(x: Tensor, size: int, stride: int) -> Tensor:
    """Concatenates the `size` x `size` inputs of each "same"-padded output along the channels."""
    lengths = x.shape[1:3]
    spans = [(length - 1) // stride * stride + 1 for length in lengths]
    paddings = [max(span - 1 + size - n, 0) for span, n in zip(spans, lengths, strict=True)]
    x = ops.pad(x, [(0, 0), *[(n // 2, n - n // 2) for n in paddings], (0, 0)])
    rows, columns = ([slice(i, i + span, stride) for i in range(size)] for span in spans)
    return ops.concatenate([x[:, i, j] for i in rows for j in columns], axis=-1)


def _has_few_outputs(in_channels: int, out_channels: int) -> bool:
    return out_channels <= 8 and in_channels >= 4 * out_channels


def _convolve_by_shifting_outputs(x: Tensor, kernel: Tensor) -> Tensor:
    """Multiplies by every tap first and sums shifted products, which is cheaper for few outputs."""
    size, _, in_channels, out_channels = kernel.shape
    _, height, width, _ = x.shape
    padding = (size // 2,) * 2
    y = ops.matmul(x, ops.reshape(ops.transpose(kernel, (2, 0, 1, 3)), (in_channels, -1)))
    y = ops.reshape(y, (-1, height, width, size, size * out_channels))
    y = ops.pad(y, [(0, 0), padding, padding, (0, 0), (0, 0)])
    y = sum((y[:, i : i + height, :, i] for i in range(1, size)), y[:, :height, :, 0])
    return sum(
        y[:, :, j : j + width, j * out_channels : (j + 1) * out_channels] for j in range(size)
    )
