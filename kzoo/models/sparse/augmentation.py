"""Data augmentation for `SparseClassifier`."""

import keras
import numpy as np
from keras import layers, ops

from kzoo.core.backend import Tensor
from kzoo.core.keras_internals import flatten_layers
from kzoo.core.noise import Noise
from kzoo.models.sparse.config import SparseClassifierConfig


class Augmentation(keras.Layer):
    """Crops and flips with per-example noise, then applies RandAugment, MixUp and CutMix."""

    def __init__(self, config: SparseClassifierConfig, rng: np.random.Generator) -> None:
        super().__init__(name="augmentation", dtype="float32")
        self.config = config
        layer_settings = [
            (layers.RandAugment, "factor", config.rand_augment),
            (layers.MixUp, "alpha", config.mix_up),
            (layers.CutMix, "factor", config.cut_mix),
        ]
        options = {"data_format": "channels_last", "dtype": "float32"}
        self.stock = [  # `.keras` files store this attribute's name
            layer_class(**{name: value}, seed=int(rng.integers(2**30)), **options)
            for layer_class, name, value in layer_settings
            if value
        ]
        for layer in flatten_layers(self):
            layer.built = True

    def augment_batch(self, images: Tensor, targets: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Augments float pixels from 0 to 255, and their `(batch, outputs)` targets."""
        config, padding = self.config, self.config.crop_padding
        if padding:
            mean = ops.array(255 * np.array(config.pixel_mean), "float32")
            images = ops.pad(images - mean, [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)]) + mean
        if padding or config.random_flip:
            height, width, channels = config.image_shape
            top, left = (noise.integers(name, 2 * padding + 1)[:, None] for name in ("top", "left"))
            columns = ops.arange(width, dtype="int32")
            if config.random_flip:
                columns = ops.where(noise.uniform("flip", (1,)) < 0.5, width - 1 - columns, columns)
            rows = top + ops.arange(height, dtype="int32")
            indices = rows[:, :, None] * (width + 2 * padding) + (left + columns)[:, None]
            flat = ops.reshape(images, (images.shape[0], -1, channels))
            cropped = ops.take_along_axis(flat, ops.reshape(indices, (-1, height * width, 1)), 1)
            images = ops.reshape(cropped, (-1, height, width, channels))
        for layer in self.stock:
            transformation = layer.get_random_transformation(images)
            images = ops.reshape(layer.transform_images(images, transformation), images.shape)
            targets = ops.reshape(layer.transform_labels(targets, transformation), targets.shape)
        return images, targets
