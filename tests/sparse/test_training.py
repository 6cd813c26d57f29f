"""The wrapper and the callback, on user-defined networks."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import kzoo
from kzoo.callbacks import EMA, Checkpoint, Pruning
from kzoo.core.errors import ConfigError
from kzoo.core.state import snapshot_values
from kzoo.models import Sparse
from kzoo.pruning import sparsity_table
from tests.toys import InjectedError, make_toy_recipe

pytestmark = pytest.mark.filterwarnings("ignore:The final pruning")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((24, 6), "float32") + 2
Y = RNG.standard_normal((24, 2), "float32")
WEIGHT_COUNT = 6 * 10 + 10 * 2
FIT_OPTIONS = {"batch_size": 8, "shuffle": False, "verbose": 0}


def build_network(*middle, learning_rate=0.05, **dense_options):
    net = keras.Sequential(
        [keras.Input((6,)), layers.Dense(10, "tanh", **dense_options), *middle, layers.Dense(2)]
    )
    rng = np.random.default_rng(1)
    for variable in net.trainable_variables:
        variable.assign(rng.standard_normal(variable.shape) / 2)
    net.compile(keras.optimizers.SGD(learning_rate, 0.5), "mse")
    return net


def train_weights(sparsity=0.5, **options):
    model = Sparse(build_network(), sparsity, **options)
    model.finishes_fit = False
    model.fit(X, Y, epochs=2, **FIT_OPTIONS)
    return model.network.get_weights()


def assert_close(actual, expected):
    for actual_value, expected_value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_value, expected_value, atol=1e-5)


def count_zeros(net):
    return sparsity_table(net)[-1]["zeros"]


def make_batch_callback(action):
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: action(callback.model)
    )
    return callback


@pytest.mark.once
def test_sparsifiers_match_in_special_cases():
    dual_options = {"penalty": 0.3, "dual_update_steps": 2}
    admm = train_weights(sparsifier="admm", **dual_options)
    assert_close(train_weights(radius=0, penalty_schedule="constant", **dual_options), admm)
    assert_close(train_weights(sparsifier="admm", penalty=0), train_weights(sparsifier="none"))
    assert not np.allclose(admm[0], train_weights(sparsifier="none")[0], atol=1e-3)

    model = Sparse(build_network(), 0.5, sparsifier="safe+", **dual_options)
    model.finishes_fit, model.importance = False, []
    model.fit(X, Y, epochs=2, **FIT_OPTIONS)
    assert_close(model.network.get_weights(), train_weights(**dual_options))


class ActivityTracker(layers.Layer):
    """Adds a loss, and tracks a metric."""

    def __init__(self):
        super().__init__()
        self.size = keras.metrics.Mean(name="size")

    def call(self, x):
        self.add_loss(0.1 * ops.mean(x * x))
        self.size.update_state(ops.mean(ops.abs(x)))
        return x


def test_sparsifier_none_matches_keras_fit():
    def build_regularized():
        extras = {"kernel_regularizer": "l2", "activity_regularizer": "l2"}
        net = build_network(layers.BatchNormalization(), layers.Dropout(0.3, seed=1), **extras)
        net.compile(net.optimizer, "huber", metrics=["mae"], weighted_metrics=["mse"])
        return net

    baseline, model = build_regularized(), Sparse(build_regularized(), sparsifier="none")
    baseline.jit_compile = model.jit_compile  # on tensorflow, XLA uses a different generator
    arguments = {
        "sample_weight": np.linspace(0, 2, 24),
        "validation_data": (X[:8], Y[:8]),
        **FIT_OPTIONS,
    }
    expected = baseline.fit(X, Y, epochs=2, **arguments).history
    actual = model.fit(X, Y, epochs=2, **arguments).history
    assert len(expected) == 6
    assert_close([actual[name] for name in expected], expected.values())
    assert_close(model.network.get_weights(), baseline.get_weights())


def test_safe_perturbs_by_radius_reuses_dropout_mask_and_updates_metrics_once():
    class Scale(layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight((1, 40), "ones", name="kernel")

        def call(self, x):
            return x * self.kernel

    stack = [keras.Input((40,)), Scale(), layers.Dropout(0.5), ActivityTracker()]
    net = keras.Sequential(stack)
    model = Sparse(net, 0.5, radius=0.3, penalty=0, steps=1)
    model.compile(keras.optimizers.SGD(1.0), "mse")
    logs = model.train_on_batch(np.ones((1, 40), "float32"), np.zeros((1, 40)), return_dict=True)
    # The loss is 1.1 times the mean of (2·mask·w)², so each retained weight's gradient is 0.22·w.
    w = net.get_weights()[0].ravel()
    retained = w != 1
    assert 5 < retained.sum() < 35
    assert logs["size"] == pytest.approx(2 * retained.mean())
    np.testing.assert_allclose(
        w[retained], 1 - 0.22 * (1 + 0.3 / np.sqrt(retained.sum())), rtol=1e-5
    )

    model.train_on_batch(np.zeros((1, 40), "float32"), np.zeros((1, 40)))
    np.testing.assert_equal(net.get_weights()[0].ravel(), w)  # a zero gradient gives no NaN


def test_duals_update_every_k_steps_and_fit_prunes_and_recalibrates():
    net = build_network(layers.BatchNormalization(momentum=0.9))
    model, snapshots = Sparse(net, 0.6, dual_update_steps=2, ema_decay=0.99), []
    first_batch_mean = ops.convert_to_numpy(net.layers[0](X[:8])).mean(0)
    recorder = make_batch_callback(
        lambda m: snapshots.append(
            snapshot_values([net.weights[0], m.z[0], m.u[0], net.weights[4]])
        )
    )
    ema = EMA(0.9)
    model.fit(X, Y, epochs=2, callbacks=[recorder, ema], **FIT_OPTIONS)
    np.testing.assert_allclose(snapshots[0][3], 0.1 * first_batch_mean, atol=1e-6)
    for step in range(1, 6):
        (w, z, u, _), (_, old_z, old_u, _) = snapshots[step], snapshots[step - 1]
        if step % 2:
            assert not (z * u).any()
            np.testing.assert_allclose(z + u, w + old_u, atol=1e-6)
        else:
            np.testing.assert_equal((z, u), (old_z, old_u))

    def assert_pruned(pruned):
        assert count_zeros(pruned) == int(0.6 * WEIGHT_COUNT)
        hidden = ops.convert_to_numpy(pruned.layers[0](X))
        assert_close(
            pruned.get_weights()[4:6], [hidden.mean(0), hidden.reshape(3, 8, 10).var(1).mean(0)]
        )

    assert_pruned(net)
    assert_pruned(model.averaged().network)
    with ema.applied():
        assert_pruned(net)

    model.save("model.keras")
    loaded = keras.saving.load_model("model.keras")
    for instance in (model, loaded):
        instance.fit(X, Y, **FIT_OPTIONS)
    assert_close(loaded.get_weights(), model.get_weights())


@pytest.mark.once
def test_iht_regrows_weights_and_gmp_does_not():
    def regrows_weights(sparsifier):
        net, snapshots = build_network(learning_rate=0.3), []
        recorder = make_batch_callback(
            lambda _: snapshots.append(
                np.concatenate([w.ravel() == 0 for w in net.get_weights()[::2]])
            )
        )
        Sparse(net, 0.9, sparsifier=sparsifier).fit(
            X, Y, epochs=4, callbacks=[recorder], **FIT_OPTIONS
        )
        np.testing.assert_equal(
            np.sum(snapshots, 1), np.floor(0.9 * (1 - (1 - np.arange(12) / 12) ** 3) * WEIGHT_COUNT)
        )
        assert count_zeros(net) == 72
        return (np.array(snapshots[:-1]) & ~np.array(snapshots[1:])).any()

    assert not regrows_weights("gmp")
    assert regrows_weights("iht")


def test_callback_matches_gmp_and_masks_emas():
    net, ema, snapshots = build_network(), EMA(0.99), []
    recorder = make_batch_callback(
        lambda _: snapshots.append(np.count_nonzero(ema.average.weights[0].numpy() == 0))
    )
    net.fit(X, Y, epochs=3, callbacks=[Pruning(0.5), ema, recorder], **FIT_OPTIONS)
    model = Sparse(build_network(), 0.5, sparsifier="gmp", schedule_share=0.75)
    model.fit(X, Y, epochs=3, **FIT_OPTIONS)
    assert_close(net.get_weights(), model.network.get_weights())
    assert snapshots[-1] == np.count_nonzero(net.get_weights()[0] == 0) > 0
    with ema.applied():
        assert count_zeros(net) == WEIGHT_COUNT // 2


@pytest.mark.once
def test_final_pruning_runs_after_other_callbacks():
    net = build_network(layers.BatchNormalization())
    net.compile(keras.optimizers.Adam(use_ema=True), "mse")
    dense_weights = net.get_weights()
    stopper = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: setattr(net, "stop_training", True),
        on_train_end=lambda logs: net.set_weights(dense_weights),
    )
    assert net.fit(X, Y, epochs=50, callbacks=[Pruning(0.8), stopper], **FIT_OPTIONS).epoch == [0]
    assert count_zeros(net) == 64
    assert_close(net.get_weights()[4:5], [ops.convert_to_numpy(net.layers[0](X)).mean(0)])


@pytest.mark.once
@pytest.mark.parametrize("wrapped", [False, True])
def test_resume_matches_uninterrupted_run(wrapped):
    def fit_network(directory, *extra_callbacks):
        net = build_network()
        model, pruning = (
            (Sparse(net, 0.7, dual_update_steps=2), []) if wrapped else (net, [Pruning(0.7)])
        )
        model.fit(
            X,
            Y,
            epochs=4,
            callbacks=[*pruning, Checkpoint(directory), *extra_callbacks],
            **FIT_OPTIONS,
        )
        return net.get_weights()

    def raise_at_epoch_2(epoch, logs):
        if epoch == 2:
            raise InjectedError

    with pytest.raises(InjectedError):
        fit_network("resumed", keras.callbacks.LambdaCallback(on_epoch_begin=raise_at_epoch_2))
    np.testing.assert_equal(fit_network("resumed"), fit_network("uninterrupted"))


@pytest.mark.once
def test_callback_prunes_recipe_model_and_its_ema():
    run = make_toy_recipe({"monitor.every_steps": 5}).fit("run", [Pruning(0.5)])
    assert sparsity_table(run.model)[-1]["sparsity"] == 0.5


@pytest.mark.once
def test_generator_with_multiple_inputs_and_outputs():
    a, b = keras.Input((6,), name="a"), keras.Input((6,), name="b")
    hidden = layers.BatchNormalization()(layers.Dense(10, name="shared")(a + b))
    outputs = {"p": layers.Dense(2)(hidden), "q": layers.Dense(2)(hidden)}
    net = keras.Model({"a": a, "b": b}, outputs)
    model = Sparse(net, 0.5, sparsifier="safe+", scope="layerwise")
    model.compile("adam", {"p": "mse", "q": "mae"}, metrics={"q": "mse"}, micro_batch_size=4)

    def generate_batches():
        for i in (0, 8, 16):
            yield dict.fromkeys("ab", X[i : i + 8]), dict.fromkeys("pq", Y[i : i + 8])

    with pytest.raises(ConfigError, match="steps_per_epoch"):
        model.fit(generate_batches(), shuffle=False, verbose=0)
    logs = model.fit(generate_batches(), steps_per_epoch=3, shuffle=False, verbose=0).history
    assert model.step == 3
    assert logs["loss"][0] == pytest.approx(logs["p_loss"][0] + logs["q_loss"][0])
    assert [row["sparsity"] for row in sparsity_table(net)] == [0.5] * 4
    assert_close(
        net.get_weights()[4:5], [ops.convert_to_numpy(net.get_layer("shared")(2 * X)).mean(0)]
    )

    net.get_layer("shared").trainable = False
    with pytest.raises(ConfigError, match="frozen"):
        model.fit(generate_batches(), steps_per_epoch=3)


def test_float16_micro_batches_match_float32_and_skip_overflows():
    expected = train_weights(penalty=0.1)
    net = build_network(dtype="mixed_float16")
    model = Sparse(net, 0.5, penalty=0.1, steps=6)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05, 0.5), 2.0**8)
    model.compile(optimizer, micro_batch_size=2)
    model.finishes_fit = False
    model.fit(X, Y, epochs=2, **FIT_OPTIONS)
    actual = net.get_weights()
    for actual_value, expected_value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_value, expected_value, atol=2e-3)

    optimizer.dynamic_scale.assign(2.0**40)
    model.fit(X, Y, **FIT_OPTIONS)
    np.testing.assert_equal(net.get_weights(), actual)
    assert optimizer.dynamic_scale.numpy() == 2.0**37


@pytest.mark.once
def test_keras_application_is_pruned_and_exported():
    net = keras.applications.MobileNet((32, 32, 3), 0.25, weights=None, classes=3)
    net.compile("adam", "sparse_categorical_crossentropy")
    Sparse(net, 0.8).fit(RNG.random((8, 32, 32, 3), "float32"), np.arange(8) % 3, **FIT_OPTIONS)
    total = sparsity_table(net)[-1]
    assert total["zeros"] == int(0.8 * total["entries"]) > 100_000
    kzoo.pruning.export(net, "pruned.keras")
    np.testing.assert_equal(
        keras.saving.load_model("pruned.keras").get_weights(), net.get_weights()
    )
