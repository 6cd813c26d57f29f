"""The logs of a step, and their running means."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.errors import ConfigError


class MaskedMean(NamedTuple):
    """A mean over a subset of a batch's examples. It is 0 if the subset is empty.

    Attributes:
        mean: The mean over the full batch, with 0 for each excluded example.
        fraction: The fraction of the batch that is included.
    """

    mean: Tensor
    fraction: Tensor


Logs = dict[str, Tensor | MaskedMean]
"""Scalar means over a batch, by name."""


class LogMeans(keras.metrics.Metric):
    """Means of the logs over an epoch or an evaluation, in which each example counts once."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(name="loss", dtype="float32")  # by this name, Keras lists the loss first
        self.names = tuple(names)
        self.totals = self.add_variable((2, len(names)), "zeros", name="totals")
        self.examples = self.add_variable((), "zeros", name="examples")

    def update_state(self, logs: Logs, example_count: int) -> dict[str, Tensor]:
        """Adds this replica's logs of `example_count` examples, and returns the global logs."""
        if unknown := sorted(logs.keys() - set(self.names)):
            raise ConfigError(
                f"Every log of the step must be in `log_names()`. Received: {unknown}."
            )
        pairs = [logs.get(name, MaskedMean(0.0, 0.0)) for name in self.names]
        pairs = [pair if isinstance(pair, MaskedMean) else MaskedMean(pair, 1.0) for pair in pairs]
        local = ops.stack(
            [ops.stack([ops.cast(x, "float32") for x in row]) for row in zip(*pairs, strict=True)]
        )
        self.totals.assign_add(local * example_count)
        self.examples.assign_add(float(example_count))
        (batch,) = backend.all_reduce_mean([local])
        return {name: value for name, value in self._compute_means(batch).items() if name in logs}

    def result(self) -> dict[str, Tensor]:
        return self._compute_means(ops.convert_to_tensor(self.totals))

    def _compute_means(self, totals: Tensor) -> dict[str, Tensor]:
        means = ops.divide_no_nan(totals[0], totals[1])
        return dict(zip(self.names, ops.unstack(means), strict=True))
