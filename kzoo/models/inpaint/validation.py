"""Validating the inputs that `ZoomToInpaint` takes."""

from typing import Any

import numpy as np
from keras import ops

from kzoo.core.errors import ConfigError, DataError
from kzoo.core.pixels import reject_binary_images
from kzoo.models.inpaint.config import ZoomToInpaintConfig
from kzoo.models.inpaint.foreground import is_label_mask


def to_numpy(value: Any) -> np.ndarray:
    return ops.convert_to_numpy(value) if ops.is_tensor(value) else np.asarray(value)


def validate_images(images: Any, size_multiple: int) -> np.ndarray:
    """Returns `images` as an array, if it is an RGB batch in the range of its dtype."""
    images = to_numpy(images)
    is_rgb_batch = images.ndim == 4 and images.size and images.shape[3] == 3
    if not is_rgb_batch or any(length % size_multiple for length in images.shape[1:3]):
        raise DataError(
            "The images must have shape (batch, height, width, 3), with a height and width that "
            f"are multiples of {size_multiple}. Received: shape={images.shape}."
        )
    if not (images.min() >= 0 and images.max() <= (255 if images.dtype.kind in "iu" else 1)):
        raise DataError(
            "The images must contain integers from 0 to 255, or floats from 0 to 1. "
            f"Received: {images.dtype} values from {images.min():g} to {images.max():g}."
        )
    return images


def validate_call_inputs(inputs: Any, size_multiple: int) -> None:
    """Raises `DataError` unless `inputs` is the `(images, masks)` that `call` takes."""
    if not isinstance(inputs, list | tuple) or len(inputs) != 2:
        raise DataError(
            "ZoomToInpaint takes a pair (images, masks). For one image, use `inpaint`. "
            f"Received: {type(inputs).__name__}."
        )
    images = validate_images(inputs[0], size_multiple)
    reject_binary_images(images)
    validate_masks(inputs[1], images.shape[:3], "masks", allow_soft=True)


def validate_masks(masks: Any, shape: tuple[int, ...], name: str, allow_soft: bool) -> None:
    """Raises `DataError` unless `masks` has labels on 0, or if `allow_soft`, values from 0 to 1."""
    masks = to_numpy(masks)
    if masks.shape not in (shape, (*shape, 1)):
        raise DataError(f"`{name}` must be masks of shape {shape}. Received: shape={masks.shape}.")
    if not _has_mask_values(masks.reshape(shape), allow_soft):
        raise DataError(
            f"`{name}` must be masks that are 0 at known pixels, and 1 or a label elsewhere. "
            f"Received: other values, from {float(masks.min()):g} to {float(masks.max()):g}."
        )


def _has_mask_values(masks: np.ndarray, allow_soft: bool) -> bool:
    minimum, maximum = float(masks.min()), float(masks.max())
    if not (minimum >= 0 and np.isfinite(maximum)):
        return False
    if (allow_soft and maximum <= 1) or ((masks == 0) | (masks == maximum)).all():
        return True
    return minimum == 0 and not (masks % 1).any() and all(map(is_label_mask, masks))


def validate_initial_model(model: Any, config: ZoomToInpaintConfig) -> None:
    """Raises `ConfigError` unless a model of `config` can load the weights of `model`."""
    if not isinstance(saved := getattr(model, "config", None), ZoomToInpaintConfig):
        raise ConfigError(
            f"`model.start_from` must name ZoomToInpaint models. Received: {type(model).__name__}."
        )
    for name in ("width", "depth", "sr_blocks", "sr_scale"):
        if getattr(config, name) != getattr(saved, name):
            raise ConfigError(
                f"`model.{name}` must be {getattr(saved, name)}, as in `model.start_from`. "
                f"Received: model.{name}={getattr(config, name)}."
            )
