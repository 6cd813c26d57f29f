"""The documented size limits, validated before any allocation."""

import math
from typing import Any

import psutil

from kzoo.core.errors import ConfigError

MAX_PARAMETERS = 2**31
MAX_IMAGE_VALUES = 2**26
MAX_SAMPLES = 1_000_000
MAX_SAMPLE_BYTES = 2**32


def validate_model_size(config: Any, weight_copies: int = 3) -> None:
    """Raises `ConfigError` if the model of `config` exceeds a limit or the host's memory.

    Args:
        weight_copies: The number of float32 copies of the weights in host memory.
    """
    if not hasattr(config, "estimate_parameter_count"):
        return
    count, memory = config.estimate_parameter_count(), psutil.virtual_memory().total
    if count and math.prod(config.image_shape) > MAX_IMAGE_VALUES:
        raise ConfigError(
            f"A model's images may have at most {MAX_IMAGE_VALUES:,} values. Received: "
            f"(height, width, channels) = {config.image_shape}."
        )
    if count > MAX_PARAMETERS:
        raise ConfigError(
            f"A model may have at most {MAX_PARAMETERS:,} parameters, and this one would have "
            f"about {count:.2g}. Reduce its width, depth or image size."
        )
    if (byte_count := 4 * weight_copies * count) > memory:
        raise ConfigError(
            f"A model of about {count:.2g} parameters needs {byte_count / 1e9:.0f} GB, and this "
            f"machine has {memory / 1e9:.0f} GB. Reduce its width or depth."
        )


def validate_sample_count(count: int, shape: tuple[int, ...]) -> None:
    """Raises `ConfigError` unless one call may return `count` uint8 samples of `shape`."""
    max_count = min(MAX_SAMPLES, MAX_SAMPLE_BYTES // math.prod(shape))
    if not 1 <= count <= max_count:
        raise ConfigError(
            f"`count` must be from 1 to {max_count:,}: one call returns at most {MAX_SAMPLES:,} "
            f"samples and {MAX_SAMPLE_BYTES // 2**30} GiB. Received: count={count}."
        )
