"""Stopping a training run that has diverged."""

import math
from typing import Any

import keras

from kzoo.core.errors import DivergedError
from kzoo.core.log_queue import allow_delay


class StopOnDivergence(keras.callbacks.Callback):
    """Raises `DivergedError` when the loss is not finite, exceeds `limit`, or stays negative.

    Args:
        limit: The maximum absolute value of the loss. None for no limit.
        negative_patience: The maximum number of consecutive negative losses. None for no limit.
    """

    def __init__(self, limit: float | None = None, negative_patience: int | None = None) -> None:
        super().__init__()
        self.limit = math.inf if limit is None else limit
        self.negative_patience = math.inf if negative_patience is None else negative_patience
        self.negative_steps = self._newest_batch = 0

    @allow_delay
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._newest_batch = batch

    @allow_delay
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loss = float(logs["loss"])
        self.negative_steps = self.negative_steps + 1 if loss < 0 else 0
        is_out_of_range = not math.isfinite(loss) or abs(loss) > self.limit
        if is_out_of_range:
            reason = "is NaN" if math.isnan(loss) else f"has diverged to {loss:.3g}"
        elif self.negative_steps > self.negative_patience:
            reason = f"has been negative for {self.negative_steps} steps in a row"
        else:
            return
        step = self.model.step - max(self._newest_batch - batch, 0)  # later steps may have run
        error = DivergedError(
            f"Training diverged at step {step}: the loss {reason}. "
            "A lower learning rate or gradient clipping may help."
        )
        error.is_caused_by_weights = is_out_of_range
        raise error

    def get_state(self) -> dict[str, Any]:
        return {"negative_steps": self.negative_steps}

    def set_state(self, state: dict[str, Any]) -> None:
        self.negative_steps = state["negative_steps"]
