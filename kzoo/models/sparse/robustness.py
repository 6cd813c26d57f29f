"""Robustness evaluation: PGD attacks, and corrupted test sets."""

import dataclasses
import warnings

import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.errors import DataError
from kzoo.core.paths import expand_path
from kzoo.data.arrays import Arrays, load_arrays, read_array_file
from kzoo.data.dataset import ImageSplit
from kzoo.models.sparse.config import SparseClassifierConfig
from kzoo.models.sparse.labels import validate_labels

ATTACK_BOUNDS = {"linf": 1 / 255, "l2": 3 / 255}
"""The paper's perturbation bound for each norm, for pixels in [0, 1]."""

_CORRUPTION_COUNT = 19
_SEVERITY_COUNT = 5


def take_pgd_step(
    delta: Tensor, gradient: Tensor, norm: str, bound: float, step_size: Tensor
) -> Tensor:
    """Ascends `gradient`, then projects each example's `delta` onto a ball (Madry et al., 2018)."""
    axes = tuple(range(1, len(delta.shape)))

    def compute_l2_norm(x: Tensor) -> Tensor:
        return ops.sqrt(ops.sum(ops.square(x), axis=axes, keepdims=True))

    if norm == "linf":
        return ops.clip(delta + step_size * ops.sign(gradient), -bound, bound)
    # Rescale first: the square of a confident network's gradient would underflow.
    gradient = gradient / ops.maximum(ops.max(ops.abs(gradient), axes, keepdims=True), 1e-37)
    delta = delta + step_size * (gradient / ops.maximum(compute_l2_norm(gradient), 1.0))
    return delta * (bound / ops.maximum(compute_l2_norm(delta), max(bound, 1e-30)))


def load_corrupted_splits(config: SparseClassifierConfig) -> dict[str, ImageSplit]:
    """Loads one severity of each `NAME.npy` in `config.corruptions`, laid out as CIFAR-10-C is."""
    if config.corruptions is None:
        return {}
    root = expand_path(config.corruptions)
    if (root / "CIFAR-10-C").is_dir():
        root /= "CIFAR-10-C"
    paths = {path.stem: path for path in sorted(root.glob("[!.]*.npy"))}
    if "labels" not in paths or len(paths) < 2:
        raise DataError(
            "`model.corruptions` must be a directory with labels.npy and a NAME.npy for each "
            f"corruption. Received: corruptions={config.corruptions!r}."
        )
    labels, splits = np.asarray(read_array_file(paths.pop("labels"))[0].images), {}
    for name, path in paths.items():
        images = read_array_file(path)[0].images
        if len(images) != len(labels) or len(images) % _SEVERITY_COUNT:
            raise DataError(
                f"{path} must contain one image per label, in {_SEVERITY_COUNT} blocks of equal "
                f"length. Received: {len(images)} images and {len(labels)} labels."
            )
        size, severity = len(images) // _SEVERITY_COUNT, config.corruption_severity
        block = slice((severity - 1) * size, severity * size)
        split = load_arrays(Arrays(images[block], labels[block]), None, config.image_shape).train
        valid_labels = validate_labels(split.labels, config.task, config.outputs)
        splits[name] = dataclasses.replace(split, labels=valid_labels)
    if len(splits) != _CORRUPTION_COUNT:
        message = f"Found {len(splits)} corruptions. The paper's mean is over {_CORRUPTION_COUNT}."
        warnings.warn(message, stacklevel=1)
    return splits
