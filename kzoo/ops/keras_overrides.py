"""Running a network of built-in Keras layers with kzoo's CPU kernels, without modifying it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import layers, ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.compilation import compile_function
from kzoo.core.keras_internals import flatten_layers, supports_jit
from kzoo.core.state import get_values, substitute_variables
from kzoo.core.tensors import prevent_recomputation
from kzoo.ops.convolution import ConvolutionSpec
from kzoo.ops.cpu.banded import convolve_banded, suits_banded
from kzoo.ops.cpu.convolution import prepare_cpu_convolution, select_winograd_tile
from kzoo.ops.normalization import batch_norm

_MIN_WINOGRAD_CHANNELS = 128  # in large batches, narrower layers are memory-bound


@contextlib.contextmanager
def patch_attributes(target: Any, **attributes: Any) -> Iterator[None]:
    """Temporarily sets instance `attributes` on `target`, bypassing Keras' attribute tracking."""
    instance_dict = vars(target)
    previous = {name: instance_dict[name] for name in attributes if name in instance_dict}
    instance_dict.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del instance_dict[name]
        instance_dict.update(previous)


def supports_xla(network: keras.Layer) -> bool:
    """Returns whether tensorflow should use XLA, whose CPU convolutions take twice as long."""
    has_convolutions = any(hasattr(layer, "kernel_size") for layer in flatten_layers(network))
    return supports_jit(network) and not (has_convolutions and backend.is_cpu())


@contextlib.contextmanager
def use_cpu_kernels(network: keras.Layer, in_loop: bool = False) -> Iterator[None]:
    """On a CPU, patches the network's convolutions and batch norms to use the fastest kernels.

    Args:
        in_loop: Whether the network will be differentiated inside a compiled loop.
    """
    if not backend.is_cpu():
        yield
        return
    with contextlib.ExitStack() as stack:
        for layer in flatten_layers(network):
            if type(layer) is layers.Conv2D:
                convolve = functools.partial(_convolve, layer, in_loop)
                stack.enter_context(patch_attributes(layer, convolution_op=convolve))
            if type(layer) is layers.BatchNormalization and _is_supported_batch_norm(layer):
                normalize = functools.partial(_normalize, layer)
                stack.enter_context(patch_attributes(layer, call=normalize))
        yield


def compile_network_pass(
    network: keras.Layer, function: Callable[..., Any], eager: bool = False
) -> Callable[..., Any]:
    """Compiles a `function` that calls `network`. It reads the current weights and changes none."""

    def run_with_cpu_kernels(*args: Tensor) -> Any:
        with use_cpu_kernels(network):
            return function(*args)

    def run_eagerly(values: list[Tensor], *args: Tensor) -> Any:
        with substitute_variables(variables, values):
            return function(*args)

    def call(*args: Any) -> Any:
        tensors = keras.tree.map_structure(ops.convert_to_tensor, args, none_is_leaf=False)
        return (run_eagerly if eager else compiled)(get_values(variables), *tensors)

    variables = network.variables
    use_xla = supports_xla(network)
    compiled = compile_function(run_with_cpu_kernels, variables=variables, use_xla=use_xla)
    return call


def _convolve(layer: layers.Conv2D, in_loop: bool, x: Tensor, kernel: Any) -> Tensor:
    kernel, pixels = ops.convert_to_tensor(kernel), tuple(x.shape[:3])
    is_supported = (
        layer.kernel_size in ((1, 1), (3, 3), (5, 5))
        and layer.dilation_rate == (1, 1)
        and layer.strides[0] == layer.strides[1]
        and (layer.padding, layer.data_format, layer.groups) == ("same", "channels_last", 1)
        and None not in pixels
    )
    stride = layer.strides[0]
    is_wide = is_supported and stride == 1 and min(kernel.shape[2:]) >= _MIN_WINOGRAD_CHANNELS
    use_winograd = is_wide and select_winograd_tile(kernel.shape, kernel.dtype, pixels)
    if is_wide and suits_banded(kernel, pixels):
        return convolve_banded(x, kernel)
    if use_winograd or (is_supported and in_loop):
        convolve = prepare_cpu_convolution(kernel, ConvolutionSpec(pixels, stride))
    else:
        convolve = functools.partial(layers.Conv2D.convolution_op, layer, kernel=kernel)
    # For the kernel's gradient XLA transposes the input and output, and would recompute both.
    return prevent_recomputation(convolve(prevent_recomputation(x)))


def _is_supported_batch_norm(layer: layers.BatchNormalization) -> bool:
    is_standard = layer.axis in (-1, 3) and layer.scale and layer.center and layer.trainable
    return is_standard and not (layer.renorm or layer.synchronized)


def _normalize(
    layer: layers.BatchNormalization, inputs: Tensor, training: Any = None, mask: Any = None
) -> Tensor:
    if not training or mask is not None or len(inputs.shape) != 4 or None in inputs.shape:
        return layers.BatchNormalization.call(layer, inputs, training, mask)
    x, scale, offset = (ops.cast(v, "float32") for v in (inputs, layer.gamma, layer.beta))
    y, *statistics = batch_norm(x, scale, offset, layer.epsilon)
    for moving, value in zip((layer.moving_mean, layer.moving_variance), statistics, strict=True):
        moving.assign(layer.momentum * moving + (1 - layer.momentum) * value)
    return ops.cast(y, layer.compute_dtype)
