"""Validation of the Axial Transformer's inputs."""

import math
from typing import Any

import numpy as np
from keras import ops

from kzoo.core.errors import ConfigError, DataError
from kzoo.core.pixels import validate_image_shape
from kzoo.models.axial.config import AxialTransformerConfig


def to_numpy(x: Any) -> Any:
    return x if x is None or isinstance(x, np.ndarray) else ops.convert_to_numpy(x)


def validate_inputs(
    config: AxialTransformerConfig, images: Any, condition: Any = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns `images` and `condition` as rank-4 arrays, or raises `DataError`."""
    images, condition = to_numpy(images), to_numpy(condition)
    validate_image_shape(images, config.image_shape)
    if not len(images):
        raise DataError(f"`images` must not be empty. Received: shape={images.shape}.")
    low, high = images.min(), images.max()
    if images.dtype.kind not in "iub" or low < 0 or high >= config.num_values:
        raise DataError(
            f"Pixels must be integers from 0 to {config.num_values - 1}. "
            f"Received: dtype={images.dtype}, min={low:g}, max={high:g}."
        )
    images = images.reshape(-1, *config.image_shape)
    if condition is None:
        return images, None
    shapes = (len(images), config.width), (*images.shape[:3], config.width)
    if condition.shape not in shapes:
        raise DataError(
            f"`condition` must have shape {shapes[0]} or {shapes[1]}. "
            f"Received: shape={condition.shape}."
        )
    return images, condition[:, None, None] if condition.ndim == 2 else condition


def validate_completion(
    config: AxialTransformerConfig, rows: int, channels: int, temperature: float, seed: int
) -> None:
    """Raises `ConfigError` if an argument of `complete` is out of range."""
    height, _, channel_count = config.image_shape
    if channels < config.given_channels:
        raise ConfigError(
            f"The model does not predict its first {config.given_channels} channels: pass them to "
            f"`complete`. Received: channels={channels}."
        )
    for name, value, maximum in (("rows", rows, height), ("channels", channels, channel_count)):
        if not 0 <= value <= maximum:
            raise ConfigError(f"`{name}` must be from 0 to {maximum}. Received: {name}={value}.")
    for name, x in (("temperature", temperature), ("seed", seed)):
        if not 0 <= x < math.inf:
            raise ConfigError(f"`{name}` must be finite and non-negative. Received: {name}={x}.")
