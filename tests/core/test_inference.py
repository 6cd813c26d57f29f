"""The padded inference loop."""

import numpy as np
import pytest
from keras import ops

from kzoo.core.inference import predict_in_batches, select_batch_size


@pytest.mark.parametrize("count", [1, 4, 7, 9])
def test_batches_have_one_size_and_padding_is_removed(count):
    batch_size, x = select_batch_size(count, 4), np.arange(count, dtype="float32")

    def predict(indices):
        assert indices.shape == (batch_size,)
        return {"tensor": 2 * ops.array(x[indices]), "array": indices}

    actual = predict_in_batches(predict, count, batch_size)
    assert batch_size <= 4
    np.testing.assert_equal(actual, {"tensor": 2 * x, "array": np.arange(count)})
