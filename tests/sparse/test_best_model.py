"""The best or restored model of a pruning `fit` has the target sparsity, and was trained at it."""

import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers
from keras.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

import kzoo
from kzoo.callbacks import Checkpoint, Pruning
from kzoo.core.errors import ConfigError, RunError
from kzoo.models import Sparse
from kzoo.pruning import sparsity_table
from tests.sparse.test_training import (
    FIT_OPTIONS,
    WEIGHT_COUNT,
    X,
    Y,
    build_network,
    count_zeros,
    make_batch_callback,
)

pytestmark = pytest.mark.filterwarnings("ignore:The final pruning")

TARGET_ZERO_COUNT = int(0.8 * WEIGHT_COUNT)
VALIDATION_OPTIONS = {"validation_data": (X, Y), "batch_size": 8, "verbose": 0}


def set_up_pruning(method, net, **options):
    """Returns the model to fit, and the callbacks that prune it."""
    if method == "callback":
        return net, [Pruning(0.8, **options)]
    return Sparse(net, 0.8, sparsifier=method, **options), []


def get_zero_mask(net):
    return np.concatenate([w.numpy().ravel() == 0 for w in net.weights if w.name == "kernel"])


def compute_loss(net):
    return np.mean(np.square(keras.ops.convert_to_numpy(net(X)) - Y))


def mark_once(*values):
    return [pytest.param(value, marks=pytest.mark.once) for value in values]


@pytest.mark.parametrize("method", ["callback", "safe", *mark_once("gmp", "iht", "admm", "safe+")])
def test_every_best_model_is_the_validated_pruned_network(method):
    net, checkpoint = build_network(layers.BatchNormalization()), Checkpoint("saved")
    model, callbacks = set_up_pruning(method, net)
    stopper = EarlyStopping(patience=1, restore_best_weights=True)
    saver = ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True)
    callbacks = [stopper, *callbacks, checkpoint, saver]
    losses = model.fit(X, Y, epochs=8, callbacks=callbacks, **VALIDATION_OPTIONS).history[
        "val_loss"
    ]
    assert stopper.best_epoch >= (7 if method in ("gmp", "iht") else 5)

    def assert_pruned_with_loss(expected_loss):
        assert count_zeros(net) == TARGET_ZERO_COUNT
        assert compute_loss(net) == pytest.approx(expected_loss, rel=1e-4)

    assert_pruned_with_loss(losses[stopper.best_epoch])
    model.load_weights("best.weights.h5")
    assert_pruned_with_loss(saver.best)
    checkpoint.restore_best()
    assert_pruned_with_loss(saver.best)
    first_selectable = {"callback": 6, "gmp": 7, "iht": 7}.get(method, 0)
    assert saver.best == min(losses[first_selectable:])


@pytest.mark.once
@pytest.mark.parametrize("method", ["callback", "gmp", "safe"])
def test_validation_measures_pruned_network_and_preserves_weights(method):
    def fit_network(stop_epoch, **options):
        net = build_network(layers.BatchNormalization())
        model, callbacks = set_up_pruning(method, net)
        stop = LambdaCallback(
            on_epoch_end=lambda epoch, logs: setattr(model, "stop_training", epoch == stop_epoch)
        )
        batches = ((X[i % 3 :: 3], Y[i % 3 :: 3]) for i in range(12))
        options |= {"epochs": 4, "steps_per_epoch": 3, "shuffle": False, "verbose": 0}
        return net, model.fit(batches, callbacks=[*callbacks, stop], **options).history

    net, history = fit_network(None, validation_data=(X, Y))
    np.testing.assert_equal(net.get_weights(), fit_network(None)[0].get_weights())
    for epoch in (0, 3):
        assert history["val_loss"][epoch] == pytest.approx(
            compute_loss(fit_network(epoch)[0]), rel=1e-4
        )


@pytest.mark.once
def test_validated_fit_resumes_from_the_unpruned_state():
    def fit_network(directory, epochs):
        net = build_network(layers.BatchNormalization())
        callbacks = [Checkpoint(directory), EarlyStopping(patience=99)]
        Sparse(net, 0.8, steps=12).fit(
            X, Y, epochs=epochs, callbacks=callbacks, **VALIDATION_OPTIONS
        )
        return net.get_weights()

    fit_network("resumed", 2)
    np.testing.assert_equal(fit_network("resumed", 4), fit_network("uninterrupted", 4))


@pytest.mark.once
def test_validation_follows_swapped_ema_weights():
    net = build_network(layers.BatchNormalization())
    net.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse")
    callbacks = [Pruning(0.8), keras.callbacks.SwapEMAWeights()]
    history = net.fit(X, Y, epochs=4, callbacks=callbacks, **VALIDATION_OPTIONS).history
    assert compute_loss(net) == pytest.approx(history["val_loss"][-1], rel=1e-4)


@pytest.mark.parametrize("method", ["callback", "gmp"])
@pytest.mark.parametrize("resume_method", ["same_object", *mark_once("new_object", "checkpoint")])
def test_gmp_never_regrows(method, resume_method):
    net, masks = build_network(), []
    recorder = make_batch_callback(lambda _: masks.append(get_zero_mask(net)))
    model, callbacks = set_up_pruning(
        method, net, **({"steps": 30} if resume_method == "same_object" else {})
    )
    for epochs in (2, 6):
        saver = [Checkpoint("saved")] if resume_method == "checkpoint" else []
        model.fit(X, Y, epochs=epochs, callbacks=[*callbacks, recorder, *saver], **FIT_OPTIONS)
        masks += [] if saver else [get_zero_mask(net)]
        if resume_method != "same_object":
            net = build_network() if saver else net
            model, callbacks = set_up_pruning(method, net)
    assert not (np.array(masks[:-1]) & ~np.array(masks[1:])).any()
    assert masks[-1].sum() >= TARGET_ZERO_COUNT - 1


@pytest.mark.once
def test_zero_initialized_kernel_still_trains():
    net = build_network()
    net.layers[-1].kernel.assign(np.zeros((10, 2)))
    net.fit(X, Y, epochs=4, callbacks=[Pruning(0.3, scope="layerwise")], **FIT_OPTIONS)
    assert [row["zeros"] for row in sparsity_table(net)] == [18, 6, 24]


@pytest.mark.once
def test_incompatible_callbacks_are_rejected():
    with pytest.raises(ConfigError, match="same kernels"):
        Sparse(build_network(), 0.5).fit(X, Y, callbacks=[Pruning(0.9)], **FIT_OPTIONS)
    saver = ModelCheckpoint("best.keras", "loss", save_best_only=True, save_freq=2)
    with pytest.raises(ConfigError, match="save_freq"):
        build_network().fit(X, Y, callbacks=[Pruning(0.9), saver], **FIT_OPTIONS)
    build_network().fit(X, Y, callbacks=[Pruning(0.9), Checkpoint("saved")], **FIT_OPTIONS)
    with pytest.raises(RunError, match=r"pruned to 0\.9"):
        build_network().fit(
            X, Y, epochs=2, callbacks=[Pruning(0.5), Checkpoint("saved")], **FIT_OPTIONS
        )


@pytest.mark.once
@pytest.mark.usefixtures("no_curves")
@pytest.mark.parametrize(("sparsifier", "trained_at_target_step"), [("gmp", 24), ("safe", 32)])
def test_recipe_callbacks_receive_pruned_network(sparsifier, trained_at_target_step):
    fields = {"model.sparsifier": sparsifier, "model.hidden_sizes": [10], "model.sparsity": 0.5}
    fields |= {"model.schedule_share": 0.5, "model.eval_sparsities": [], "monitor.samples": 0}
    fields |= {"train.steps": 40, "monitor.every_steps": 4, "optimizer.decay": "constant"}
    worsening = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(error=float(epoch)))
    stopper = EarlyStopping("error", patience=1, restore_best_weights=True)
    saver = ModelCheckpoint("best.keras", "val_accuracy", save_best_only=True)
    run = kzoo.recipes.digits_safe().override(fields).fit("run", [worsening, stopper, saver])
    assert run.step == trained_at_target_step + 4
    expected_loss = run.history[trained_at_target_step]["val_loss"]
    assert kzoo.load_run("run").evaluate()["loss"] == pytest.approx(expected_loss, rel=1e-5)
    assert sparsity_table(keras.saving.load_model("best.keras"))[-1]["sparsity"] == 0.5
    assert sparsifier != "gmp" or kzoo.load_run("run", best=True).step >= trained_at_target_step


@pytest.mark.once
def test_schedule_memory_does_not_grow_with_steps():
    pruner = Sparse(build_network(), 0.8, sparsifier="gmp").pruner
    tracemalloc.start()
    schedule = pruner.get_schedule(2 * 10**9)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2e7
    counts = [schedule.get_counts(step, np)[0] for step in (0, 9 * 10**8, 2 * 10**9)]
    assert counts == [0, int(0.8 * (1 - 0.55**3) * WEIGHT_COUNT), TARGET_ZERO_COUNT]
