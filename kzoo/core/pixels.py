"""Converting and validating model inputs: integers from 0 to 255, or floats from -1 to 1."""

from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.errors import DataError


def to_signed_unit(images: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """Returns `(batch, *shape)` float32 in [-1, 1]. Grayscale images may lack the channel axis."""
    images = ops.convert_to_tensor(images)
    validate_image_shape(images, shape)
    is_integer = keras.backend.is_int_dtype(images.dtype)
    images = ops.reshape(ops.cast(images, "float32"), (-1, *shape))
    return images / 127.5 - 1 if is_integer else images


def to_uint8(images: np.ndarray) -> np.ndarray:
    """Clips floats to [-1, 1] and rounds them to 8 bits."""
    return np.rint(np.clip((images + 1) * 127.5, 0, 255)).astype("uint8")


def validate_images(images: Any, shape: tuple[int, int, int]) -> None:
    """Raises `DataError` unless `images` is a batch of `shape` with an unambiguous value range."""
    images = images if isinstance(images, np.ndarray) else ops.convert_to_numpy(images)
    validate_image_shape(images, shape)
    if not len(images):
        raise DataError("`images` must contain at least one image, but the array is empty.")
    low, high = images.min(), images.max()
    if np.issubdtype(images.dtype, np.integer):
        if low < 0 or high > 255:
            raise DataError(f"Integer pixels must be in [0, 255]. Received: range=[{low}, {high}].")
        reject_binary_images(images)
    elif not (low >= -1.001 and high <= 1.001) or low >= 0 < high:
        raise DataError(
            f"Float pixels must span [-1, 1]. Received: range=[{low:g}, {high:g}]. Pass uint8, "
            "or rescale: 2 * x - 1 from [0, 1], x / 127.5 - 1 from [0, 255]."
        )


def reject_binary_images(images: np.ndarray) -> None:
    """Rejects integers whose maximum is 1, which a scale of 0 to 255 would read as black."""
    if images.dtype.kind in "iu" and images.size and images.max() == 1:
        raise DataError(
            f"These {images.dtype} pixels are all 0 or 1, so they are either binary or almost "
            "black. If 1 is white, multiply them by 255."
        )


def validate_image_shape(images: Tensor, shape: tuple[int, int, int]) -> None:
    if tuple(images.shape[1:]) not in (shape, shape[:2] if shape[2] == 1 else shape):
        raise DataError(
            f"`images` must have (height, width, channels) = {shape}. "
            f"Received: images.shape={tuple(images.shape)}."
        )
