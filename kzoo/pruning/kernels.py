"""Finding the kernels of any network."""

import dataclasses
import fnmatch
import math
import re
from collections.abc import Iterator, Sequence

import keras
from keras import layers

from kzoo.core.config import make_unknown_name_error
from kzoo.core.ema import ExponentialMovingAverage
from kzoo.core.keras_internals import list_child_layers, list_direct_weights

type LayerPath = tuple[str, ...]

_TRANSPOSED_LAYERS = layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A weight tensor that can be pruned. `path` names its enclosing layers, outermost first."""

    layer: keras.Layer
    variable: keras.Variable
    path: LayerPath

    @property
    def name(self) -> str:
        return "/".join([*self.path, self.variable.name])

    @property
    def size(self) -> int:
        return math.prod(self.variable.shape)

    @property
    def input_axis(self) -> int:
        """The last of the kernel axes that the layer contracts."""
        if isinstance(self.layer, layers.EinsumDense):
            _, kernel_axes, output_axes = parse_einsum_axes(self.layer)
            contracted = (i for i, letter in enumerate(kernel_axes) if letter not in output_axes)
            return max(contracted, default=0)
        return len(self.variable.shape) - (1 if isinstance(self.layer, _TRANSPOSED_LAYERS) else 2)


def parse_einsum_axes(layer: layers.EinsumDense) -> list[str]:
    """Returns the subscripts of the input, the kernel and the output of `layer`."""
    return re.split(",|->", layer.equation.replace(" ", ""))


def walk_layers(network: keras.Layer) -> Iterator[tuple[LayerPath, keras.Layer]]:
    """Yields every layer once with its path, in forward order where `network` records one."""
    visited = set()

    def visit_layer(layer: keras.Layer, path: LayerPath) -> Iterator[tuple[LayerPath, keras.Layer]]:
        if id(layer) not in visited and not isinstance(layer, ExponentialMovingAverage):
            visited.add(id(layer))
            yield path, layer
            for child in list_child_layers(layer):
                yield from visit_layer(child, (*path, child.name))

    return visit_layer(network, ())


def find_kernels(network: keras.Layer) -> list[Kernel]:
    """Lists the weights of two or more axes whose name ends in `kernel`, including frozen ones."""
    kernels: dict[int, Kernel] = {}
    for path, layer in walk_layers(network):
        for variable in list_direct_weights(layer):
            if variable.name.endswith("kernel") and len(variable.shape) > 1:
                kernels.setdefault(id(variable), Kernel(layer, variable, path))
    return list(kernels.values())


def find_prunable_kernels(network: keras.Layer, exclude: Sequence[str]) -> list[Kernel]:
    """Lists the kernels that are neither frozen nor inside a layer that `exclude` matches."""
    names = {name for path, _ in walk_layers(network) for name in _get_subpaths(path)}
    excluded = set()
    for pattern in exclude:
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not matches:
            raise make_unknown_name_error("layer to exclude", pattern, names or [network.name])
        excluded.update(matches)
    trainable_ids = set(map(id, network.trainable_variables))
    return [
        kernel
        for kernel in find_kernels(network)
        if id(kernel.variable) in trainable_ids and not excluded & _get_subpaths(kernel.path)
    ]


def _get_subpaths(path: LayerPath) -> set[str]:
    """Returns every contiguous part of `path`, such as `a`, `b` and `a/b`."""
    return {"/".join(path[i:j]) for j in range(len(path) + 1) for i in range(j)}
