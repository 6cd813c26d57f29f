"""Measuring the input activations of a network's kernels on calibration examples."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, ops, tree

from kzoo.core.backend import Tensor
from kzoo.core.errors import ConfigError, DataError
from kzoo.ops.keras_overrides import compile_network_pass, patch_attributes
from kzoo.pruning.kernels import Kernel, parse_einsum_axes


def take_examples(batches: Iterable[Any], example_count: int | None) -> Iterator[tuple[int, Any]]:
    """Yields `(batch_size, batch)` until the sizes total `example_count`. None yields them all."""
    total = 0
    for batch in batches:
        batch_size = len(tree.flatten(batch)[0])
        yield batch_size, batch
        total += batch_size
        if example_count and total >= example_count:
            return


def get_importance_shape(kernel: Kernel) -> tuple[int, ...]:
    """Returns the shape of the activation importance of `kernel`, which broadcasts against it."""
    shape, layer = kernel.variable.shape, kernel.layer
    if isinstance(layer, layers.EinsumDense):
        input_axes, kernel_axes, _ = parse_einsum_axes(layer)
        axes = [axis for axis, letter in enumerate(kernel_axes) if letter in input_axes]
    elif isinstance(layer, layers.Dense) or hasattr(layer, "kernel_size"):
        axes = [kernel.input_axis]
        if getattr(layer, "groups", 1) > 1:
            axes.append(len(shape) - 1)
    else:
        raise ConfigError(
            "sparsifier='safe+' supports only dense, einsum and convolution kernels. Add the layer "
            f"to `exclude`, or use sparsifier='safe'. Received: kernel {kernel.name}."
        )
    return tuple(size if axis in axes else 1 for axis, size in enumerate(shape))


def compute_activation_importance(
    network: keras.Layer, kernels: list[Kernel], batches: Iterable[Any], example_count: int | None
) -> list[np.ndarray]:
    """Returns Wanda's √P for each kernel: the root mean square of each of its input features."""

    def measure_batch(x: Any) -> list[Tensor]:
        records: list[list[Tensor]] = [[] for _ in kernels]  # one tensor for each layer call
        with contextlib.ExitStack() as stack:
            for kernel, record in zip(kernels, records, strict=True):
                call = functools.partial(_record_inputs, kernel, kernel.layer.call, record)
                stack.enter_context(patch_attributes(kernel.layer, call=call))
            network(x, training=False)
        return [
            sum(record) / len(record) if record else ops.ones(get_importance_shape(kernel))
            for kernel, record in zip(kernels, records, strict=True)
        ]

    compiled_measure = compile_network_pass(network, measure_batch)
    totals, measured_count = [np.zeros(())] * len(kernels), 0
    for batch_size, x in take_examples(batches, example_count):
        measured_count += batch_size
        means = map(ops.convert_to_numpy, compiled_measure(x))
        totals = [total + batch_size * mean for total, mean in zip(totals, means, strict=True)]
    if not measured_count:
        raise DataError("Measuring activations requires at least 1 example. Received: no examples.")
    return [np.sqrt(total / measured_count, dtype="float32") for total in totals]


def _record_inputs(
    kernel: Kernel, call: Any, record: list[Tensor], inputs: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    record.append(ops.reshape(_compute_mean_squares(kernel, inputs), get_importance_shape(kernel)))
    return call(inputs, *args, **kwargs)


def _compute_mean_squares(kernel: Kernel, x: Tensor) -> Tensor:
    layer, data_format = kernel.layer, getattr(kernel.layer, "data_format", "channels_last")
    if kernel.variable.name == "pointwise_kernel":
        options = layer.strides, layer.padding, data_format, layer.dilation_rate
        x = ops.depthwise_conv(x, layer.depthwise_kernel, *options)
    squares, rank = ops.square(ops.cast(x, "float32")), len(x.shape)
    if isinstance(layer, layers.EinsumDense):
        input_axes, kernel_axes, _ = parse_einsum_axes(layer)
        input_axes = input_axes.replace("...", "." * (rank - len(input_axes) + 3))
        feature_axes = [input_axes.index(letter) for letter in kernel_axes if letter in input_axes]
    else:
        feature_axes = [1 if data_format == "channels_first" else rank - 1]
    reduced_axes = [axis for axis in range(rank) if axis not in feature_axes]
    squares = ops.transpose(squares, reduced_axes + feature_axes)
    means = ops.mean(squares, axis=tuple(range(len(reduced_axes))))
    if (groups := getattr(layer, "groups", 1)) > 1:  # a filter reads only its group's channels
        means = ops.transpose(ops.reshape(means, (groups, -1)))
        means = ops.repeat(means, layer.filters // groups, 1)
    return means
