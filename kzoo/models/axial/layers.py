"""The transformer block and its sublayers.

A layer has `apply` and no `call`. The eager sampler applies small layers many times, and the
overhead of Keras' `__call__` would exceed their arithmetic.
"""

import math
from collections.abc import Callable

import keras
import numpy as np
from keras import ops
from numpy.random import Generator

from kzoo.core.backend import Tensor
from kzoo.core.noise import Noise, hash_label
from kzoo.core.state import add_weight
from kzoo.layers.kernel import TRUNCATED_STD
from kzoo.models.axial.config import AxialTransformerConfig

AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps queries, keys and values, each `(positions, heads, head_size)`, to the same shape."""


class Linear(keras.layers.Layer):
    """A kernel of `shape` and a bias. The kernel's initial variance is `scale / fan_in`."""

    def __init__(self, name: str, shape: tuple[int, ...], rng: Generator, scale: float = 1) -> None:
        super().__init__(name=name)
        values = rng.standard_normal(math.prod(shape), "float32")
        rejected = np.flatnonzero(np.abs(values) > 2)
        while len(rejected):
            values[rejected] = rng.standard_normal(len(rejected), "float32")
            rejected = rejected[np.abs(values[rejected]) > 2]
        values *= math.sqrt(scale / math.prod(shape[:-1])) / TRUNCATED_STD
        self.kernel = add_weight(self, "kernel", values.reshape(shape))
        self.bias = add_weight(self, "bias", np.zeros(shape[-1], "float32"))
        self.built = True

    def apply(self, x: Tensor, dtype: str) -> Tensor:
        """Returns the affine map of `x`, computed in `dtype`."""
        x, kernel, bias = (ops.cast(y, dtype) for y in (x, self.kernel.value, self.bias.value))
        return ops.matmul(x, kernel) + bias


class LayerNorm(keras.layers.Layer):
    def __init__(self, name: str, width: int) -> None:
        super().__init__(name=name)
        self.gain = add_weight(self, "gain", np.ones(width, "float32"))
        self.offset = add_weight(self, "offset", np.zeros(width, "float32"))
        self.built = True

    def apply(self, x: Tensor) -> Tensor:
        return ops.layer_normalization(x, self.gain.value, self.offset.value, -1, 1e-5)


class Block(keras.layers.Layer):
    """A pre-norm transformer block: residual attention, then a residual two-layer MLP."""

    def __init__(
        self, name: str, config: AxialTransformerConfig, rng: Generator, dtype: str
    ) -> None:
        super().__init__(name=name)
        self.config, self.activation_dtype = config, dtype
        width, hidden = config.width, config.width * config.hidden_factor
        output_scale = config.residual_init_scale
        with keras.name_scope(name):
            self.attention_norm = LayerNorm("attention_norm", width)
            self.query = Linear("query", (width, width), rng)
            self.key = Linear("key", (width, width), rng)
            self.value = Linear("value", (width, width), rng)
            self.attention_out = Linear("attention_out", (width, width), rng, output_scale)
            self.mlp_norm = LayerNorm("mlp_norm", width)
            self.mlp_in = Linear("mlp_in", (width, hidden), rng)
            self.mlp_out = Linear("mlp_out", (hidden, width), rng, output_scale)
        self.built = True

    def get_dropout_names(self) -> Tensor:
        """Returns the hashed noise names of the two branches, as an argument of a shared trace."""
        return ops.array([hash_label(f"{self.name}/{x}") for x in ("attention", "mlp")], "int32")

    def apply(
        self, x: Tensor, attend: AttentionFunction, noise: Noise | None = None, names: Tensor = None
    ) -> Tensor:
        """Maps `(positions, D)` float32 to the same. Both branches compute in `activation_dtype`.

        Passing `noise` and `names`, a result of `get_dropout_names`, enables dropout.
        """
        dtype = self.activation_dtype

        def add_branch(x: Tensor, y: Tensor, index: int) -> Tensor:
            y = ops.cast(y, "float32")
            return x + (y if noise is None else noise.dropout(names[index], y, self.config.dropout))

        y = ops.cast(self.attention_norm.apply(x), dtype)
        q, k, v = (
            ops.reshape(layer.apply(y, dtype), (x.shape[0], self.config.num_heads, -1))
            for layer in (self.query, self.key, self.value)
        )
        x = add_branch(x, self.attention_out.apply(ops.reshape(attend(q, k, v), x.shape), dtype), 0)
        hidden = self.mlp_in.apply(self.mlp_norm.apply(x), dtype)
        hidden = hidden * ops.sigmoid(1.702 * hidden)  # approximate GELU
        return add_branch(x, self.mlp_out.apply(hidden, dtype), 1)
