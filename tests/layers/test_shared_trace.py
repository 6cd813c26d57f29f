"""Layers that share one trace, compared with NumPy."""

import keras
import numpy as np
from keras import ops

from kzoo.core import backend
from kzoo.core.compilation import compile_function, share_layer_trace
from kzoo.core.state import substitute_variables
from tests.parity import relative_error


def test_each_layer_uses_its_weights_and_receives_its_gradient():
    layers = [keras.layers.Dense(2, use_bias=False) for _ in range(3)]
    for layer in layers:
        layer.build((2, 2))
    a, b, c = kernels = np.random.default_rng(0).standard_normal((3, 2, 2), "float32")
    traced_shapes = []

    def multiply(x):
        traced_shapes.append(x.shape)
        return ops.matmul(x, layers[0].kernel)

    def compute_loss(values):
        apply_layer, x = share_layer_trace(layers[0], multiply), ops.eye(2)
        with substitute_variables([layer.kernel for layer in layers], values):
            for layer in layers:
                x = apply_layer(layer, x)
        return ops.sum(x), x

    differentiate = compile_function(lambda values: backend.value_and_grad(compute_loss, values))
    product, gradients = differentiate([ops.array(kernel) for kernel in kernels])
    ones = np.ones((2, 2))
    expected = [ones @ (b @ c).T, a.T @ ones @ c.T, (a @ b).T @ ones]
    assert relative_error(product, a @ b @ c) < 1e-5
    assert relative_error(ops.stack(gradients), np.stack(expected)) < 1e-5
    assert len(traced_shapes) == (3 if backend.NAME == "torch" else 1)
