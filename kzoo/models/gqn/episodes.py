"""Selection of context and query views from a batch of scenes, and validation of such batches."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.errors import DataError
from kzoo.core.noise import Noise
from kzoo.core.pixels import reject_binary_images
from kzoo.models.gqn.config import GQNConfig


class Episode(NamedTuple):
    """The inputs of one step. Pixels are integers from 0 to 255.

    Attributes:
        images: `(batch, views, S, S, 3)`. A scene's first `view_counts` views are its context.
        view_counts: `(batch,)` int32.
        noise: ε for the decoder.
    """

    images: Tensor
    viewpoints: Tensor
    view_counts: Tensor
    query_image: Tensor
    query_viewpoint: Tensor
    noise: Tensor


def sample_episode(x: Any, y: Any, noise: Noise, count_noise: Noise, config: GQNConfig) -> Episode:
    """Samples M distinct views as the context and, independently, any view as the query.

    Args:
        x: The scenes' images, or a pair of shuffled context images and query images.
        y: The viewpoints of `x`, with the same structure.
        count_noise: The random streams for M: one for each scene, or one for the batch.
    """
    if isinstance(x, tuple | list):
        (images, query_image), (viewpoints, query_viewpoint) = x, y
    else:
        query = noise.integers("query", x.shape[1])[:, None]
        query_image, query_viewpoint = _gather_views(x, query)[:, 0], _gather_views(y, query)[:, 0]
        order = ops.argsort(noise.uniform("order", (x.shape[1],)), axis=1)[:, : config.max_views]
        images, viewpoints = _gather_views(x, order), _gather_views(y, order)
    max_views = min(config.max_views, images.shape[1])
    min_views = min(config.min_views, max_views)
    counts = min_views + count_noise.integers("views", max_views - min_views + 1)
    counts = ops.broadcast_to(counts, images.shape[:1])
    epsilon = noise.normal("latents", config.noise_shape)
    return Episode(images, viewpoints, counts, query_image, query_viewpoint, epsilon)


def make_novel_view_episode(x: Any, y: Any, noise: Noise, config: GQNConfig) -> Episode:
    """Selects the first `evaluation_views` views as the context, and the last view as the query."""
    if not isinstance(x, tuple | list):
        context_size = max(x.shape[1] - 1, 1)
        x, y = ((views[:, :context_size], views[:, -1]) for views in (x, y))
    counts = ops.full(x[0].shape[:1], min(config.evaluation_views, x[0].shape[1]), "int32")
    return Episode(x[0], y[0], counts, x[1], y[1], noise.normal("prior", config.noise_shape))


def _gather_views(x: Tensor, indices: Tensor) -> Tensor:
    rows = ops.arange(x.shape[0], dtype="int32")[:, None] * x.shape[1] + ops.cast(indices, "int32")
    return ops.take(ops.reshape(x, (-1, *x.shape[2:])), rows, axis=0)


def normalize_pixels(images: Tensor) -> Tensor:
    """Maps integers from 0 to 255 to float32 in [-0.5, 0.5)."""
    return ops.cast(images, "float32") / 256 - 0.5


def quantize_pixels(means: np.ndarray) -> np.ndarray:
    """Inverts `normalize_pixels`, rounding and clipping to uint8."""
    return np.rint(256 * (means + 0.5)).clip(0, 255).astype("uint8")


def validate_views(images: Any, config: GQNConfig, *ranks: int) -> np.ndarray:
    """Returns `images` as an array. The count of axes before `(S, S, 3)` must be in `ranks`."""
    images = images if isinstance(images, np.ndarray) else ops.convert_to_numpy(images)
    if images.shape[-3:] != config.image_shape or images.ndim - 3 not in ranks or not images.size:
        axes, size = ["", "views, ", "scenes, views, "][max(ranks)], config.image_size
        raise DataError(
            f"`images` must have shape ({axes}{size}, {size}, 3). Received: shape={images.shape}."
        )
    if images.dtype != np.uint8 and not (
        images.dtype.kind in "iu" and images.min() >= 0 and images.max() <= 255
    ):
        raise DataError(f"Pixels must be integers from 0 to 255. Received: dtype={images.dtype}.")
    reject_binary_images(images)
    return images
