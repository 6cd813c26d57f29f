"""Converting between images of any depth or color space and the model's RGB tensors."""

import dataclasses
from collections.abc import Callable

import numpy as np
from keras import ops
from scipy import spatial

from kzoo.core.backend.interface import Function
from kzoo.core.errors import DataError, DivergedError
from kzoo.data.images import infer_bit_depth, render_stored
from kzoo.data.stored_image import STRAIGHT_ALPHA, StoredImage
from kzoo.models.inpaint.config import ZoomToInpaintConfig
from kzoo.models.inpaint.tiling import inpaint_tiled
from kzoo.visualization import make_labeled_grid

InpaintRGB = Callable[[np.ndarray], None]
"""Inpaints a `(height, width, 3)` image in place. The image is uint8, or float32 in [0, 1]."""

_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]])
_PREVIEW_ORDER = ("holes", "bicubic", "coarse", "zoomed", "result", "target")


def inpaint_image(
    image: StoredImage, mask: np.ndarray, predict: Function, config: ZoomToInpaintConfig
) -> StoredImage:
    """Inpaints `image` in windows. `predict` maps an RGB array and its mask to a float batch."""

    def predict_window(window: np.ndarray, window_mask: np.ndarray) -> np.ndarray:
        output = ops.convert_to_numpy(predict(window, window_mask))[0]
        return _to_uint8(output) if window.dtype == np.uint8 else _require_finite(output)

    def inpaint_rgb(rgb: np.ndarray) -> None:
        inpaint_tiled(rgb, mask, predict_window, config.resolved_window_size, config.multiple)

    return inpaint_samples(image, mask, inpaint_rgb)


def make_preview_grid(outputs: dict[str, np.ndarray], sr_scale: int) -> np.ndarray:
    """Arranges the result of `ZoomToInpaint.preview` as one labeled uint8 image."""
    images = dict(outputs)
    if "mask" in images:
        images["holes"] = np.maximum(images["target"], images["mask"])
    if "coarse" in images:
        images["coarse"] = images["coarse"].repeat(sr_scale, 1).repeat(sr_scale, 2)
    names = [name for name in _PREVIEW_ORDER if name in images]
    return make_labeled_grid({name: _to_uint8(images[name]) for name in names})


def _require_finite(images: np.ndarray) -> np.ndarray:
    if not np.isfinite(images).all():
        raise DivergedError("The model's output contains NaN or infinity.")
    return images


def _to_uint8(images: np.ndarray) -> np.ndarray:
    return np.rint(255 * _require_finite(images).clip(0, 1)).astype("uint8")


def wrap_array(image: np.ndarray, mask: np.ndarray) -> StoredImage:
    """Describes an array as a `StoredImage`. Its values outside `mask` determine its range."""
    samples = np.atleast_3d(image)
    known, is_float = samples[~mask], image.dtype.kind == "f"
    minimum, maximum = (float(known.min()), float(known.max())) if known.size else (0, 255)
    if known.size and not (minimum >= 0 and maximum <= (1 if is_float else 65535)):
        raise DataError(
            "`image` must contain integers from 0 to 255, or to 65535 for deeper data, or floats "
            f"from 0 to 1. Received: {image.dtype} values from {minimum:g} to {maximum:g}."
        )
    max_value = None
    if is_float or image.dtype == bool or maximum <= 1:
        max_value = 1
    elif maximum <= 255:
        max_value = min(255, np.iinfo(image.dtype).max)
    extra_channels = (STRAIGHT_ALPHA,) if samples.shape[2] in (2, 4) else ()
    return StoredImage(samples=samples, max_value=max_value, extra_channels=extra_channels)


def inpaint_samples(image: StoredImage, mask: np.ndarray, inpaint_rgb: InpaintRGB) -> StoredImage:
    """Returns `image` with new, opaque samples inside `mask`, in the same dtype and scale."""
    source = image.expand_palette()
    max_value = source.max_value
    if max_value is None:  # the result is scaled back, so this depth can differ between images
        max_value = 2 ** infer_bit_depth(int(source.colors[~mask].max(initial=0))) - 1
    colors = _predict_colors(source, mask, max_value, inpaint_rgb)
    colors = max_value * (1 - colors if image.white_is_zero else colors)
    if (palette := image.palette) is not None:  # selects the nearest opaque palette color
        opaque = np.flatnonzero(palette[:, 3] == palette[:, 3].max())
        colors = opaque[spatial.KDTree(palette[opaque, :3]).query(colors[:, :3])[1], None]
    result = dataclasses.replace(image, samples=image.samples.copy())
    result.colors[mask] = colors if image.samples.dtype.kind == "f" else np.rint(colors)
    if result.alpha is not None:
        result.alpha[mask] = image.get_opaque_value(max_value)
    return result


def _predict_colors(
    image: StoredImage, mask: np.ndarray, max_value: int, inpaint_rgb: InpaintRGB
) -> np.ndarray:
    """Returns the `(pixel_count, color_count)` values inside `mask`, from 0 to 1."""

    def predict(rgb: np.ndarray, color_count: int) -> np.ndarray:
        inpaint_rgb(rgb)
        colors = rgb[mask] / (255 if rgb.dtype == np.uint8 else 1)
        return colors @ _LUMA_WEIGHTS if color_count == 1 else colors

    if image.color_count == 4:
        # Converting to RGB and back would change the ratio of black to the other inks.
        inverted = 1 - image.normalize(max_value)
        cmy, black = inverted[..., :3].copy(), inverted[..., 3:4].repeat(3, axis=2)
        darkest = inverted[~mask, 3].min(initial=1)  # a file without black ink gets none
        return 1 - np.hstack([predict(cmy, 3), predict(black, 1).clip(darkest)])
    if max_value <= 255 and image.samples.dtype.kind != "f":
        unprofiled = dataclasses.replace(image, max_value=max_value, icc_profile=None)
        return predict(render_stored(unprofiled), image.color_count)
    values = image.normalize(max_value)
    if image.alpha is not None:
        values = 1 - (1 - values[..., :-1]) * values[..., -1:]  # composited over white
    rgb = values.repeat(3, axis=2) if image.color_count == 1 else values
    return predict(rgb, image.color_count)
