"""The perceptual loss (Johnson et al., 2016)."""

import os
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.errors import ConfigError, DataError
from kzoo.core.paths import expand_path
from kzoo.core.tensors import absolute, prevent_recomputation
from kzoo.layers.convolution import prepare_convolution
from kzoo.losses import vgg
from kzoo.ops.image import max_pool, resize


@keras.saving.register_keras_serializable("kzoo")
class Perceptual(keras.losses.Loss):
    """The mean absolute difference between two images' features in a frozen VGG.

    Inputs are `(batch, height, width, 3 or 1)` floats from 0 to 1. The features of the two networks
    differ by orders of magnitude, so each network needs a different loss weight.

    Args:
        network: `"vgg19"`, Keras' ImageNet weights (80 MB), or `"vgg16"`, torchvision's (553 MB).
        layer: The convolution whose output is compared, after its ReLU.
        size: The height and width that images are resized to first. None disables resizing.
        weights: A local copy of the network's weights file, or arrays by Keras name, such as
            `block1_conv1/kernel`. None downloads the file, once.
        compute_dtype: The dtype of the network's activations.
        option: The name of `weights` in error messages.

    Raises:
        WeightsError: The weights cannot be downloaded or read. There is no fallback.
    """

    def __init__(
        self,
        network: str = "vgg19",
        layer: str = "block4_conv1",
        size: int | None = 224,
        weights: str | os.PathLike[str] | vgg.Weights | None = None,
        compute_dtype: str = "float32",
        option: str = "`weights`",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": "perceptual", "dtype": "float32", **kwargs})
        self.network, self.layer, self.size = network, layer, size
        self.compute_dtype = compute_dtype
        self.weights = expand_path(weights) if isinstance(weights, str | os.PathLike) else weights
        if network not in vgg.NETWORKS:
            raise ConfigError(
                f"`network` must be {' or '.join(vgg.NETWORKS)}. Received: {network=}."
            )
        names = vgg.NETWORKS[network].list_layer_names()
        if layer not in names:
            raise ConfigError(f"For {network}, `layer` must be one of {names}. Received: {layer=}.")
        self._layer_names = names[: names.index(layer) + 1]
        # The arrays are constants, so they are neither trained nor stored in checkpoints.
        if isinstance(self.weights, Mapping):
            self._arrays = self.weights
        else:
            self._arrays = vgg.load_weights(network, self.weights, option)

    def features(self, pictures: Tensor) -> Tensor:
        """Computes the output of `layer` for images: `(batch, rows, columns, depth)`."""
        if len(pictures.shape) != 4 or pictures.shape[3] not in (1, 3):
            raise DataError(
                "The perceptual loss requires images of shape (batch, height, width, 3 or 1). "
                f"Received: shape={tuple(pictures.shape)}."
            )
        images = ops.cast(pictures, "float32")
        if self.size:
            images = resize(images, (self.size, self.size), "linear")
        spec, dtype = vgg.NETWORKS[self.network], self.compute_dtype
        mean, std = ops.array(spec.mean, "float32"), ops.array(spec.std, "float32")
        x = ops.cast((images - mean) / std, dtype)
        # Prevents XLA from constant-folding kernel transforms, 100 times slower than running them.
        opaque_zero = ops.stop_gradient(0 * x[0, 0, 0, 0])
        for index, name in enumerate(self._layer_names):
            kernel = self._arrays[f"{name}/kernel"]
            if index == 0 and spec.bgr:
                kernel = kernel[:, :, ::-1].copy()
            if index > 0 and name.endswith("conv1"):
                x = max_pool(x)
            kernel = ops.convert_to_tensor(kernel, dtype) + opaque_zero
            x = prepare_convolution(kernel, tuple(x.shape[:3]), constant=True)(x)
            x = prevent_recomputation(ops.relu(x + ops.array(self._arrays[f"{name}/bias"], dtype)))
        return ops.cast(x, "float32")

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        predicted = self.features(y_pred)
        target = ops.stop_gradient(self.features(ops.stop_gradient(y_true)))
        return ops.mean(absolute(predicted - target), axis=(1, 2, 3))

    def get_config(self) -> dict[str, Any]:
        if isinstance(self.weights, Mapping):
            raise ConfigError(
                "To save a Perceptual loss, `weights` must be a path or None. Received: arrays."
            )
        return super().get_config() | {
            "network": self.network,
            "layer": self.layer,
            "size": self.size,
            "compute_dtype": self.compute_dtype,
            "weights": None if self.weights is None else str(self.weights),
        }
