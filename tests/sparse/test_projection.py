"""Top-k selection against a sort, kernel discovery, one-shot pruning and export."""

import functools
import zipfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import kzoo
from kzoo.core.compilation import compile_function
from kzoo.core.errors import ConfigError, DataError
from kzoo.pruning import Sparsity, export, prune, selection, sparsity_table
from kzoo.pruning.calibration import compute_activation_importance
from kzoo.pruning.pruner import Pruner
from kzoo.pruning.selection import compute_group_mask, compute_keys, compute_top_k_masks
from tests.toys import run_python

SHAPES = (7, 3), (1100,), (2, 3, 5)
SIZE = 1151


@functools.cache
def compile_selection(is_sorted):
    return compile_function(lambda xs, k: compute_top_k_masks([compute_keys(x) for x in xs], k))


@pytest.mark.parametrize("is_sorted", [False, pytest.param(True, marks=pytest.mark.once)])
@settings(max_examples=150)
@given(st.integers(0, SIZE - 1), st.integers(0, 5), st.integers(0, 999))
def test_selection_matches_stable_sort(is_sorted, pruned_count, distribution_index, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(SIZE)
    ties, zeros = np.round(2 * x), x * (rng.random(SIZE) < 0.3)
    wide_range = x * 10 ** rng.uniform(-30, 30, SIZE)
    distributions = [x, ties, zeros, wide_range, np.full(SIZE, 0.5), np.where(x > 2, np.inf, x)]
    x = distributions[distribution_index].astype("float32")
    expected = np.ones(SIZE, bool)
    expected[np.argsort(-np.abs(x), kind="stable")[SIZE - pruned_count :]] = False

    parts = [part.reshape(s) for part, s in zip(np.split(x, [21, 1121]), SHAPES, strict=True)]
    with mock.patch.object(selection, "_suits_sorting", return_value=is_sorted):
        select = compile_selection(is_sorted)
        masks = select([ops.array(part) for part in parts], ops.array(pruned_count, "int32"))
    np.testing.assert_equal(
        np.concatenate([ops.convert_to_numpy(m).ravel() for m in masks]), expected
    )


@pytest.mark.parametrize(("retained_count", "group_size"), [(2, 4), (4, 8), (1, 2)])
def test_group_mask_matches_stable_sort(retained_count, group_size):
    x = np.random.default_rng(0).integers(-2, 3, (3, 16, 5)).astype("float32")
    actual = compute_group_mask(
        compute_keys(ops.array(x)), 1, group_size, ops.array(group_size - retained_count, "int32")
    )
    ranks = np.argsort(-np.abs(x.reshape(3, -1, group_size, 5)), 2, kind="stable").argsort(2)
    np.testing.assert_equal(ops.convert_to_numpy(actual), (ranks < retained_count).reshape(x.shape))


def build_mixed_layer_network():
    """Builds a network with one layer of each type that has a kernel, some of them nested."""
    inner = keras.Sequential(
        [
            layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, name="depthwise"),
            layers.SeparableConv2D(4, 3, strides=2, name="separable"),
        ],
        name="inner",
    )
    images = keras.Input((7, 7, 4))
    x = inner(layers.Conv2D(4, 3, padding="same", groups=2, name="conv")(images))
    x = layers.BatchNormalization()(layers.Conv2DTranspose(6, 2, name="transposed")(x))
    x = layers.Reshape((16, 6))(x)
    x = layers.MultiHeadAttention(2, 4, name="attention")(x, x)
    x = layers.EinsumDense("...c,cd->...d", 8, name="einsum")(x)
    x = layers.Dense(4, name="frozen", trainable=False)(x)
    return keras.Model(images, layers.Dense(3, name="head")(x))


@pytest.mark.once
def test_kernels_are_listed_in_forward_order_without_excluded_layers():
    network = build_mixed_layer_network()

    def find_paths(*exclude):
        return ["/".join(k.path) for k in Pruner(network, Sparsity(exclude=exclude)).kernels]

    attention = [f"attention/{x}" for x in ("query", "key", "value", "attention_output")]
    inner = ["inner/depthwise", "inner/separable", "inner/separable"]
    assert find_paths() == ["conv", *inner, "transposed", *attention, "einsum", "head"]
    assert find_paths("inner", "attention/*", network.get_layer("head")) == [
        "conv",
        "transposed",
        "einsum",
    ]
    with pytest.raises(ConfigError, match="Did you mean 'head'"):
        find_paths("haed")
    with pytest.raises(ConfigError, match="no kernel to prune"):
        find_paths("*")
    with pytest.raises(ConfigError, match="Build it first"):
        prune(keras.Sequential([layers.Dense(2)]), 0.5)
    with pytest.raises(ConfigError, match="2 values, for 11 kernels"):
        prune(network, [0.5, 0.5], scope="layerwise")
    for invalid_sparsity in (1, 90, -0.1):
        with pytest.raises(ConfigError, match="sparsity="):
            prune(network, invalid_sparsity)


@pytest.mark.once
def test_pruning_is_exact_idempotent_and_preserves_other_weights():
    network, x = (
        build_mixed_layer_network(),
        np.random.default_rng(0).standard_normal((8, 7, 7, 4), "float32"),
    )
    others = [v for v in network.weights if v.ndim < 2 or "frozen" in v.path or v.name == "bias"]
    others = [v for v in others if "moving" not in v.name]
    for variable in others:
        variable.assign(np.full(variable.shape, 1e-9))
    with pytest.raises(DataError, match="batch norm"):
        prune(network, 0.5)
    prune(network, 0, x)
    assert sparsity_table(network)[-1]["zeros"] == 0

    prune(network, 0.73, x)
    total, pruned_weights = sparsity_table(network)[-1], network.get_weights()
    assert total["zeros"] == int(0.73 * (total["entries"] - 8 * 4))
    assert all((v.numpy() == np.float32(1e-9)).all() for v in others)
    prune(network, 0.73, x)
    np.testing.assert_equal(network.get_weights(), pruned_weights)


@pytest.mark.once
def test_n_m_groups_follow_input_axis():
    network = build_mixed_layer_network()
    with pytest.warns(UserWarning, match="Left dense.*conv/kernel.*query.*einsum/kernel$"):
        prune(network, x=np.ones((2, 7, 7, 4)), n_m=(1, 4))
    output = network.get_layer("attention")._output_dense
    for layer, axis in [(network.get_layer("transposed"), 3), (output, 1), (network.layers[-1], 0)]:
        assert (np.count_nonzero(layer.kernel.numpy(), axis) == 1).all()


def test_importance_is_rms_of_input_features():
    network = build_mixed_layer_network()
    x = np.random.default_rng(0).standard_normal((5, 7, 7, 4), "float32") * np.float32([1, 2, 3, 4])
    kernels = Pruner(network, Sparsity()).kernels
    values = compute_activation_importance(network, kernels, [x[:3], x[3:]], None)
    actual = {
        k.name: np.broadcast_to(v, k.variable.shape) for k, v in zip(kernels, values, strict=True)
    }

    def compute_rms(a):
        return np.sqrt(np.square(a.reshape(-1, a.shape[-1])).mean(0))

    def compute_layer_input(name):
        return keras.Model(network.input, network.get_layer(name).input).predict_on_batch(x)

    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4)
    assert_close(actual["conv/kernel"][0, 0], compute_rms(x)[[[0, 0, 2, 2], [1, 1, 3, 3]]])
    assert_close(
        actual["transposed/kernel"][1, 0, 2], compute_rms(compute_layer_input("transposed"))
    )
    assert_close(actual["einsum/kernel"][:, 5], compute_rms(compute_layer_input("einsum")))
    assert_close(actual["head/kernel"][:, 1], compute_rms(compute_layer_input("head")))


@pytest.mark.once
def test_export_is_compressed_and_loads_without_kzoo():
    network = keras.Sequential([keras.Input((1000,)), layers.Dense(1000)])
    network.compile(kzoo.recipes.digits_safe().optimizer.build(10), "mse")
    network.train_on_batch(np.ones((2, 1000)), np.ones((2, 1000)))
    prune(network, 0.9)
    export(network, "small.keras")
    assert Path("small.keras").stat().st_size < 4e6 / 4
    with pytest.raises(kzoo.KzooError, match="already exists"):
        export(network, "small.keras")
    assert network.compiled

    script = (
        "import sys, keras, numpy; model = keras.saving.load_model('small.keras')\n"
        "assert 'kzoo' not in sys.modules\n"
        "numpy.save('y.npy', model.predict(numpy.ones((1, 1000)), verbose=0))"
    )
    run_python(script)
    np.testing.assert_equal(np.load("y.npy"), network.predict_on_batch(np.ones((1, 1000))))


@pytest.mark.once
def test_all_zero_export_passes_keras_compression_ratio_check():
    dense = layers.Dense(4200, kernel_initializer="zeros")
    export(keras.Sequential([keras.Input((4200,)), dense]), "zeros.keras")
    assert zipfile.ZipFile("zeros.keras").getinfo("model.weights.h5").file_size > 2**26
    assert keras.saving.load_model("zeros.keras").count_params() == 4200 * 4201
