"""Reported sparsities are exact, and no option is ignored."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

import kzoo
from kzoo.callbacks import Pruning
from kzoo.core.errors import ConfigError
from kzoo.models import Sparse
from kzoo.pruning import export, prune, sparsity_table
from kzoo.pruning.schedule import count_pruned
from tests.sparse.test_training import FIT_OPTIONS, X, Y, build_network

pytestmark = pytest.mark.filterwarnings("ignore:The final pruning")


@pytest.mark.once
@given(st.integers(0, 999), st.integers(1, 2 * 10**6), st.sampled_from([float, np.float32]))
def test_counts_are_exact_for_decimal_fractions(numerator, multiple, dtype):
    sparsity = float(dtype(numerator / 1000))
    counts = count_pruned(np.array([1000 * multiple]), np.array([sparsity]))
    assert counts.tolist() == [numerator * multiple]


def test_gradual_pruning_reaches_the_exact_count():
    net = keras.Sequential([keras.Input((9,)), layers.Dense(10)])
    model = Sparse(net, 0.7, sparsifier="gmp", schedule_share=0.5, steps=2)
    model.compile("sgd", "mse")
    for _ in range(2):
        model.train_on_batch(np.ones((2, 9)), np.ones((2, 10)))
    assert np.count_nonzero(net.get_weights()[0] == 0) == 63


@pytest.mark.once
def test_table_counts_effective_kernels_and_lists_other_weights():
    keras.utils.set_random_seed(0)
    embedding = layers.Embedding(5, 4, name="table")
    dense_layers = [layers.Dense(4, name=name, bias_initializer="ones") for name in ("a", "b", "c")]
    net = keras.Sequential([keras.Input((), dtype="int32"), embedding, *dense_layers])
    prune(net, 0.5, scope="layerwise")
    dense_layers[1].enable_lora(2, b_initializer="ones")
    dense_layers[2].quantize("int8")
    *rows, total = sparsity_table(net)
    assert [(row["zeros"], row["prunable"]) for row in rows] == [(8, True), (0, False), (8, False)]
    assert {"table/embeddings", "a/bias", "b/kernel", "c/kernel"} <= set(total["not_prunable"])
    assert "a/kernel" not in total["not_prunable"]

    export(net, "net.keras")
    weights = keras.saving.load_model("net.keras").weights
    values = [ops.convert_to_numpy(v).ravel() for v in weights if "lora" not in v.name]
    assert total["model_sparsity"] == np.mean(np.concatenate(values) == 0)
    assert total["sparsity"] == 16 / 48


@pytest.mark.once
def test_table_excludes_training_state():
    total = sparsity_table(Sparse(build_network(), 0.5, ema_decay=0.9))[-1]
    assert (total["entries"], total["model_entries"]) == (80, 92)


@pytest.mark.once
@pytest.mark.parametrize(
    "options",
    [
        {"sparsity": 0.9, "n_m": (2, 4)},
        {"sparsity": 0.9, "scope": "n_m"},
        {"n_m": (2, 4), "scope": "layerwise"},
    ],
)
def test_conflicting_options_are_rejected(options):
    for function in (Sparse, prune):
        with pytest.raises(ConfigError, match="n_m"):
            function(build_network(), **options)
    with pytest.raises(ConfigError, match="n_m"):
        Pruning(**options)
    with pytest.raises(ConfigError, match="n_m"):
        kzoo.recipes.digits_safe().override({f"model.{k}": x for k, x in options.items()})


@pytest.mark.once
def test_n_m_alone_selects_its_scope_and_survives_saving():
    assert kzoo.recipes.digits_safe().override({"model.n_m": (1, 4)}).model.scope == "n_m"
    Sparse(build_network(), 0.5, n_m=(1, 2)).save("model.keras")
    config = keras.saving.load_model("model.keras").config
    assert (config.scope, config.n_m) == ("n_m", (1, 2))


@pytest.mark.once
def test_fit_takes_every_positional_argument():
    arguments = X, Y, 8, 3, 0, None, 0.25, None, False, None, np.linspace(0, 1, 24), 1
    expected = build_network().fit(*arguments)
    actual = Sparse(build_network(), sparsifier="none").fit(*arguments)
    assert actual.epoch == [1, 2]
    assert actual.history["val_loss"] == pytest.approx(expected.history["val_loss"])


@pytest.mark.once
def test_callback_list_is_honored():
    epochs = []
    recorder = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epochs.append(epoch))
    Sparse(build_network(), 0.5).fit(
        X, Y, callbacks=keras.callbacks.CallbackList([recorder]), **FIT_OPTIONS
    )
    assert epochs == [0]


@pytest.mark.once
def test_saved_classifier_preserves_schedule_length():
    model = kzoo.recipes.digits_safe().override({"model.hidden_sizes": [2]}).build()
    model.fit(*model.config.random_batch(4), epochs=3, verbose=0)
    model.save("model.keras")
    assert keras.saving.load_model("model.keras").planned_steps == 3
