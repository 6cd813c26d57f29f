"""Stateless evaluation of a `@portable` test step, with the batches distributed over devices."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.core import parallel
from kzoo.core.backend import Tensor


@functools.cache  # compiled functions are cached by the identity of the result
def make_totals_function(test_step: Callable[..., Any]) -> Callable[..., dict[str, Tensor]]:
    """Returns a function of `(model, start_index, batch)` to each log's weighted sum and weight."""

    def compute_totals(model: keras.Model, start_index: Tensor, batch: Any) -> dict[str, Tensor]:
        means = model.log_means
        means.totals.assign(ops.zeros(means.totals.shape))
        means.examples.assign(start_index)  # `Model.noise` indexes the examples from here
        logs = test_step(model, batch)
        totals = means.totals.value
        return {name: totals[:, index] for index, name in enumerate(means.names) if name in logs}

    return compute_totals


def compute_mean_logs(
    compute_totals: Callable[..., dict[str, Tensor]], batches: Iterable[Any], names: Sequence[str]
) -> dict[str, float]:
    """Returns each log's mean over `batches`: the loss first, then in the order of `names`.

    Args:
        compute_totals: A compiled `make_totals_function`, bound to a model.
    """

    def index_batches() -> Iterator[tuple[np.ndarray, Any]]:
        start_index = 0
        for batch in batches:
            yield np.array(start_index, "float32"), batch
            start_index += len(keras.tree.flatten(batch)[0])

    def evaluate_batch(item: tuple[np.ndarray, Any]) -> dict[str, np.ndarray]:
        sums = compute_totals(*keras.tree.map_structure(ops.array, item))
        return keras.tree.map_structure(ops.convert_to_numpy, sums)

    totals: dict[str, np.ndarray] = {}
    for sums in parallel.spread(evaluate_batch, index_batches()):
        totals = {name: totals.get(name, 0) + x.astype(float) for name, x in sums.items()}
    order = sorted(totals, key=lambda name: (name != "loss", names.index(name)))
    return {name: float(totals[name][0] / (totals[name][1] or 1)) for name in order}
