"""The network f(y, t): a scaled, unnormalized log-density for each noise level."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.keras_internals import flatten_layers
from kzoo.core.noise import Noise
from kzoo.core.tensors import group_by_shape
from kzoo.models.ebm.config import RecoveryEBMConfig
from kzoo.models.ebm.diffusion import Energy
from kzoo.models.ebm.layers import ACTIVATIONS, Attention, Block, LayerContext, LayerFunction
from kzoo.models.ebm.spectral import Linear, SingularVectors, run_power_iteration
from kzoo.ops.image import average_pool


class Stage(keras.layers.Layer):
    """The blocks at one resolution, and the downsampling that follows them."""

    def __init__(self, index: int, config: RecoveryEBMConfig, rng: np.random.Generator) -> None:
        super().__init__(name=f"stage{index}")
        widths = [config.width * multiplier for multiplier in (1, *config.width_multipliers)]
        input_width, width = widths[index : index + 2]
        self.size = config.stage_sizes[index]
        is_last = index == len(config.width_multipliers) - 1
        self.downsampling = None if is_last else config.downsampling
        has_attention = config.attention and max(self.size) == 16
        attention_count = config.blocks_per_stage if has_attention else 0
        input_widths = enumerate([input_width] + [width] * (config.blocks_per_stage - 1))
        with keras.name_scope(self.name):
            self.blocks = [Block(f"block{j}", config, n, width, rng) for j, n in input_widths]
            self.attentions = [Attention(j, config, width, rng) for j in range(attention_count)]
            if self.downsampling == "convolution":
                self.down = Linear("down", (3, 3, width, width), rng, config.spectral_norm)
        self.built = True

    def prepare_forward(self, context: LayerContext, embeddings: Tensor) -> list[LayerFunction]:
        """Returns the stage's layer functions, in order of application."""
        is_even = self.size[0] % 2 == self.size[1] % 2 == 0
        fuse_pooling = self.downsampling == "average" and is_even and not self.attentions
        functions = []
        for j, block in enumerate(self.blocks):
            pool = fuse_pooling and block is self.blocks[-1]
            functions.append(block.prepare_forward(context, self.size, embeddings, pool))
            if self.attentions:
                functions.append(self.attentions[j].prepare_forward(context, self.size))
        if self.downsampling == "convolution":
            downsample = context.prepare_linear(self.down, self.size, stride=2)
            functions.append(lambda x, levels, noise: downsample(x))
        elif self.downsampling == "average" and not fuse_pooling:
            functions.append(lambda x, levels, noise: average_pool(x))
        return functions


class EnergyNetwork(keras.layers.Layer):
    """A residual network. f is its features, summed over pixels, dotted with a vector per level."""

    def __init__(self, config: RecoveryEBMConfig, rng: np.random.Generator, dtype: str) -> None:
        super().__init__(name="network", dtype=dtype)
        self.config = config
        width, spectral_norm = config.width, config.spectral_norm
        with keras.name_scope("time"):
            self.dense0 = Linear("dense0", (width, 4 * width), rng, spectral_norm)
            self.dense1 = Linear("dense1", (4 * width, 4 * width), rng, spectral_norm)
            self.head = Linear("head", (4 * width, width * config.width_multipliers[-1]), rng)
        self.conv_in = Linear("conv_in", (3, 3, config.image_channels, width), rng, spectral_norm)
        self.stages = [Stage(i, config, rng) for i in range(len(config.width_multipliers))]
        self.built = True

    def compute_singular_vectors(
        self, iterations: int | None = None, store: bool = False
    ) -> SingularVectors:
        """Runs power iteration from each kernel's stored u. With `store`, assigns the new u."""
        config, vectors = self.config, {}
        count = iterations or config.power_iterations or config.langevin_steps + 3
        layers = [x for x in flatten_layers(self) if isinstance(x, Linear) and x.spectral_norm]
        for group in group_by_shape(layers, lambda layer: layer.kernel.shape):
            kernels = ops.stop_gradient(ops.stack([layer.kernel.value for layer in group]))
            stored_us = ops.stack([layer.u.value for layer in group])
            us, vs = run_power_iteration(kernels, stored_us, count)
            for layer, u, v in zip(group, ops.unstack(us), ops.unstack(vs), strict=True):
                vectors[id(layer)] = u, v
                if store:
                    layer.u.assign(u)
        return vectors

    def prepare_energy(
        self, singular_vectors: SingularVectors, batch_size: int, constant_weights: bool
    ) -> Callable[[Tensor], Energy]:
        """Precomputes all that depends only on weights. Returns a function from `t` to f(·, t).

        Each call of f takes `batch_size` images. `LayerContext` describes `constant_weights`.
        """
        config, level_count = self.config, self.config.num_noise_levels
        context = LayerContext(singular_vectors, batch_size, constant_weights, self.compute_dtype)
        embeddings = ops.convert_to_tensor(embed_levels(level_count, config.width), "float32")
        for layer in (self.dense0, self.dense1):
            embeddings = ACTIVATIONS[config.activation](context.apply_dense(layer, embeddings))
        heads = context.apply_dense(self.head, embeddings)
        conv_in = context.prepare_linear(self.conv_in, config.stage_sizes[0])
        functions = [f for stage in self.stages for f in stage.prepare_forward(context, embeddings)]

        def bind_levels(t: Tensor) -> Energy:
            levels = ops.one_hot(t, level_count, dtype="float32")

            def compute_energy(y: Tensor, noise: Noise | None) -> Tensor:
                x = conv_in(context.cast(y))
                for apply_layer in functions:
                    x = apply_layer(x, levels, noise)
                x = ACTIVATIONS[config.final_activation](x)
                features = ops.sum(ops.cast(x, "float32"), axis=(1, 2))
                return ops.sum(features * ops.matmul(levels, heads), axis=-1)

            return compute_energy

        return bind_levels


def embed_levels(level_count: int, width: int) -> np.ndarray:
    """Returns the sinusoidal embedding of each level, `(level_count, width)`."""
    half = width // 2
    angles = np.outer(np.arange(level_count), 10000 ** (-np.arange(half) / (half - 1)))
    return np.hstack([np.sin(angles), np.cos(angles), np.zeros((level_count, width % 2))])
