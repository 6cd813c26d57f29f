"""Counting the zeros of a network."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.core import keras_internals
from kzoo.core.model import Model
from kzoo.pruning.kernels import find_kernels, walk_layers

_LORA_PREFIX = "lora_"


def sparsity_table(network: keras.Layer) -> list[dict[str, Any]]:
    """Computes the sparsity of each kernel of `network`, followed by a row named `total`.

    Zeros are counted in the kernel that the layer computes with and exports: with any LoRA update
    merged, and dequantized.

    Returns:
        Rows with `name`, `shape`, `entries`, `zeros` and `sparsity`. A kernel's row also says
        whether it is `prunable`, which a frozen, LoRA or quantized kernel is not. The `total` row
        has `model_entries`, `model_zeros` and `model_sparsity`, which cover all weights, and
        `not_prunable`, the names of the weights that pruning leaves dense.
    """
    kernel_ids = {id(kernel.variable) for kernel in find_kernels(network)}
    trainable_ids = set(map(id, network.trainable_variables))
    rows, not_prunable = list[dict[str, Any]](), list[str]()
    model_size = model_zeros = 0
    for name, variable, value in _read_weights(network):
        zero_count = value.size - int(np.count_nonzero(value))
        model_size += value.size
        model_zeros += zero_count
        is_prunable = id(variable) in kernel_ids and id(variable) in trainable_ids
        if id(variable) in kernel_ids:
            shape = "x".join(map(str, value.shape))
            rows.append(_make_row(name, shape, value.size, zero_count) | {"prunable": is_prunable})
        if not is_prunable:
            not_prunable.append(name)
    size, zero_count = (sum(row[key] for row in rows) for key in ("entries", "zeros"))
    total = _make_row("total", "", size, zero_count) | {
        "model_entries": model_size,
        "model_zeros": model_zeros,
        "model_sparsity": model_zeros / max(model_size, 1),
        "not_prunable": not_prunable,
    }
    return [*rows, total]


def _make_row(name: str, shape: str, size: int, zeros: int) -> dict[str, Any]:
    sparsity = zeros / max(size, 1)
    return {"name": name, "shape": shape, "entries": size, "zeros": zeros, "sparsity": sparsity}


def _read_weights(network: keras.Layer) -> Iterator[tuple[str, keras.Variable, np.ndarray]]:
    """Yields each weight that an export contains once, with its name and effective value."""
    visited = set()
    for path, layer in walk_layers(network):
        for variable in keras_internals.list_direct_weights(layer):
            is_training_state = isinstance(layer, Model) and not variable.trainable
            is_exported = not (is_training_state or variable.name.startswith(_LORA_PREFIX))
            if is_exported and id(variable) not in visited:
                visited.add(id(variable))
                value = ops.convert_to_numpy(_get_effective_value(layer, variable))
                yield "/".join([*path, variable.name]), variable, value


def _get_effective_value(layer: keras.Layer, variable: keras.Variable) -> Any:
    """Returns the value that `layer` computes with: dequantized, and with any LoRA update."""
    name = variable.name
    if not keras_internals.is_property_storage(layer, variable):
        return variable
    if isinstance(layer, keras.layers.TernaryDense) and layer.quantization_mode is None:
        return keras_internals.get_ternary_kernel(layer)
    if (value := keras_internals.dequantize_weight(layer)) is None:
        return getattr(layer, name, variable)
    if getattr(layer, "lora_enabled", False):
        factors = (getattr(layer, f"{_LORA_PREFIX}{name}_{x}") for x in "ab")
        value = value + layer.lora_alpha / layer.lora_rank * ops.matmul(*factors)
    return value
