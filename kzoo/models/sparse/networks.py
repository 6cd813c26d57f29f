"""The paper's networks, in built-in Keras layers. They return logits."""

import itertools
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, layers

from kzoo.models.sparse.config import SparseClassifierConfig

_VGG_STAGES = {11: (1, 1, 2, 2, 2), 13: (2,) * 5, 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_SPATIAL_LAYERS = layers.Conv2D, layers.MaxPool2D, layers.ZeroPadding2D, layers.GlobalAvgPool2D


def build_network(config: SparseClassifierConfig, seed: int, dtype: str) -> keras.Model:
    """Builds the network that `config.network` names. It takes pixels from 0 to 255."""
    builder = _NetworkBuilder(config, seed, dtype)
    mean, std = np.array(config.pixel_mean), np.array(config.pixel_std)
    images = keras.Input(config.image_shape, name="images")
    scale, offset = (x.squeeze().tolist() for x in (1 / (255 * std), -mean / std))
    x = layers.Rescaling(scale, offset, name="normalize", dtype="float32")(images)
    if config.network == "mlp":
        x = builder.add_mlp(x)
    else:
        x = builder.add_resnet(x) if config.network.startswith("resnet") else builder.add_vgg(x)
    return keras.Model(images, x, name=config.network)


class _NetworkBuilder:
    """Adds layers with the paper's settings to a graph. Each random layer takes the next seed."""

    def __init__(self, config: SparseClassifierConfig, seed: int, dtype: str) -> None:
        self.config, self.seeds, self.dtype = config, itertools.count(seed % 2**20 * 2**10), dtype

    def add_mlp(self, x: KerasTensor) -> KerasTensor:
        x = self.add_layer(layers.Flatten, x, data_format="channels_last")
        for index, size in enumerate(self.config.hidden_sizes):
            x = self.add_dense(x, f"dense{index}", size, "relu")
        return self.add_dense(x, f"dense{len(self.config.hidden_sizes)}", self.config.outputs)

    def add_resnet(self, x: KerasTensor) -> KerasTensor:
        width, outputs = self.config.width or 16, self.config.outputs
        block_count = int(self.config.network.removeprefix("resnet")) // 6
        x = self.add_resnet_conv(x, "stem_conv", width)
        x = self.add_layer(layers.ReLU, self.add_batch_norm(x, "stem_bn"))
        for stage, block in itertools.product(range(3), range(block_count)):
            name, channels = f"stage{stage}_block{block}", width * 2**stage
            stride = 2 if stage > 0 and block == 0 else 1
            y = self.add_resnet_conv(x, f"{name}_conv0", channels, stride=stride)
            y = self.add_layer(layers.ReLU, self.add_batch_norm(y, f"{name}_bn0"))
            y = self.add_resnet_conv(y, f"{name}_conv1", channels)
            y = self.add_batch_norm(y, f"{name}_bn1")
            if stride == 2:
                x = self.add_resnet_conv(x, f"{name}_skip", channels, kernel_size=1, stride=2)
                x = self.add_batch_norm(x, f"{name}_skip_bn")
            x = self.add_layer(layers.ReLU, self.add_layer(layers.Add, [y, x]))
        x = self.add_layer(layers.GlobalAvgPool2D, x)
        initializer = keras.initializers.RandomNormal(stddev=0.01, seed=next(self.seeds))
        return self.add_layer(layers.Dense, x, outputs, kernel_initializer=initializer, name="head")

    def add_vgg(self, x: KerasTensor) -> KerasTensor:
        config = self.config
        width, use_norm = config.width or 64, config.network.endswith("_bn")
        for stage, layer_count in enumerate(_VGG_STAGES[int(config.network[3:5])]):
            channels = width * 2 ** min(stage, 3)
            for index in range(layer_count):
                initializer = keras.initializers.LecunNormal(next(self.seeds))
                options = {"kernel_initializer": initializer, "name": f"stage{stage}_conv{index}"}
                x = self.add_layer(layers.Conv2D, x, channels, 3, 1, "same", **options)
                if use_norm:
                    x = self.add_batch_norm(x, f"stage{stage}_bn{index}")
                x = self.add_layer(layers.ReLU, x)
            x = self.add_layer(layers.MaxPool2D, x, 2)
        x = self.add_layer(layers.Permute, x, (3, 1, 2))
        x = self.add_layer(layers.Flatten, x, data_format="channels_last")
        for index in range(2):
            x = self.add_dense(x, f"dense{index}", 512, "relu")
            if not use_norm:
                x = self.add_layer(layers.Dropout, x, 0.5, seed=next(self.seeds))
        return self.add_dense(x, "head", config.outputs)

    def add_layer(self, layer_class: type, x: Any, *args: Any, **kwargs: Any) -> KerasTensor:
        if layer_class in _SPATIAL_LAYERS:
            kwargs["data_format"] = "channels_last"
        return layer_class(*args, dtype=self.dtype, **kwargs)(x)

    def add_dense(
        self, x: KerasTensor, name: str, units: int, activation: str | None = None
    ) -> KerasTensor:
        initializer = keras.initializers.LecunNormal(next(self.seeds))
        options = {"kernel_initializer": initializer, "name": name}
        return self.add_layer(layers.Dense, x, units, activation, **options)

    def add_batch_norm(self, x: KerasTensor, name: str) -> KerasTensor:
        return self.add_layer(layers.BatchNormalization, x, momentum=0.9, epsilon=1e-5, name=name)

    def add_resnet_conv(
        self, x: KerasTensor, name: str, width: int, kernel_size: int = 3, stride: int = 1
    ) -> KerasTensor:
        if kernel_size == 3 and stride == 2:  # "same" would pad only the bottom and the right
            x = self.add_layer(layers.ZeroPadding2D, x, 1)
        initializer = keras.initializers.VarianceScaling(
            2, "fan_out", "untruncated_normal", next(self.seeds)
        )
        options = {"use_bias": False, "kernel_initializer": initializer, "name": name}
        padding = "same" if stride == 1 else "valid"
        return self.add_layer(layers.Conv2D, x, width, kernel_size, stride, padding, **options)
