"""Batched decoding of every scene and pose, for the GQN's inference methods."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.errors import ConfigError, DataError
from kzoo.core.inference import predict_in_batches
from kzoo.core.micro_batches import make_padded_batches
from kzoo.core.noise import Noise, make_seed_key
from kzoo.models.gqn.cameras import validate_viewpoints
from kzoo.models.gqn.episodes import normalize_pixels, quantize_pixels, validate_views
from kzoo.models.gqn.network import compute_kl

INFERENCE_BATCH_SIZE = 32

Output = Literal["image", "stages", "mean", "surprise"]
"""The uint8 image, that image after each step, the float32 image m, or the KL in nats."""


def decode_poses(
    model: Any, output: Output, code: Any, viewpoints: Any, seed: int | None, images: Any = None
) -> np.ndarray:
    """Computes `output` for each pose with the EMA weights, from the posterior if given `images`.

    A `seed` of None sets the latents to 0.
    """
    config, r = model.config, np.asarray(code, "float32")
    viewpoints = validate_viewpoints(viewpoints)
    scene_axes, pose_axes = r.shape[:-3], viewpoints.shape[:-1]
    if r.shape[-3:] != config.representation_shape or pose_axes[: len(scene_axes)] != scene_axes:
        raise DataError(
            f"`code` must have shape {config.representation_shape} and `viewpoints` (poses, 7), or "
            f"both a leading scene axis. Received: shapes {r.shape} and {viewpoints.shape}."
        )
    if seed is not None and seed < 0:
        raise ConfigError(f"`seed` must be non-negative. Received: seed={seed}.")
    r = r.reshape(-1, *config.representation_shape)
    indices = np.arange(math.prod(pose_axes), dtype="int32").reshape(len(r), -1)
    inputs = [viewpoints.reshape(len(r), -1, 7), indices]
    if images is not None:
        images = validate_views(images, config, len(pose_axes))
        validate_viewpoints(viewpoints, images.shape[:-3])
        inputs.append(images.reshape(len(r), -1, *config.image_shape))

    decode = model.compiled_functions(averaged=True)(_make_decoder(output, seed is None))
    key = ops.array(make_seed_key(seed or 0))
    # A batch is a block of scenes by poses, so that the terms of r are computed once per scene.
    pose_batches = make_padded_batches(indices.shape[1], INFERENCE_BATCH_SIZE)
    scene_batches = make_padded_batches(len(r), INFERENCE_BATCH_SIZE // len(pose_batches[0]))
    blocks = [np.ix_(scenes, poses) for scenes in scene_batches for poses in pose_batches]

    def decode_block(block_index: np.ndarray) -> np.ndarray:
        block = blocks[block_index.item()]
        tensors = (ops.array(x[block].reshape(-1, *x.shape[2:])) for x in inputs)
        values = ops.convert_to_numpy(decode(ops.array(r[block[0][:, 0]]), key, *tensors))[None]
        return quantize_pixels(values) if output in ("image", "stages") else values

    outputs = predict_in_batches(decode_block, len(blocks), 1, description="rendering")
    # The first occurrence of each index is the unpadded one.
    _, rows = np.unique([indices[block] for block in blocks], return_index=True)
    return outputs.reshape(-1, *outputs.shape[2:])[rows].reshape((*pose_axes, *outputs.shape[2:]))


@functools.cache  # compilation is cached by the identity of the returned function
def _make_decoder(output: Output, zero_latents: bool) -> Callable[..., Tensor]:
    def decode(
        model: Any, r: Tensor, key: Tensor, v: Tensor, indices: Tensor, x: Tensor = None
    ) -> Tensor:
        config, decoder = model.config, model.decoder
        noise = Noise.of(key, indices).normal("latents", config.noise_shape)
        x = None if x is None else normalize_pixels(x)
        read_step = decoder.read_image if output == "stages" else None
        result = decoder.apply(r, v, None if zero_latents else noise, x, read_step=read_step)
        if output == "surprise":
            return ops.sum(compute_kl(result, config.kl_reading), axis=1)
        return result.mean

    return decode
