"""The faster forms of a sparse step's operations, against Keras' layers and NumPy."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from kzoo.core import backend
from kzoo.core.compilation import compile_function
from kzoo.ops import keras_overrides, multi_tensor
from kzoo.ops.convolution import conv
from kzoo.ops.cpu.banded import convolve_banded
from kzoo.pruning.selection import compute_top_k_masks
from tests.parity import relative_error


def make_tensors(*shapes):
    rng = np.random.default_rng(0)
    return [ops.array(rng.standard_normal(shape, "float32")) for shape in shapes]


@pytest.mark.parametrize("image_size", [(8, 12), (7, 2)])
def test_banded_convolution_matches_builtin_values_and_gradients(image_size):
    x, kernel, upstream = make_tensors((3, *image_size, 4), (3, 3, 4, 5), (3, *image_size, 5))

    def differentiate(convolve):
        def compute_loss(arguments):
            y = convolve(*arguments)
            return ops.sum(y * upstream), y

        compiled = compile_function(lambda *xs: backend.value_and_grad(compute_loss, list(xs)))
        return keras.tree.flatten(compiled(x, kernel))

    for actual, expected in zip(differentiate(convolve_banded), differentiate(conv), strict=True):
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.once
@pytest.mark.skipif(not backend.is_cpu() or backend.uses_xla(), reason="selects other algorithms")
@pytest.mark.parametrize(
    ("shape", "strides", "call_count"),
    [
        ((32, 4, 4, 128), 1, 1),
        ((32, 4, 4, 128), 2, 0),
        ((2, 4, 4, 128), 1, 0),
        ((32, 4, 4, 8), 1, 0),
    ],
)
def test_wide_layer_in_large_batch_is_banded(monkeypatch, shape, strides, call_count):
    calls = []
    monkeypatch.setattr(
        keras_overrides, "convolve_banded", lambda *xs: calls.append(xs) or convolve_banded(*xs)
    )
    layer, (x,) = layers.Conv2D(128, 3, strides, "same"), make_tensors(shape)
    expected = layer(x)
    with keras_overrides.use_cpu_kernels(layer):
        assert relative_error(layer(x), expected) < 1e-5
    assert len(calls) == call_count


@pytest.mark.once
@pytest.mark.parametrize("max_size", [0, 6, 100])
def test_elementwise_map_preserves_order_and_shapes(monkeypatch, max_size):
    monkeypatch.setattr(multi_tensor, "_MAX_MERGED_SIZE", max_size)
    xs = make_tensors((2, 3), (4, 5), (), (7,), (1, 2))
    actual = multi_tensor.map_elementwise(lambda a, b: a * b + a, xs, [x + 1 for x in xs])
    for value, x in zip(actual, map(ops.convert_to_numpy, xs), strict=True):
        np.testing.assert_array_equal(ops.convert_to_numpy(value), x * (x + 1) + x, strict=True)


@pytest.mark.parametrize("pruned_count", [0, 1, 1024])
@pytest.mark.once
def test_pool_without_padding_prunes_exact_count(pruned_count):
    (mask,) = compute_top_k_masks([ops.ones(1024, "int32")], ops.array(pruned_count, "int32"))
    np.testing.assert_equal(ops.convert_to_numpy(mask), np.arange(1024) < 1024 - pruned_count)
