"""The FLOP count of a training step, compared with a count by hand."""

import keras
import numpy as np
import pytest

import kzoo
from kzoo.core import backend

pytestmark = pytest.mark.skipif(backend.NAME == "tensorflow", reason="it has no FLOP count")


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_flops_include_the_backward_pass_and_every_micro_batch(micro_batch_size):
    layers = [keras.layers.Conv2D(5, 2), keras.layers.Flatten(), keras.layers.Dense(7)]
    network = keras.Sequential([keras.Input((4, 4, 3)), *layers])
    model = kzoo.models.Sparse(network, sparsifier="none")
    model.compile("sgd", "mse", micro_batch_size=micro_batch_size)
    batch = np.ones((8, 4, 4, 3), "float32"), np.ones((8, 7), "float32")
    model.train_on_batch(*batch)
    convolution, dense = 2 * 8 * (3 * 3 * 5) * (2 * 2 * 3), 2 * 8 * 45 * 7
    expected = 2 * convolution + 3 * dense  # the images need no gradient
    assert backend.count_step_flops(model, batch) == expected
