"""Batched inference on all devices, with batches padded to one size to compile once."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from keras import ops, tree
from tqdm.auto import tqdm

from kzoo.core import parallel


def select_batch_size(count: int, max_batch_size: int) -> int:
    """Returns the batch size that uses every device for `count` examples, with minimal padding."""
    return len(parallel.split_across_devices(count, max_batch_size)[0])


def iterate_predictions(
    predict: Callable[[Any], Any], batches: Iterable[Any], batch_size: int
) -> Iterator[Any]:
    """Yields `predict(batch)` as NumPy arrays for each of `batches`, in order.

    Args:
        predict: Maps a batch to a structure of tensors or arrays with one row per example. A row
            must not depend on other examples, unless no batch needs padding.
        batches: Structures of NumPy arrays with at most `batch_size` rows.
        batch_size: The row count that `predict` receives. A smaller batch is padded by repeating
            its examples, and the padding is removed from the outputs.
    """

    def predict_padded(batch: Any) -> Any:
        count = len(tree.flatten(batch)[0])
        if count < batch_size:
            batch = tree.map_structure(lambda x: x[np.arange(batch_size) % count], batch)
        return tree.map_structure(lambda x: _to_numpy(x)[:count], predict(batch))

    return parallel.spread(predict_padded, batches)


def predict_in_batches(
    predict: Callable[[np.ndarray], Any],
    count: int,
    batch_size: int,
    *,
    description: str | None = None,
) -> Any:
    """Returns the outputs for `count` examples, as a structure of arrays with `count` rows.

    Args:
        predict: Maps `(batch_size,)` int32 example indices to outputs, as in `iterate_predictions`.
        description: The label of a progress bar that appears after 3 seconds. None shows no bar.
    """
    batches: Iterable[np.ndarray] = np.split(
        np.arange(count, dtype="int32"), range(batch_size, count, batch_size)
    )
    if description is not None:
        batches = tqdm(batches, desc=description, unit="batch", leave=False, delay=3)
    outputs = iterate_predictions(predict, batches, batch_size)
    return tree.map_structure(lambda *arrays: np.concatenate(arrays), *outputs)


def _to_numpy(x: Any) -> np.ndarray:
    return x if isinstance(x, np.ndarray) else ops.convert_to_numpy(x)
