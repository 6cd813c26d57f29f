"""`FID` in Keras' `fit`, with a custom model and sampler."""

import keras
import numpy as np
import pytest

from kzoo.callbacks import EMA, FID
from kzoo.core.errors import ConfigError, DataError
from kzoo.core.state import snapshot_values
from kzoo.metrics import KerasFeatures, Statistics
from kzoo.metrics.frechet import Gaussian
from tests.toys import build_feature_model, make_images


@pytest.fixture(scope="module")
def network():
    return KerasFeatures(build_feature_model((4, 4, 1)))


def train_generator(network, use_fid, use_ema=False):
    """Returns the history, the final state, the sampler's last kernel and the EMA kernel."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dropout(0.3), keras.layers.Dense(16, "tanh")]
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Reshape((4, 4, 1))])
    model.compile(keras.optimizers.Adam(0.1, use_ema=use_ema, ema_momentum=0.8), "mse")
    ema, sampled_kernels = EMA(0.8), [None]

    def sampler(count, seed):
        sampled_kernels.append(snapshot_values(model.weights)[0])
        return model(keras.random.normal((count, 3)), training=True)

    real_images = make_images()
    fid = FID(
        real_images, 300, sampler=sampler, value_range=(-1, 1), network=network, every_epochs=2
    )
    x = np.random.default_rng(0).normal(size=(len(real_images), 3))
    callbacks = [fid] if use_fid else []
    if not use_ema:
        callbacks.append(ema)
    history = model.fit(x, real_images / 127.5 - 1, 11, 3, verbose=0, callbacks=callbacks).history
    kernel = snapshot_values((model if use_ema else ema.average).weights)[0]
    state = snapshot_values(model.variables + model.optimizer.variables)
    return history, state, sampled_kernels[-1], kernel


@pytest.mark.parametrize("use_ema", [False, True])
def test_fid_uses_ema_weights_and_does_not_affect_training(network, use_ema):
    history, state, actual_kernel, ema_kernel = train_generator(network, True, use_ema)
    assert len(history["fd_tiny_300"]) == len(history["kid_tiny_300"]) == 2
    np.testing.assert_equal(actual_kernel, ema_kernel)
    np.testing.assert_equal(state, train_generator(network, False, use_ema)[1])


@pytest.mark.once
def test_invalid_arguments_are_rejected_before_training(network):
    foreign = Statistics(Gaussian(np.zeros(6), np.eye(6)), "foreign.npz")
    with pytest.raises(DataError, match="does not record"):
        FID(foreign, network=network)
    with pytest.raises(ConfigError, match="`sampler`"):
        FID(make_images(), network=network).set_model(build_feature_model((4, 4, 1)))
