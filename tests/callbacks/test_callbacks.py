"""`EMA` and `Checkpoint` on a standard Keras model, under Keras' `fit`."""

from pathlib import Path

import keras
import numpy as np
import pytest

from kzoo.callbacks import EMA, Checkpoint
from kzoo.core.errors import ConfigError, RunError
from kzoo.core.state import snapshot_values
from tests.toys import InjectedError

X = np.random.default_rng(0).normal(5, 1, (16, 3)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


def build_network(learning_rate=None, width=4):
    """Returns a compiled model whose weights `fit` has yet to create."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            layers.BatchNormalization(momentum=0.9),
            layers.Dense(width),
            layers.Dropout(0.3),
            layers.Dense(1),
        ]
    )
    learning_rate = (
        keras.optimizers.schedules.CosineDecay(0.05, 12) if learning_rate is None else learning_rate
    )
    model.compile(keras.optimizers.Adam(learning_rate), "mse")
    return model


def fit(model, *callbacks, epochs=3, **kwargs):
    return model.fit(
        X, Y, batch_size=4, epochs=epochs, verbose=0, callbacks=list(callbacks), **kwargs
    )


class CrashAt(keras.callbacks.Callback):
    def __init__(self, step):
        self.remaining_steps = step

    def on_train_batch_end(self, batch, logs=None):
        self.remaining_steps -= 1
        if not self.remaining_steps:
            raise InjectedError


def test_ema_matches_recurrence():
    model, ema, kernels = build_network(), EMA(0.8), []

    class KernelRecorder(keras.callbacks.Callback):
        def on_train_batch_end(self, batch=None, logs=None):
            kernels.append(snapshot_values(self.model.weights)[-2])

        def on_train_begin(self, logs=None):
            self.on_train_batch_end()

    fit(model, ema, KernelRecorder())
    expected = kernels[0]
    for kernel in kernels[1:]:
        expected = 0.8 * expected + 0.2 * kernel
    with ema.applied():
        np.testing.assert_allclose(model.get_weights()[-2], expected, atol=1e-6)
    np.testing.assert_array_equal(model.get_weights()[-2], kernels[-1])


def test_ema_starts_at_initial_weights_and_includes_batch_norm():
    model, ema = build_network(learning_rate=0.0), EMA(0.9)
    x, y = np.tile(X, (50, 1)), np.tile(Y, (50, 1))
    model.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=[ema])
    with ema.applied():
        assert model.layers[0].gamma.numpy().tolist() == [1, 1, 1]
        np.testing.assert_allclose(model.layers[0].moving_mean.numpy(), X.mean(axis=0), atol=0.15)


def test_applying_ema_does_not_change_training():
    ema = EMA(0.5)

    class UseEMA(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            with ema.applied() as averaged:
                averaged.predict(X[:2], verbose=0)
                averaged.save_weights("average.weights.h5")

    expected = fit(build_network(), epochs=1).model
    np.testing.assert_equal(
        fit(build_network(), ema, UseEMA(), epochs=1).model.get_weights(), expected.get_weights()
    )


def test_resume_matches_uninterrupted_fit():
    def fit_and_get_state(directory, *callbacks):
        model, ema = build_network(), EMA(0.9)
        history = fit(model, Checkpoint(directory), ema, *callbacks)
        return (
            history.epoch,
            snapshot_values(model.variables + model.optimizer.variables),
            ema.get_state(),
        )

    uninterrupted = fit_and_get_state("uninterrupted")
    with pytest.raises(InjectedError):
        fit_and_get_state("interrupted", CrashAt(7))
    resumed, finished = fit_and_get_state("interrupted"), fit_and_get_state("interrupted")
    assert (resumed[0], finished[0]) == ([1, 2], [])
    np.testing.assert_equal(resumed[1:], uninterrupted[1:])
    np.testing.assert_equal(finished[1:], uninterrupted[1:])


@pytest.mark.once
def test_resume_retains_best_checkpoint():
    class IncreasingLoss(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["val_loss"] = 1.0 + epoch

    def train(epochs):
        checkpoint = Checkpoint("saved", keep=2)
        best = keras.callbacks.ModelCheckpoint("best{epoch}.keras", save_best_only=True)
        fit(
            build_network(),
            checkpoint,
            IncreasingLoss(),
            best,
            epochs=epochs,
            validation_data=(X, Y),
        )
        return checkpoint

    train(1)
    checkpoint = train(4)
    assert [path.name for path in Path().glob("best*")] == ["best1.keras"]
    assert sorted(int(path.stem[5:]) for path in Path("saved").glob("*.npz")) == [4, 12, 16]
    checkpoint.restore_best()
    np.testing.assert_equal(
        checkpoint.model.get_weights(), keras.saving.load_model("best1.keras").get_weights()
    )


def test_rejects_other_architecture_and_invalid_decay():
    fit(build_network(), Checkpoint("saved"), epochs=1)
    with pytest.raises(RunError, match=r"another model.*units is 4 in the checkpoint and 5 now"):
        fit(build_network(width=5), Checkpoint("saved"))
    with pytest.raises(ConfigError, match="decay=1"):
        EMA(1)
