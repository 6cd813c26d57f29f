"""Attention along one image axis: for all positions in parallel, or incrementally with a cache."""

import math

from keras import ops

from kzoo.core.backend import Tensor
from kzoo.models.axial.config import AxialTransformerConfig
from kzoo.models.axial.layers import AttentionFunction

COLUMN_AXIS, ROW_AXIS = 0, 1
_MASK_VALUE = -1e9


def make_axial_attention(axis: int, size: tuple[int, ...], causal: bool) -> AttentionFunction:
    """Returns attention within each column or row, for feature maps of `size` (height, width)."""
    length, stride = size[axis], size[1] if axis == COLUMN_AXIS else 1

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if length == 1:
            return v
        _, heads, head_size = shape = q.shape
        # Column attention treats the columns as more heads, so no axis moves.
        q, k, v = (ops.reshape(x, (-1, length, stride * heads, head_size)) for x in (q, k, v))
        y = ops.dot_product_attention(q, k, v, is_causal=causal, flash_attention=False)
        return ops.reshape(y, shape)

    return attend


class KVCache:
    """The keys and values of earlier positions, for one decoding step of a stack of causal blocks.

    Each block calls `attend` once, in order, with the features of every sequence at `position`.

    Attributes:
        updated_buffers: The buffers with `position` written: alternating keys and values, each
            `(length, sequences, heads, head_size)`.
    """

    def __init__(self, buffers: list[Tensor], position: Tensor) -> None:
        self._buffers, self._position = iter(buffers), position
        self.updated_buffers: list[Tensor] = []

    @staticmethod
    def create_buffers(
        config: AxialTransformerConfig, block_count: int, length: int, sequence_count: int
    ) -> list[Tensor]:
        shape = length, sequence_count, config.num_heads, config.width // config.num_heads
        return [ops.zeros(shape)] * (2 * block_count)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (ops.cast(x, "float32") for x in (q, k, v))
        start = [self._position, 0, 0, 0]
        keys, values = (ops.slice_update(next(self._buffers), start, x[None]) for x in (k, v))
        self.updated_buffers += [keys, values]
        if (length := keys.shape[0]) == 1:
            return v
        scores = ops.sum(q * keys, axis=-1, keepdims=True) / math.sqrt(q.shape[-1])
        mask = ops.arange(length, dtype="int32")[:, None, None, None] <= self._position
        return ops.sum(ops.softmax(ops.where(mask, scores, _MASK_VALUE), axis=0) * values, axis=0)
