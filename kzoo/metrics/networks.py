"""Feature networks, which map 8-bit images of any size to vectors under a recorded protocol."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kzoo.core.errors import ConfigError, DataError, WeightsError
from kzoo.core.paths import expand_path
from kzoo.core.startup import require_backend
from kzoo.data.dataset import ImageSplit
from kzoo.data.images import Shape, fit_image
from kzoo.data.loader import PrefetchIterator, make_ordered_indices
from kzoo.io.downloads import PretrainedWeights, compute_file_hash

STANDARD_NETWORK = "inception"
"""The network of published results. Only its Fréchet distance is called `fid`."""

WEIGHTS = {
    STANDARD_NETWORK: PretrainedWeights(
        "weights-inception-2015-12-05-6726825d.pth",
        "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
        (
            "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/"
            "weights-inception-2015-12-05-6726825d.pth",
            "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
            "pt_inception-2015-12-05-6726825d.pth",
        ),
    ),
    "tv_in1k": PretrainedWeights(
        "inception_v3.tv_in1k.safetensors",
        "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb",
        (
            "https://huggingface.co/timm/inception_v3.tv_in1k/resolve/"
            "393d84cc85c467d8fbc0dc81a65c04e87a32572c/model.safetensors",
        ),
    ),
}

_MAX_FEATURE_DIMENSION = 8192


class FeatureNetwork:
    """The base class of feature extractors. `feature_network` and `KerasFeatures` create one.

    Attributes:
        name: The infix of its metrics' names.
        protocol: The weights' hash, resize method and scaling, which compared sets must match in.
    """

    batch_size = 32
    any_device = False  # whether several threads may call `run`, each on a different device
    classifier: np.ndarray | None = None  # the (features, classes) matrix of the Inception Score

    def __init__(self, name: str, shape: Shape, weights_hash: str, scaling: str) -> None:
        self.name, self.shape = name, shape
        self.protocol = {
            "network": name,
            "weights_sha256": weights_hash,
            "resize": f"TF1 bilinear to {shape[0]}x{shape[1]}",
            "scaling": scaling,
        }

    def run(self, pixels: np.ndarray) -> np.ndarray:
        """Maps a full batch of resized float32 pixels, from 0 to 255, to features."""
        raise NotImplementedError

    def features(self, count: int, read: Callable[[int], np.ndarray]) -> Iterator[np.ndarray]:
        """Yields batches of features of the uint8 images `read(0)` to `read(count - 1)`."""
        from kzoo.core import parallel

        def read_resized(indices: np.ndarray) -> np.ndarray:
            batch = np.zeros((self.batch_size, *self.shape), "float32")  # one size compiles once
            for row, index in enumerate(indices):
                image = _validate_image(read(index))
                if image.shape[2] > self.shape[2]:
                    image = fit_image(image, (len(image), image.shape[1], self.shape[2]))
                batch[row] = resize_tf1_bilinear(image, *self.shape[:2])
            return batch

        split = ImageSplit(read_resized, np.arange(count))
        batch_indices = make_ordered_indices(count, self.batch_size)
        with PrefetchIterator(split, batch_indices) as batches:
            results = parallel.spread(lambda batch: self.run(*batch), batches, self.any_device)
            for indices, features in zip(batch_indices, results, strict=True):
                yield features[: len(indices)]


def _validate_image(image: np.ndarray) -> np.ndarray:
    """Returns `image` as `(height, width, 1 or 3)` uint8, if that preserves its values."""
    image = np.atleast_3d(image)
    if image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
        raise DataError(f"An image must be (height, width, 1 or 3). Received: shape={image.shape}.")
    if image.dtype != np.uint8 and not np.array_equal(image, np.rint(image).clip(0, 255)):
        raise DataError(
            f"A feature network takes integers from 0 to 255. Received: {image.dtype} values from "
            f"{image.min():g} to {image.max():g}. Use `statistics_of` with a `value_range`."
        )
    return image.astype("uint8", copy=False)


class _Inception(FeatureNetwork):
    any_device = True

    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name, (299, 299, 3), WEIGHTS[name].checksum, "(x - 128) / 128")
        require_backend()
        from kzoo.core import backend

        self._weights = WEIGHTS[name].read(path)
        self.classifier = self._weights["fc.weight"].T  # the Inception Score omits the bias
        self.batch_size = 8 if backend.is_cpu() else 64

    @functools.cached_property
    def _graph(self) -> Callable[[np.ndarray], np.ndarray]:
        from kzoo.metrics.inception import Inception

        return Inception(self._weights, self.batch_size)

    def run(self, pixels: np.ndarray) -> np.ndarray:
        return self._graph(pixels)


class KerasFeatures(FeatureNetwork):
    """Wraps a Keras model as a feature network. A feature map output is averaged spatially.

    Args:
        model: A model with one output, which takes channels-last grayscale or RGB images.
        name: The infix of the metrics' names. Defaults to `model.name`.
        input_range: The model's input values for zero and for full intensity.
        shape: The input's `(height, width, channels)`, if `model.input_shape` does not define it.
    """

    def __init__(
        self,
        model: Any,
        name: str | None = None,
        input_range: tuple[float, float] = (0, 255),
        shape: Shape | None = None,
    ) -> None:
        input_shape: Any = shape or getattr(model, "input_shape", (None,))[1:]
        if len(input_shape) != 3 or None in input_shape or input_shape[2] not in (1, 3):
            raise ConfigError(
                "The feature network's input shape must be (height, width, 1 or 3): pass it to "
                f"KerasFeatures as `shape`. Received: shape={input_shape}."
            )
        if not np.isfinite(input_range).all() or input_range[0] == input_range[1]:
            message = f"`input_range` must be two different finite values. Received: {input_range}."
            raise ConfigError(message)
        name = re.sub(r"\W+", "_", name or model.name, flags=re.ASCII)
        self._model, self._range = model, input_range
        self.run(np.zeros((self.batch_size, *input_shape), "float32"))  # builds and validates
        hasher = hashlib.sha256()
        for weight in model.get_weights():
            hasher.update(weight.tobytes())
        scaling = "from {:g} to {:g}".format(*input_range)
        if name in WEIGHTS:
            name += "_custom"
        super().__init__(name, input_shape, hasher.hexdigest(), scaling)

    def run(self, pixels: np.ndarray) -> np.ndarray:
        minimum, maximum = self._range
        output = self._model.predict_on_batch(minimum + pixels * ((maximum - minimum) / 255))
        if not isinstance(output, np.ndarray) or output.shape[-1] > _MAX_FEATURE_DIMENSION:
            raise ConfigError(
                f"A feature network must have one output, of at most {_MAX_FEATURE_DIMENSION} "
                f"channels. Received: {getattr(output, 'shape', type(output).__name__)}."
            )
        return output.reshape(len(pixels), -1, output.shape[-1]).mean(axis=1, dtype="float32")


def feature_network(network: Any = STANDARD_NETWORK, option: str = "`network`") -> FeatureNetwork:
    """Loads a feature network, and downloads its weights if they are not cached.

    Args:
        network: `"inception"`, `"tv_in1k"`, a local copy of the weights of either, a `.keras` file,
            a Keras model that takes pixels from 0 to 255, or a `FeatureNetwork`.
        option: The name of the `network` argument in error messages.

    Raises:
        WeightsError: The weights cannot be downloaded or read. There is no fallback.
    """
    if isinstance(network, FeatureNetwork):
        return network
    if not isinstance(network, str | os.PathLike):
        return KerasFeatures(network)
    if network in WEIGHTS:
        return _Inception(str(network), WEIGHTS[str(network)].fetch(option))
    path = expand_path(network)
    if not path.is_file():
        names = ", ".join(WEIGHTS)
        raise WeightsError(f"{option} must be {names} or a file. Received: {str(network)!r}.")
    if path.suffix == ".keras":
        return KerasFeatures(_load_model(path), path.stem)
    checksum = compute_file_hash(path)
    for name, weights in WEIGHTS.items():
        if checksum == weights.checksum:
            return _Inception(name, path)
    raise WeightsError(
        f"{path} is not a valid copy of {WEIGHTS[STANDARD_NETWORK].urls[0]}: "
        f"its SHA-256 is {checksum}. A custom network must be a .keras file."
    )


def _load_model(path: Path) -> Any:
    require_backend()
    import keras

    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras raises many exception types for a file that it cannot load
        raise WeightsError(f"Cannot load {path}: {error}") from None


def resize_tf1_bilinear(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resizes `(h, w, c)` to float32 as TensorFlow 1 did: bilinear, without half-pixel centers."""
    for axis, size in ((1, width), (0, height)):
        input_size = image.shape[axis]
        coordinates = np.arange(size, dtype="float32") * np.float32(input_size / size)
        lower_indices = coordinates.astype(int)
        lower = image.take(lower_indices, axis).astype("float32", copy=False)
        difference = image.take(np.minimum(lower_indices + 1, input_size - 1), axis) - lower
        image = lower + difference * (coordinates % 1).reshape(-1, *[1] * (2 - axis))
    return image
