"""The family's model, which the registry imports on first use."""

import keras
import numpy as np
from keras import ops

from kzoo.core.model import Model, portable
from kzoo.core.pixels import to_signed_unit, to_uint8

from . import PrototypesConfig


@keras.saving.register_keras_serializable("kzoo_prototypes")
class Prototypes(Model):
    config_class = PrototypesConfig

    def create_layers(self, rng):
        shape = self.config.num_classes, *self.config.image_shape
        self.prototypes = self.add_weight(shape=shape, initializer="zeros", name="prototypes")

    def compute_error(self, images, labels):
        x = to_signed_unit(images, self.config.image_shape)
        prototypes = ops.take(self.prototypes.value, ops.cast(labels, "int32"), axis=0)
        return ops.mean(ops.square(prototypes - x))

    @portable
    def train_step(self, images, labels):
        return self.minimize(lambda: (self.compute_error(images, labels), {}))

    @portable
    def test_step(self, images, labels):
        return {"loss": self.compute_error(images, labels)}

    def sample(self, count, seed=0, progress=True):
        means = self.prototypes.numpy()[np.arange(count) % self.config.num_classes]
        return to_uint8(np.random.default_rng(seed).normal(means, self.config.noise_std))
