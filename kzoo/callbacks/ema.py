"""A moving average of any Keras model's weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from kzoo.callbacks.fit_context import FitContext
from kzoo.callbacks.training_state import preserve_model_state
from kzoo.core.ema import ExponentialMovingAverage, validate_decay
from kzoo.core.errors import RunError
from kzoo.core.keras_internals import get_callback_model, get_iteration_count
from kzoo.core.optimizers import find_optimizers
from kzoo.core.state import restore_values, snapshot_values


class EMA(keras.callbacks.Callback):
    """Maintains an exponential moving average (EMA) of the weights and batch-norm statistics.

    The model's raw weights are not overwritten, either by saving or when `fit` ends. The
    EMA starts at the weights, and continues through later calls of `fit`. It is float32, and
    is updated once per optimizer update, for any `gradient_accumulation_steps` and
    `steps_per_execution`.

    Args:
        decay: The fraction of the EMA that each update retains.

    Example:
        ```python
        ema = kzoo.callbacks.EMA(0.999)
        model.fit(x, y, callbacks=[ema])
        with ema.applied():
            model.save("averaged.keras")
        ```
    """

    def __init__(self, decay: float) -> None:
        super().__init__()
        self.decay = validate_decay(decay)
        self._ema: ExponentialMovingAverage | None = None

    def set_model(self, model: keras.Model) -> None:
        if fit := FitContext.find():
            fit.build(model)
        if model is not get_callback_model(self):
            self._ema = None
        super().set_model(model)

    @property
    def average(self) -> ExponentialMovingAverage:
        model = self.model  # on jax, this also puts the live values back into its variables
        if model is None:
            raise RunError("The EMA does not exist yet: pass this callback to `fit` first.")
        if self._ema is None:
            self._ema = ExponentialMovingAverage(model.weights, self.decay)
        return self._ema

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        _ = self.average  # created this late so that it starts from the restored weights
        self._optimizers = find_optimizers(self.model)
        self._iterations = self._read_iterations()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        average, previous = self.average, self._iterations
        self._iterations = self._read_iterations()
        # Of several optimizers, the first that the step uses counts. A step may also use none.
        update_count = self.model.steps_per_execution
        for optimizer, old, new in zip(self._optimizers, previous, self._iterations, strict=True):
            if new:
                group_size = optimizer.gradient_accumulation_steps or 1
                update_count = new // group_size - old // group_size
                break
        if update_count > 0:
            average.update(update_count)

    def _read_iterations(self) -> list[int]:
        """Returns how many gradients each optimizer has applied or accumulated."""
        return [get_iteration_count(optimizer) for optimizer in self._optimizers]

    @contextlib.contextmanager
    def applied(self) -> Iterator[keras.Model]:
        """Swaps the EMA weights into the model, and restores the raw weights on exit."""
        average = self.average
        with preserve_model_state(self.model):
            restore_values(average.sources(), snapshot_values(average.weights), "model")
            if hasattr(self.model, "settle"):
                self.model.settle()
            yield self.model

    def get_state(self) -> dict[str, Any]:
        return {"weights": snapshot_values(self.average.weights)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.average.set_weights(state["weights"])


def find_emas(fit: FitContext, model: keras.Model) -> list[ExponentialMovingAverage]:
    """Returns the built-in EMA of `model`, if any, and that of each `EMA` callback in `fit`."""
    emas = [callback.average for callback in fit.sibling_callbacks if isinstance(callback, EMA)]
    if isinstance(getattr(model, "average", None), ExponentialMovingAverage):
        return [model.average, *emas]
    return emas
