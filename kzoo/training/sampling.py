"""The previews and sample metrics that a recipe requests, in training and in evaluation."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
from keras import ops

from kzoo.callbacks.examiner import sync_model
from kzoo.callbacks.training_state import preserve_model_state
from kzoo.core.errors import ConfigError
from kzoo.core.model import Model
from kzoo.data.dataset import Dataset
from kzoo.io.files import translate_write_errors
from kzoo.metrics import Scores, feature_network, sampling
from kzoo.metrics.image_source import open_split
from kzoo.training.recipe import Recipe
from kzoo.visualization import make_grid

logger = logging.getLogger(__name__)

MAX_REFERENCE_IMAGES = 50_000
_PREVIEW_SEED = 0

type SampleMetric = Callable[[], Scores]


def make_previews(model: Model, count: int, examples: np.ndarray | None) -> dict[str, np.ndarray]:
    """Returns `model.pictures` by name or, if that is not overridden, a grid of `model.sample`."""
    sample = getattr(model, "sample", None)
    can_sample = sample and sampling.accepts_arguments(sample, count, _PREVIEW_SEED)
    if type(model).pictures is not Model.pictures or not can_sample:
        return model.pictures(count, _PREVIEW_SEED, examples)
    with preserve_model_state(model), sampling.preserve_global_random_state():
        samples = sampling.generate_samples(model, count, _PREVIEW_SEED)
    images = ops.convert_to_numpy(samples) if ops.is_tensor(samples) else np.asarray(samples)
    if images.dtype != np.uint8 or images.ndim != 4:
        logger.warning(
            "No previews: `sample` must return uint8 images of shape (count, height, width, "
            f"channels), unless `pictures` is overridden. Received: {images.dtype} {images.shape}."
        )
        return {}
    return {"samples": make_grid(images)}


def build_sample_metric(recipe: Recipe, dataset: Dataset, model: Model) -> SampleMetric | None:
    """Returns a function that compares samples with `dataset.train`, or None for no samples.

    Raises:
        WeightsError: The feature network cannot be downloaded or read.
    """
    count = recipe.monitor.fid_samples
    if not count:
        return None
    if not hasattr(model, "sample") or recipe.model.image_shape[2] not in (1, 3):
        raise ConfigError(
            f"`monitor.fid_samples` must be 0, since this {type(model).__name__} does not sample "
            f"grayscale or RGB images. Received: monitor.fid_samples={count}."
        )
    network = feature_network(recipe.monitor.fid_network, "monitor.fid_network")
    name = "{}, train split at {}x{}".format(recipe.data.source, *recipe.model.image_shape)
    reference = open_split(dataset.train, name, MAX_REFERENCE_IMAGES)
    sampler = functools.partial(sampling.generate_samples, model)
    comparison = sampling.SamplerComparison(sampler, count, reference, network)

    def compute_metrics() -> Scores:
        with preserve_model_state(sync_model(model)):
            return comparison.compute_metrics()

    return compute_metrics


def append_scores(path: Path, scores: Scores) -> None:
    """Appends `scores` to the JSON Lines file at `path`."""
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(scores.to_json() + "\n")
