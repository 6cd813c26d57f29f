"""Batch norm recalibration, against the statistics that Keras' own updates converge to."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from kzoo.callbacks import Pruning
from kzoo.core.errors import ConfigError
from kzoo.models import Sparse
from kzoo.pruning import prune
from tests.sparse.test_training import FIT_OPTIONS, X, Y


class RepeatedNorm(keras.Model):
    """Calls one batch norm three times, one in inference mode, and one never."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(4)
        self.repeated, self.fixed, self.unused = (
            layers.BatchNormalization(momentum=0.5) for _ in range(3)
        )
        self.unused.build((None, 4))

    def call(self, x, training=False):
        parts = [self.repeated(self.dense(x[:, i] + i), training=training) for i in range(3)]
        return self.fixed(sum(parts), training=False)


def build_masked(layer):
    return keras.Sequential([keras.Input((3, 2)), layers.Masking(), layers.Dense(4), layer])


def build_time_distributed():
    return build_masked(layers.TimeDistributed(layers.BatchNormalization(momentum=0.5)))


def build_renormalized():
    return build_masked(layers.BatchNormalization(momentum=0.5, renorm=True, renorm_momentum=0.5))


@pytest.mark.parametrize("build", [RepeatedNorm, build_time_distributed, build_renormalized])
def test_recalibration_matches_converged_training_statistics(build):
    x, net = X.reshape(-1, 3, 2).copy(), build()
    x[::2, 2] = 0
    for _ in range(25):
        net(x, training=True)
    expected = net.get_weights()
    for variable in net.non_trainable_weights:
        if variable.numpy().std() > 0:  # the layers that training has updated
            variable.assign(ops.ones(variable.shape))
    prune(net, 0.0, x)
    for actual_value, expected_value in zip(net.get_weights(), expected, strict=True):
        np.testing.assert_allclose(actual_value, expected_value, atol=1e-4)


@pytest.mark.once
def test_custom_step_skips_recalibration_or_is_rejected():
    class Rescaling(keras.Sequential):
        def train_step(self, *args):  # on jax, the state comes first
            x, y = args[-1][:2]
            return super().train_step(*args[:-1], (x / 100, y))

    net = Rescaling([keras.Input((6,)), layers.BatchNormalization(momentum=0), layers.Dense(2)])
    net.compile("sgd", "mse")
    net.fit(X, Y, callbacks=[Pruning(0.5)], batch_size=24, verbose=0)
    np.testing.assert_allclose(net.layers[0].moving_mean.numpy(), X.mean(0) / 100, rtol=1e-4)
    with pytest.raises(ConfigError, match="overrides `train_step`"):
        Sparse(net, 0.5).fit(X, Y, **FIT_OPTIONS)
