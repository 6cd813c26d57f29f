"""Autoregressive sampling, with the keys and values of earlier positions cached."""

import itertools
import math

import numpy as np
from keras import Model, ops
from tqdm.auto import tqdm

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.inference import predict_in_batches, select_batch_size
from kzoo.core.noise import Noise, make_seed_key
from kzoo.models.axial.attention import KVCache
from kzoo.models.axial.config import AxialTransformerConfig

UNKNOWN = -1
"""Marks the values to sample in a partially known image."""


def sample_unknown(
    model: Model,
    prompts: np.ndarray,
    temperatures: np.ndarray,
    seed: int,
    condition: np.ndarray | None = None,
    gumbel: np.ndarray | None = None,
    progress: bool = True,
) -> np.ndarray:
    """Returns int32 `prompts` as uint8 images, with each `UNKNOWN` value sampled.

    A Python loop runs over rows, and a compiled loop over columns. `temperatures` has one value per
    image. `AxialTransformer.complete` describes the later arguments.
    """
    config: AxialTransformerConfig = model.config
    count, height, width, channel_count = prompts.shape
    functions = _embed_rows, _sample_gumbel, _sample_row, _advance_row
    compiled = map(model.compiled_functions(averaged=True), functions)
    embed_rows, sample_gumbel, sample_row, advance_row = compiled
    # Each value reads all the inner weights, so the batch is as large as memory allows.
    floats = math.prod(config.plane_shape) * config.width * (2 * config.outer_blocks + 8)
    batch_size = select_batch_size(count, min(model.examples_that_fit(4 * floats), 256))
    rows = list(itertools.product(range(channel_count), range(height)))
    total = math.ceil(count / batch_size) * len(rows)
    bar = tqdm(total=total, desc="sampling", unit="row", leave=False, delay=3, disable=not progress)

    def get_gumbel(batch: np.ndarray, channel: int, row: int) -> Tensor:
        if gumbel is not None:
            return ops.array(gumbel[batch, row, :, channel], "float32")
        inputs = make_seed_key(seed), batch, channel * height + row
        return sample_gumbel(*(ops.array(x, "int32") for x in inputs))

    def sample_batch(batch: np.ndarray) -> np.ndarray:
        images, temperature = prompts[batch], ops.array(temperatures[batch], "float32")
        batch_condition = None if condition is None else ops.array(condition[batch], "float32")
        for plane in itertools.batched(rows, config.plane_shape[0], strict=True):
            channel = plane[0][0]
            if not config.stacked and (images[..., channel] != UNKNOWN).all():
                bar.update(height)
                continue
            # Without a condition, the first plane's context is the same for every image.
            is_shared = condition is None and channel == 0
            inputs = ops.array(images[:1] if is_shared else images)
            p = embed_rows(inputs, ops.array(channel, "int32"), batch_condition)
            u = ops.zeros((batch_size, width, config.width))
            block_count = config.outer_blocks // 2
            buffers = KVCache.create_buffers(config, block_count, len(plane), batch_size * width)
            for index, (c, r) in enumerate(plane):
                values = ops.array(images[:, r, :, c])
                if (images[:, r, :, c] == UNKNOWN).any():
                    values = sample_row(values, u, p[index], get_gumbel(batch, c, r), temperature)
                    images[:, r, :, c] = ops.convert_to_numpy(values)
                if index + 1 < len(plane):
                    u, buffers = advance_row(values, p[index], buffers, ops.array(index, "int32"))
                bar.update()
        return images.astype("uint8")

    with bar:
        return predict_in_batches(sample_batch, count, batch_size)


def _embed_rows(
    model: Model, images: Tensor, channel: Tensor, condition: Tensor | None
) -> list[Tensor]:
    """Returns p, a plane's position embeddings plus context, as `(batch, columns, D)` per row."""
    context = model.compute_context(images, ops.broadcast_to(channel, images.shape[:1]), condition)
    positions = model.decoder.embed_positions()[None]
    return ops.unstack(positions if context is None else positions + context, axis=1)


def _sample_gumbel(model: Model, key: Tensor, indices: Tensor, row: Tensor) -> Tensor:
    shape = model.config.image_shape[1], model.config.num_values
    return -ops.log(-ops.log(Noise.of(key, indices).fold(row).uniform("gumbel", shape)))


def _sample_row(
    model: Model, values: Tensor, u: Tensor, p: Tensor, gumbel: Tensor, temperatures: Tensor
) -> Tensor:
    """Samples each `UNKNOWN` of a row `(batch, columns)` as argmax(logits + temperature·gumbel)."""
    batch_size, column_count, width = u.shape
    inputs, scaled_gumbel = u + p, temperatures[:, None, None] * gumbel

    def sample_column(column: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        values, previous_embedding, *buffers = state
        x = previous_embedding + ops.take(inputs, column, axis=1)
        logits, buffers = model.decoder.decode_position(x, buffers, column)
        sampled = ops.argmax(logits + ops.take(scaled_gumbel, column, axis=1), axis=-1)
        known = ops.take(values, column, axis=1)
        value = ops.where(known == UNKNOWN, ops.cast(sampled, "int32"), known)
        values = ops.slice_update(values, [0, column], value[:, None])
        return values, model.decoder.embed_values(value), *buffers

    config = model.config
    buffers = KVCache.create_buffers(config, config.inner_blocks, column_count, batch_size)
    state = values, ops.zeros((batch_size, width)), *buffers
    return backend.fori_loop(0, column_count, sample_column, state)[0]


def _advance_row(model: Model, *args: Tensor) -> tuple[Tensor, list[Tensor]]:
    return model.decoder.decode_row(*args)
