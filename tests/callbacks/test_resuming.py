"""`Checkpoint` restores all state into the same experiment, and `EMA` follows updates."""

import errno
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.callbacks import EarlyStopping, LambdaCallback

from kzoo.callbacks import EMA, Checkpoint
from kzoo.core.errors import ConfigError, RunError
from kzoo.core.metric_modes import infer_mode
from kzoo.core.state import snapshot_values
from tests.callbacks.test_callbacks import fit
from tests.toys import Toy, ToyConfig, make_images

once = pytest.mark.once


def build_model(optimizer=None, loss="mse", activation="tanh", merge=ops.add, **options):
    """Every call generates other layer names and initial weights."""
    inputs = keras.Input((3,))
    hidden = merge(layers.Dense(3, activation)(inputs), inputs)
    model = keras.Model(inputs, layers.Lambda(lambda x: 2 * x)(layers.Dense(1)(hidden)))
    model.compile(optimizer or keras.optimizers.SGD(1e-3), loss, **options)
    return model


def log_values(name, values):
    return LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update({name: values[epoch]}))


def test_every_optimizer_is_restored_even_if_unbuilt():
    def fit_model(directory, epochs):
        keras.utils.set_random_seed(0)
        model = build_model()
        model.critic_optimizers = {"a": keras.optimizers.Adam(), "b": keras.optimizers.SGD()}

        def update_critic(epoch, logs):
            bias = model.layers[1].bias
            model.critic_optimizers["a"].apply([ops.ones(3) * (epoch + 1)], [bias])

        fit(model, LambdaCallback(on_epoch_end=update_critic), Checkpoint(directory), epochs=epochs)
        return snapshot_values(model.variables + model.critic_optimizers["a"].variables)

    fit_model("resumed", 2)
    np.testing.assert_equal(fit_model("resumed", 3), fit_model("uninterrupted", 3))


def test_only_the_same_experiment_resumes():
    fit(build_model(), Checkpoint("saved"), epochs=1)
    schedule = keras.optimizers.schedules.CosineDecay(1e-3, 9)
    for options, cause in [
        ({"activation": "relu"}, "activation is 'tanh' in the checkpoint and 'relu' now"),
        ({"merge": ops.subtract}, "Subtract"),
        ({"loss": "mae"}, "loss is 'mse' in the checkpoint"),
        ({"optimizer": keras.optimizers.SGD(1e-4)}, "learning_rate"),
        ({"optimizer": keras.optimizers.SGD(schedule)}, "learning_rate"),
        ({"optimizer": keras.optimizers.SGD(1e-3, weight_decay=0.1)}, "weight_decay"),
    ]:
        with pytest.raises(RunError, match=cause):
            fit(build_model(**options), Checkpoint("saved"))
    assert fit(build_model(metrics=["mae"]), Checkpoint("saved"), epochs=2).epoch == [1]


@once
def test_learning_rate_that_a_callback_lowered_is_the_same_experiment():
    def fit_model(model, epochs):
        plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, 1, min_delta=1e9)
        fit(model, plateau, Checkpoint("saved"), epochs=epochs)
        return model

    model = fit_model(fit_model(fit_model(build_model(), 2), 3), 4)
    assert fit_model(build_model(), 5).optimizer.learning_rate.numpy() == pytest.approx(1e-3 / 16)
    model.optimizer.learning_rate = 0.5
    with pytest.raises(RunError, match="learning_rate"):
        fit_model(model, 6)


@once
def test_kzoo_model_resumes_with_any_seed():
    for epochs in (1, 2):
        model = Toy(ToyConfig())
        model.compile("sgd")
        history = model.fit(make_images(), epochs=epochs, callbacks=[Checkpoint("c")], verbose=0)
    assert history.epoch == [1]


@once
def test_early_stop_persists_until_patience_is_raised():
    def fit_model(patience, epochs=9):
        stopper = EarlyStopping("error", patience=patience, restore_best_weights=True, mode="min")
        callbacks = log_values("error", range(99)), stopper, Checkpoint("saved")
        history = fit(build_model(), *callbacks, epochs=epochs)
        return history.epoch, history.model.get_weights()

    epochs, best_weights = fit_model(2)
    assert epochs == [0, 1, 2]
    np.testing.assert_equal(fit_model(2, epochs=20), ([], best_weights))
    np.testing.assert_equal(fit_model(3), ([3], best_weights))


@once
def test_custom_stop_persists_at_an_epoch_end_only():
    class StopAtTarget(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.stop_training = True

    class StopOnTimeout(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            self.model.stop_training = True

    def fit_twice(stopper):
        directory = stopper.__name__
        return [fit(build_model(), stopper(), Checkpoint(directory)).epoch for _ in range(2)]

    assert fit_twice(StopAtTarget) == [[0], []]
    assert fit_twice(StopOnTimeout) == [[0], [1]]


@once
def test_resume_appends_to_csv_log():
    for epochs in (1, 2):
        fit(build_model(), keras.callbacks.CSVLogger("log.csv"), Checkpoint("c"), epochs=epochs)
    assert [line[0] for line in Path("log.csv").read_text().splitlines()] == ["e", "0", "1"]


@once
@pytest.mark.parametrize("is_persistent", [False, True])
def test_read_error_is_not_corruption(is_persistent, monkeypatch):
    fit(build_model(), Checkpoint("saved"), epochs=2)
    paths, open_member = sorted(Path("saved").glob("*.npz")), zipfile.ZipFile.open
    failures = [OSError(errno.EIO, "Input/output error")] * (99 if is_persistent else 1)

    def fail_to_open(archive, name, mode="r", **options):
        if failures and mode == "r":
            raise failures.pop()
        return open_member(archive, name, mode, **options)

    monkeypatch.setattr(zipfile.ZipFile, "open", fail_to_open)
    if is_persistent:
        with pytest.raises(RunError, match=r"Cannot read .* Input/output error"):
            fit(build_model(), Checkpoint("saved"))
    else:
        assert fit(build_model(), Checkpoint("saved")).epoch == [2]
    assert all(path.exists() for path in paths)


def test_direction_comes_from_the_compiled_metric():
    metrics = [keras.metrics.R2Score(name="fit"), keras.metrics.MeanAbsoluteError(name="accuracy")]
    model, checkpoint = build_model(metrics=metrics), Checkpoint("saved", monitor="fit")
    history = fit(model, checkpoint).history
    assert checkpoint._manager.best["score"] == max(history["fit"]) > min(history["fit"])
    assert infer_mode("val_accuracy", model) == "min"


@once
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("val_top_5_accuracy", "max"),
        ("val_hole_psnr", "max"),
        ("is_2k", "max"),
        ("val_recovery_error", "min"),
        ("fd_accuracy_net_2k", "min"),
        ("psnr_loss", None),
        ("score", None),
    ],
)
def test_direction_comes_from_the_name(name, expected):
    assert infer_mode(name) == expected


def test_unknown_metric_is_rejected_before_the_first_step():
    for monitor, callbacks in [("val_loss", []), ("mse", []), ("x", [log_values("x", [1])])]:
        model = build_model(metrics=["mae"])
        with pytest.raises(ConfigError, match=f"'{monitor}'"):
            fit(model, *callbacks, Checkpoint("saved", monitor=monitor))
        assert model.optimizer.iterations.numpy() == 0


@once
def test_metric_that_no_callback_logs_is_rejected_after_saving():
    with pytest.raises(ConfigError, match="Did you mean 'accuracy'"):
        fit(build_model(), log_values("accuracy", [1.0]), Checkpoint("saved", monitor="acc"))
    assert len(list(Path("saved").glob("*.npz"))) == 1


@once
def test_changed_monitor_is_not_compared_with_the_old_one():
    for monitor, epochs in (("error", 2), ("distance", 3)):
        logs = log_values("error", [0.1, 0.2, 0.3]), log_values("distance", [9.0, 7.0, 8.0])
        saver = keras.callbacks.ModelCheckpoint(
            "{epoch}.weights.h5", monitor, save_best_only=True, save_weights_only=True, mode="min"
        )
        checkpoint = Checkpoint("saved", monitor=monitor)
        fit(build_model(), *logs, saver, checkpoint, epochs=epochs)
    assert checkpoint._manager.best == {"step": 8, "score": 7.0}
    assert saver.best == 8.0


@pytest.mark.parametrize(
    ("accumulation_steps", "steps_per_execution", "dtype"),
    [(5, 1, "float32"), (None, 4, "float32"), (None, 1, "bfloat16")],
)
def test_ema_updates_once_per_optimizer_update(accumulation_steps, steps_per_execution, dtype):
    """The first update takes the weight from 1 to 1.25, where it stays."""
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype=dtype)
    model, ema = keras.Sequential([keras.Input((1,)), dense]), EMA(0.99)
    optimizer = keras.optimizers.SGD(0.5, gradient_accumulation_steps=accumulation_steps)
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
    model.fit(np.ones((40, 1)), np.full((40, 1), 1.25), batch_size=1, callbacks=[ema], verbose=0)
    expected = 1.25 - 0.25 * 0.99 ** (40 // (accumulation_steps or 1))
    assert ema.get_state()["weights"][0].item() == pytest.approx(expected, abs=1e-5)


def test_built_in_ema_follows_gradient_accumulation():
    model, ema = Toy(ToyConfig(), seed=0, ema_decay=0.5), EMA(0.5)
    model.compile(keras.optimizers.SGD(1.0, gradient_accumulation_steps=3))
    initial = model.network.get_weights()[0]
    model.fit(make_images(10), batch_size=2, callbacks=[ema], verbose=0)  # one update
    expected = (initial + model.network.get_weights()[0]) / 2
    np.testing.assert_allclose(model.averaged().network.get_weights()[0], expected, atol=1e-6)
    with ema.applied():
        np.testing.assert_allclose(model.network.get_weights()[0], expected, atol=1e-6)
