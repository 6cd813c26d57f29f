"""The layers of the energy network.

A chain evaluates the network many times with the same weights, so a layer has no `call`:
`prepare_forward` computes all that depends only on weights, and returns a function of features.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import keras
from keras import ops
from numpy.random import Generator

from kzoo.core.backend import Tensor
from kzoo.core.noise import Noise
from kzoo.layers.convolution import prepare_convolution
from kzoo.models.ebm.config import NORM_GROUPS, RecoveryEBMConfig
from kzoo.models.ebm.spectral import Linear, SingularVectors
from kzoo.ops.image import average_pool

ACTIVATIONS = {"relu": ops.relu, "swish": ops.silu, "leaky_relu": lambda x: ops.leaky_relu(x, 0.2)}
RESIDUAL_INIT_SCALE = 1e-10
"""The variance scale of a residual branch's last kernel, so that a block starts as its shortcut."""

LayerFunction = Callable[[Tensor, Tensor, Noise | None], Tensor]
"""Maps features, one-hot levels `(batch, T)` and dropout noise to features."""


@dataclasses.dataclass(frozen=True)
class LayerContext:
    """The arguments common to all layers while one forward function is prepared.

    Attributes:
        constant_weights: Whether gradients are taken only with respect to the input.
        dtype: The dtype of the features. Normalization and the final sum use float32.
    """

    singular_vectors: SingularVectors
    batch_size: int
    constant_weights: bool
    dtype: str

    def cast(self, x: Tensor) -> Tensor:
        return ops.cast(x, self.dtype)

    def apply_dense(self, layer: Linear, x: Tensor) -> Tensor:
        """Applies the dense `layer` to `x` in float32."""
        kernel, bias = layer.compute_weights(self.singular_vectors)
        return ops.matmul(x, kernel) + bias

    def prepare_linear(
        self, layer: Linear, size: tuple[int, int], stride: int = 1, pool: bool = False
    ) -> Callable[[Tensor], Tensor]:
        """Prepares a convolution, or a dense layer over channels, for feature maps of `size`."""
        kernel, bias = map(self.cast, layer.compute_weights(self.singular_vectors))
        if len(kernel.shape) == 2:
            return lambda x: ops.matmul(x, kernel) + bias
        shape = self.batch_size, *size
        convolve = prepare_convolution(
            kernel, shape, stride=stride, pool=pool, constant=self.constant_weights
        )
        return lambda x: convolve(x) + bias


class Norm(keras.layers.Layer):
    """Group, instance or batch normalization with the input's statistics, or the identity."""

    def __init__(self, name: str, mode: str, width: int) -> None:
        super().__init__(name=name)
        self.mode = mode
        if mode != "none":
            self.gamma = self.add_weight((width,), "ones", name="gamma", autocast=False)
            self.beta = self.add_weight((width,), "zeros", name="beta", autocast=False)
        self.built = True

    def apply(self, x: Tensor) -> Tensor:
        if self.mode == "none":
            return x
        _, height, width, channels = x.shape
        groups, epsilon = (NORM_GROUPS, 1e-6) if self.mode == "group" else (channels, 1e-3)
        axes = (0, 1, 3) if self.mode == "batch" else (1, 3)
        z = ops.reshape(ops.cast(x, "float32"), (-1, height * width, groups, channels // groups))
        z = z - ops.mean(z, axes, keepdims=True)
        z = z * ops.rsqrt(ops.mean(z * z, axes, keepdims=True) + epsilon)
        z = ops.reshape(z, (-1, height, width, channels)) * self.gamma.value + self.beta.value
        return ops.cast(z, x.dtype)


class Block(keras.layers.Layer):
    """A residual block of two convolutions, with the level embedding added between them."""

    def __init__(
        self, name: str, config: RecoveryEBMConfig, input_width: int, width: int, rng: Generator
    ) -> None:
        super().__init__(name=name)
        self.config = config
        make_linear = functools.partial(Linear, rng=rng, spectral_norm=config.spectral_norm)
        with keras.name_scope(name):
            self.norm1 = Norm("norm1", config.normalization, input_width)
            self.conv1 = make_linear("conv1", (3, 3, input_width, width))
            self.time = make_linear("time", (4 * config.width, width))
            self.norm2 = Norm("norm2", config.normalization, width)
            options: dict = {"variance": RESIDUAL_INIT_SCALE, "gain": config.residual_scale}
            self.conv2 = make_linear("conv2", (3, 3, width, width), capped=True, **options)
            window = (3, 3) if config.shortcut == "convolution" else ()
            self.shortcut = None
            if input_width != width:
                self.shortcut = make_linear("shortcut", (*window, input_width, width))
        self.built = True

    def prepare_forward(
        self, context: LayerContext, size: tuple[int, int], embeddings: Tensor, pool: bool
    ) -> LayerFunction:
        """Prepares the block for level `embeddings` `(T, 4C)`. `pool` adds 2x2 average pooling."""
        activate, dropout_rate = ACTIVATIONS[self.config.activation], self.config.dropout
        conv1 = context.prepare_linear(self.conv1, size)
        conv2 = context.prepare_linear(self.conv2, size, pool=pool)
        shortcut = None if self.shortcut is None else context.prepare_linear(self.shortcut, size)
        offsets = context.apply_dense(self.time, embeddings)

        def apply_block(x: Tensor, levels: Tensor, noise: Noise | None) -> Tensor:
            offset = context.cast(ops.matmul(levels, offsets))[:, None, None]
            hidden = conv1(activate(self.norm1.apply(x))) + offset
            hidden = activate(self.norm2.apply(hidden))
            if dropout_rate and noise is not None:
                hidden = noise.dropout(self.conv2.kernel.path, hidden, dropout_rate)
            x = x if shortcut is None else shortcut(x)
            return (average_pool(x) if pool else x) + conv2(hidden)

        return apply_block


class Attention(keras.layers.Layer):
    """Residual single-head self-attention over all pixels."""

    def __init__(self, index: int, config: RecoveryEBMConfig, width: int, rng: Generator) -> None:
        super().__init__(name=f"attn{index}")
        with keras.name_scope(self.name):
            self.norm = Norm("norm", config.normalization, width)
            self.q, self.k, self.v = (Linear(name, (width, width), rng) for name in "qkv")
            self.out = Linear("out", (width, width), rng, variance=RESIDUAL_INIT_SCALE)
        self.built = True

    def prepare_forward(self, context: LayerContext, size: tuple[int, int]) -> LayerFunction:
        q, k, v, out = (context.prepare_linear(x, size) for x in (self.q, self.k, self.v, self.out))

        def apply_attention(x: Tensor, levels: Tensor, noise: Noise | None) -> Tensor:
            width = x.shape[-1]
            z = ops.reshape(self.norm.apply(x), (-1, math.prod(size), width))
            logits = ops.cast(ops.matmul(q(z), ops.transpose(k(z), (0, 2, 1))), "float32")
            weights = context.cast(ops.softmax(logits / math.sqrt(width)))
            return x + ops.reshape(out(ops.matmul(weights, v(z))), (-1, *size, width))

        return apply_attention
