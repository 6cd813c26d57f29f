"""The channel encoder and the plane decoder (the paper's sections 3.1 and 3.2)."""

import itertools
import math
from collections.abc import Callable, Sequence

import keras
from keras import ops
from numpy.random import Generator

from kzoo.core.backend import Tensor
from kzoo.core.compilation import share_layer_trace
from kzoo.core.noise import Noise
from kzoo.core.state import add_weight
from kzoo.core.tensors import prevent_recomputation
from kzoo.layers.convolution import prepare_convolution
from kzoo.models.axial.attention import COLUMN_AXIS, ROW_AXIS, KVCache, make_axial_attention
from kzoo.models.axial.config import AxialTransformerConfig
from kzoo.models.axial.layers import Block, LayerNorm, Linear

# The (axis, causal) of successive blocks in each stack.
_ENCODER_PATTERN = (ROW_AXIS, False), (COLUMN_AXIS, False)
_OUTER_PATTERN = (ROW_AXIS, False), (COLUMN_AXIS, True)
_INNER_PATTERN = ((ROW_AXIS, True),)


class _PositionalLayer(keras.layers.Layer):
    """A layer with learned row and column position embeddings."""

    def __init__(self, name: str, config: AxialTransformerConfig, rng: Generator) -> None:
        super().__init__(name=name)
        self.config = config
        self.rows = self.add_embedding("rows", config.plane_shape[0], rng)
        self.columns = self.add_embedding("columns", config.plane_shape[1], rng)
        self.built = True

    def add_embedding(self, name: str, count: int, rng: Generator) -> keras.Variable:
        width = self.config.width
        std = self.config.embedding_init_scale / math.sqrt(width)
        return add_weight(self, name, std * rng.standard_normal((count, width), "float32"))

    def embed_positions(self) -> Tensor:
        """Returns the `(rows, columns, D)` position embeddings."""
        return self.rows.value[:, None] + self.columns.value

    def create_blocks(self, name: str, count: int, rng: Generator, dtype: str) -> list[Block]:
        return [Block(f"{name}{index}", self.config, rng, dtype) for index in range(count)]


def _apply_blocks(
    blocks: Sequence[Block], x: Tensor, pattern: Sequence[tuple[int, bool]], noise: Noise | None
) -> Tensor:
    """Applies `blocks` to `(batch, height, width, D)`, cycling through `pattern`."""
    size, width = tuple(x.shape[1:3]), x.shape[3]

    def prepare_block(block: Block, axis: int, causal: bool) -> Callable[..., Tensor]:
        attend = make_axial_attention(axis, size, causal)
        return share_layer_trace(
            block, lambda x, names: prevent_recomputation(block.apply(x, attend, noise, names))
        )

    functions = [prepare_block(block, *kind) for block, kind in zip(blocks, pattern, strict=False)]
    x = prevent_recomputation(ops.reshape(x, (-1, width)))
    for block, apply_block in zip(blocks, itertools.cycle(functions)):
        x = apply_block(block, x, block.get_dropout_names())
    return ops.reshape(x, (-1, *size, width))


class ChannelEncoder(_PositionalLayer):
    """Encodes the channels that precede the predicted channel of each image."""

    def __init__(self, config: AxialTransformerConfig, rng: Generator, dtype: str) -> None:
        super().__init__("encoder", config, rng)
        self.conv = Linear("encoder_conv", (3, 3, 2 * config.image_channels, config.width), rng)
        self.blocks = self.create_blocks("encoder", config.encoder_blocks, rng, dtype)

    def compute_context(
        self, images: Tensor, channel: Tensor, condition: Tensor | None, noise: Noise | None = None
    ) -> Tensor:
        """Returns z, `(batch, height, width, D)`, for each image's `channel`, `(batch,)`."""
        batch_size, height, width, channel_count = images.shape
        index, channel = ops.arange(channel_count, dtype="int32"), channel[:, None, None, None]
        earlier = ops.where(index < channel, ops.cast(images, "float32") / 255, 0.0)
        one_hot = ops.cast(index == channel, "float32") + ops.zeros_like(earlier)
        convolve = prepare_convolution(self.conv.kernel.value, (batch_size, height, width))
        x = convolve(ops.concatenate([earlier, one_hot], -1)) + self.conv.bias.value
        x = x + self.embed_positions()
        x = x if condition is None else x + condition
        return _apply_blocks(self.blocks, x, _ENCODER_PATTERN, noise)


class PlaneDecoder(_PositionalLayer):
    """Predicts each value of a plane from the rows above, the values to its left and a context."""

    def __init__(self, config: AxialTransformerConfig, rng: Generator, dtype: str) -> None:
        super().__init__("decoder", config, rng)
        self.activation_dtype = dtype
        self.values = self.add_embedding("values", config.num_values, rng)
        self.outer = self.create_blocks("outer", config.outer_blocks, rng, dtype)
        self.inner = self.create_blocks("inner", config.inner_blocks, rng, dtype)
        self.norm = LayerNorm("final_norm", config.width)
        self.head = Linear("head", (config.width, config.num_values), rng, config.logits_init_scale)

    def embed_values(self, values: Tensor) -> Tensor:
        return ops.take(self.values.value, values, axis=0)

    def compute_logits(
        self, plane: Tensor, context: Tensor | None, noise: Noise | None = None
    ) -> Tensor:
        """Maps `(batch, rows, columns)` integers to `(batch, rows, columns, K)` logits."""
        e = self.embed_values(plane)
        p = self.embed_positions() if context is None else self.embed_positions() + context
        x = p + ops.pad(e, [(0, 0), (0, 0), (1, 0), (0, 0)])[:, :, :-1]  # shift right
        if plane.shape[1] > 1:  # the outer stack skips the last row, on which no output depends
            u = _apply_blocks(self.outer, (e + p)[:, :-1], _OUTER_PATTERN, noise)
            x = x + ops.pad(u, [(0, 0), (1, 0), (0, 0), (0, 0)])  # shift down
        return self._apply_head(_apply_blocks(self.inner, x, _INNER_PATTERN, noise))

    def _apply_head(self, x: Tensor) -> Tensor:
        return ops.cast(self.head.apply(self.norm.apply(x), self.activation_dtype), "float32")

    # The incremental form of `compute_logits`, for sampling.

    def decode_row(
        self, values: Tensor, p: Tensor, buffers: list[Tensor], row: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Applies the outer stack to a complete row `values`, `(batch, columns)`.

        Returns:
            u for the next row, `(batch, columns, D)`, and the column blocks' cache buffers.
        """
        x = ops.reshape(self.embed_values(values) + p, (-1, self.config.width))
        cache = KVCache(buffers, row)
        attend_row = make_axial_attention(ROW_AXIS, (1, values.shape[1]), causal=False)
        for block, attend in zip(self.outer, itertools.cycle([attend_row, cache.attend])):
            x = block.apply(x, attend)
        return ops.reshape(x, (*values.shape, -1)), cache.updated_buffers

    def decode_position(
        self, x: Tensor, buffers: list[Tensor], column: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Applies the inner stack to `x`, `(batch, D)`. Returns logits and the cache buffers."""
        cache = KVCache(buffers, column)
        for block in self.inner:
            x = block.apply(x, cache.attend)
        return self._apply_head(x), cache.updated_buffers
