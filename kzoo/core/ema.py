"""The exponential moving average (EMA) of weights."""

from collections.abc import Iterable, Sequence

import keras
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.errors import ConfigError
from kzoo.core.state import add_replicated_weight, read_value


class ExponentialMovingAverage(keras.layers.Layer):
    """An exponential moving average of floating-point weights, which starts at their values.

    Batch-norm statistics are included, since the EMA kernels need matching statistics.
    """

    def __init__(self, weights: Sequence[keras.Variable], decay: float) -> None:
        super().__init__(name="average")
        self.decay = validate_decay(decay)
        sources = [w for w in weights if keras.backend.is_float_dtype(w.dtype)]
        self.sources = lambda: sources  # Keras would track a list as this layer's weights
        for index, source in enumerate(sources):
            # In 16 bits, the small updates of a high-decay EMA would round to zero.
            dtype = keras.backend.result_type(source.dtype, "float32")
            value = ops.cast(read_value(source), dtype)
            add_replicated_weight(self, f"{index}_{source.name}", value)
        self.built = True

    def of(self, variables: Iterable[keras.Variable]) -> list[keras.Variable]:
        """Returns the EMA variable of each of `variables`."""
        emas = dict(zip(map(id, self.sources()), self.weights, strict=True))
        return [emas[id(variable)] for variable in variables]

    def update(self, update_count: Tensor = 1, restart: Tensor = False) -> None:
        """Updates each EMA variable from its weight, unless the result is not finite.

        Args:
            update_count: The optimizer updates since the last call, each of which moves the
                EMA by the fraction `1 - decay`. A tensor must be 0 or 1.
            restart: Whether to reset the EMA to the weights instead.
        """
        if isinstance(update_count, int):
            fraction = 1 - self.decay**update_count
        else:
            fraction = ops.cast(update_count, "float32") * (1 - self.decay)
        fraction = fraction if restart is False else ops.where(restart, 1.0, fraction)
        for ema, source in zip(self.weights, self.sources(), strict=True):
            updated = ema.value + fraction * (ops.cast(source.value, ema.dtype) - ema.value)
            ema.assign(ops.where(ops.isfinite(updated), updated, ema.value))


def validate_decay(decay: float) -> float:
    """Returns `decay` as a float, or raises `ConfigError` unless it is in [0, 1)."""
    if not 0 <= decay < 1:
        raise ConfigError(f"The EMA's `decay` must be in [0, 1). Received: decay={decay}.")
    return float(decay)
