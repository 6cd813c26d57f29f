"""The feature statistics of one image set, their file format and their cache."""

import dataclasses
import json
import logging
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from tqdm.auto import tqdm

from kzoo.core.errors import ConfigError, DataError, RunError
from kzoo.core.paths import expand_path, get_cache_directory
from kzoo.data.dataset import compute_digest
from kzoo.io.files import ARCHIVE_ERRORS, atomic_write, translate_read_errors, validate_output_path
from kzoo.metrics.frechet import Gaussian, Moments
from kzoo.metrics.image_source import ImageSource, Range, open_image_source
from kzoo.metrics.networks import STANDARD_NETWORK, FeatureNetwork, feature_network

logger = logging.getLogger(__name__)

MAX_FEATURES = 10_000
"""The default number of feature vectors retained per set for KID, precision and recall."""


@dataclasses.dataclass(frozen=True, eq=False)
class Statistics:
    """The feature statistics of an image set. Another program's file provides only `gaussian`.

    Attributes:
        gaussian: The `mean` and `covariance` of all the features.
        source: A description of the image set, including its split.
        count: The number of images.
        protocol: The network's weights, resize method and scaling.
        inception_score: The score's mean and standard deviation, if the network has a classifier.
        features: The `(kept, d)` features of a seeded random subset of the images.
    """

    gaussian: Gaussian = dataclasses.field(repr=False)
    source: str
    count: int | None = None
    protocol: dict[str, str] | None = None
    inception_score: tuple[float, float] | None = None
    features: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes a `.npz` file. Other FID programs can read its `mu` and `sigma`."""
        path = expand_path(path)
        validate_output_path(path, overwrite, ".npz")
        metadata = {name: getattr(self, name) for name in _METADATA_FIELDS}
        arrays: dict[str, Any] = {} if self.features is None else {"features": self.features}
        with atomic_write(path) as temporary_path:
            mu, sigma = self.gaussian.mean, self.gaussian.covariance
            np.savez(temporary_path, mu=mu, sigma=sigma, kzoo=json.dumps(metadata), **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a `.npz` file with `mu` and `sigma`, or `mean` and `cov`. Nothing is unpickled."""
        with translate_read_errors(path, "statistics"), np.load(expand_path(path)) as file:
            saved = json.loads(str(file["kzoo"])) if "kzoo" in file else {"source": str(path)}
            metadata: Any = {name: saved.get(name) for name in _METADATA_FIELDS}
            features = file["features"] if "features" in file and "kzoo" in file else None
            if len(pairs := _find_gaussian_keys(file.files)) != 1:
                raise ValueError(f"it needs one pair such as `mu`, `sigma`. Found: {file.files}.")
            return cls(Gaussian(*(file[key] for key in pairs[0])), features=features, **metadata)


_METADATA_FIELDS = ("source", "count", "protocol", "inception_score")
_MEAN_WORDS = {"mu", "mean", "means", "m"}
_COVARIANCE_WORDS = {"sigma", "cov", "covar", "covariance", "covariances", "covmat", "s", "c"}


def _find_gaussian_keys(keys: list[str]) -> list[tuple[str, str]]:
    """Returns the (mean, covariance) pairs, such as `mu_real` and `sigma_real`.

    A pair without qualifiers takes precedence: ADM's files also contain `mu_s` and `sigma_s`.
    """

    def index_by_qualifier(type_words: set[str]) -> dict[frozenset[str], str]:
        keys_by_qualifier = {}
        for key in keys:
            words = re.findall(r"[a-z]+|[0-9]+", key.lower())
            if type_word := max(type_words.intersection(words), key=len, default=None):
                keys_by_qualifier[frozenset(words) - {type_word, "matrix", "vector"}] = key
        return keys_by_qualifier

    means, covariances = index_by_qualifier(_MEAN_WORDS), index_by_qualifier(_COVARIANCE_WORDS)
    qualifiers = means.keys() & covariances.keys()
    selected = {frozenset[str]()} & qualifiers or qualifiers
    return [(means[qualifier], covariances[qualifier]) for qualifier in selected]


def _is_statistics_file(path: Path) -> bool:
    """Returns whether `path` is a `.npz` file of statistics. Image files may store a mean too."""
    if not zipfile.is_zipfile(path):
        return False
    with translate_read_errors(path, "NumPy arrays"), np.load(path) as file:
        pairs = _find_gaussian_keys(file.files)
        has_matrix = any(np.ndim(file[covariance]) == 2 for _, covariance in pairs)
        return has_matrix or bool({"mu", "sigma"} & set(file.files))


class InceptionScore:
    """Accumulates exp(mean KL(p ‖ mean p)) of logits in each split (Salimans et al., 2016).

    The `count` images are assigned to splits at random, since a directory is sorted by class.
    """

    def __init__(self, count: int, splits: int = 10) -> None:
        self._split_count = min(splits, count)
        self._split_indices = np.random.RandomState(0).permutation(count) % self._split_count
        self._seen_count = 0
        self._sums: np.ndarray | float = 0.0  # per split: the sums of p and of its entropy

    def update(self, logits: np.ndarray) -> None:
        p = special.softmax(np.asarray(logits, "float64"), axis=1)
        split_indices = self._split_indices[self._seen_count : self._seen_count + len(p)]
        membership = np.eye(self._split_count)[split_indices]
        self._sums = self._sums + membership.T @ np.column_stack([p, special.entr(p).sum(1)])
        self._seen_count += len(p)

    def result(self) -> tuple[float, float]:
        """Returns the mean and the standard deviation over the splits."""
        means = self._sums / np.bincount(self._split_indices)[:, None]
        scores = np.exp(special.entr(means[:, :-1]).sum(1) - means[:, -1])
        return float(scores.mean()), float(scores.std())


def inception_score(logits: ArrayLike, splits: int = 10) -> tuple[float, float]:
    """Returns the Inception Score of `(count, classes)` logits: its mean and std over `splits`."""
    logits = np.asarray(logits)
    score = InceptionScore(len(logits), splits)
    score.update(logits)
    return score.result()


def resolve_source(source: Any, value_range: Range | None = None) -> Statistics | ImageSource:
    """Opens `source` as statistics or as images, without computing any feature."""
    if isinstance(source, Statistics):
        return source
    if isinstance(source, str | os.PathLike) and _is_statistics_file(expand_path(source)):
        return Statistics.load(source)
    images = open_image_source(source, value_range)
    if images.count < 2:
        raise DataError(
            f"A set must have at least 2 images. Received: {images.count} in {images.source}."
        )
    return images


def statistics_of(
    source: Any,
    network: Any = STANDARD_NETWORK,
    *,
    value_range: Range | None = None,
    kept: int = MAX_FEATURES,
    cache: bool = False,
) -> Statistics:
    """Computes the feature statistics of an image set, in memory that is bounded by `kept`.

    Args:
        source: The images, in any format that `compare` accepts. Statistics are returned unchanged.
        network: Any value that `feature_network` accepts.
        value_range: The values of zero and of full intensity, as for `compare`.
        kept: The maximum number of feature vectors to retain for KID, precision and recall.
        cache: Whether to cache the result on disk, keyed by the images' content and the protocol.
    """
    if kept < 0:
        raise ConfigError(f"`kept` must be non-negative. Received: kept={kept}.")
    images = resolve_source(source, value_range)
    if isinstance(images, Statistics):
        return images
    network, kept = feature_network(network), min(kept, images.count)
    if not cache or images.iterate_content is None:
        return _compute_statistics(images, network, kept)

    # Two Keras models with equal weights can compute different features, so a cache hit must also
    # reproduce the features of a probe image.
    probe = np.random.RandomState(0).randint(0, 256, (32, 32, 3)).astype("uint8")
    (probe_features,) = network.features(1, lambda index: probe)
    content_digest = compute_digest(images.iterate_content())
    key = compute_digest([json.dumps([network.protocol, kept, content_digest]).encode()])
    path = get_cache_directory() / "statistics" / f"{key}.npz"

    from kzoo.core import parallel

    if cached := parallel.run_on_main_process(lambda: _read_cache(path, probe_features)):
        return dataclasses.replace(cached, source=images.source)
    statistics = _compute_statistics(images, network, kept)
    try:
        if parallel.is_main_process():
            statistics.save(path, overwrite=True)
            with atomic_write(path.with_suffix(".probe.npy")) as temporary_path:
                np.save(temporary_path, probe_features)
    except RunError as error:
        logger.warning(f"The reference statistics are not cached. {error}")
    return statistics


def _read_cache(path: Path, probe_features: np.ndarray) -> Statistics | None:
    """Returns the statistics at `path`, or None if they are missing, corrupt or stale."""
    try:
        saved = np.load(path.with_suffix(".probe.npy"))
        if saved.shape != probe_features.shape:
            return None
        matches = np.linalg.norm(saved - probe_features) <= 1e-2 * np.linalg.norm(probe_features)
        return Statistics.load(path) if matches else None
    except ARCHIVE_ERRORS:
        return None


def _compute_statistics(images: ImageSource, network: FeatureNetwork, limit: int) -> Statistics:
    """Computes the statistics, and retains the features of up to `limit` images."""
    moments, score, features = Moments(), InceptionScore(images.count), []
    is_retained = np.random.RandomState(0).permutation(images.count) < limit
    for block in _iterate_feature_blocks(images, network):
        features.append(block[is_retained[moments.count : moments.count + len(block)]])
        moments.update(block)
        if network.classifier is not None:
            score.update(block @ network.classifier)
    return Statistics(
        moments.compute_gaussian(),
        images.source,
        images.count,
        network.protocol,
        None if network.classifier is None else score.result(),
        np.concatenate(features) if limit else None,
    )


def _iterate_feature_blocks(images: ImageSource, network: FeatureNetwork) -> Iterator[np.ndarray]:
    """Yields the features in blocks that are large enough for efficient matrix products."""
    pending: list[np.ndarray] = []
    with tqdm(total=images.count, desc="features", unit="image", leave=False, delay=1) as progress:
        for count, read in images.iterate_readers():
            for batch in network.features(count, read):
                if sum(map(len, pending)) >= 512:
                    yield np.concatenate(pending)
                    pending = []
                pending.append(batch)
                progress.update(len(batch))
    yield np.concatenate(pending)
