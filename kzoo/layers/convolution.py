"""The convolution that all families use, prepared once per kernel value.

A fixed rule selects the algorithm from the backend, device, dtype and shapes, so runs are
reproducible.
"""

from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.ops.convolution import Convolution, ConvolutionSpec, prepare_builtin_convolution
from kzoo.ops.cpu.convolution import prepare_cpu_convolution


def prepare_convolution(
    kernel: Tensor,
    pixels: tuple[int, int, int],
    *,
    stride: int = 1,
    dilation: int = 1,
    pool: bool = False,
    upsample: bool = False,
    constant: bool = False,
    forward_only: bool = False,
) -> Convolution:
    """Returns a function that convolves channels-last images with `kernel`, with "same" padding.

    Call this outside a loop and the result inside it, so that the kernel is transformed once. Use
    at most one of `stride`, `dilation`, `pool` and `upsample`.

    Args:
        kernel: `(size, size, in, out)`, with an odd `size`.
        pixels: The `(batch, height, width)` of the inputs, used to select the algorithm.
        stride: The distance between the input positions of adjacent outputs.
        dilation: The distance between the input positions of adjacent kernel taps.
        pool: Whether 2x2 average pooling follows. Requires an even height and width.
        upsample: Whether 2x nearest-neighbor upsampling precedes the convolution.
        constant: Whether the gradient for `kernel` is omitted.
        forward_only: Whether no gradient is needed, for `kernel` or for the inputs.
    """
    if pool and (stride != 1 or pixels[1] % 2 or pixels[2] % 2):
        raise ValueError(
            "`pool=True` requires `stride=1` and an even height and width. "
            f"Received: stride={stride}, pixels={pixels}."
        )
    if constant:
        kernel = ops.stop_gradient(kernel)
    spec = ConvolutionSpec(pixels, stride, dilation, pool, upsample, constant, forward_only)
    prepare = prepare_cpu_convolution if backend.is_cpu() else prepare_builtin_convolution
    return prepare(kernel, spec)
