"""Schedules: functions of the step count, evaluated inside the compiled step."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from kzoo.core.backend import Tensor


def compute_ramp(shape: str, progress: Any, math_library: Any = ops) -> Any:
    """Maps `progress` in [0, 1] to a ramp from 0 to 1, or to 1 if `shape` is "constant".

    Args:
        math_library: `keras.ops`, or NumPy for double precision.
    """
    if shape == "cosine":
        return (1 - math_library.cos(math.pi * progress)) / 2
    if shape == "cubic":
        return 1 - (1 - progress) ** 3
    return progress if shape == "linear" else math_library.ones_like(progress)


def compute_progress(step: Tensor, start: int, end: int) -> Tensor:
    """Returns how far `step` is from `start` to `end`, as float32 from 0 to 1."""
    return ops.clip((ops.cast(step, "float32") - start) / max(end - start, 1), 0.0, 1.0)


@keras.saving.register_keras_serializable("kzoo")
@dataclasses.dataclass
class LearningRate(keras.optimizers.schedules.LearningRateSchedule):
    """The learning rate schedule of a recipe's `optimizer` section, by update count."""

    peak: float
    decay: str
    warmup_steps: int
    end_step: int
    final_share: float
    drop_steps: Sequence[int]

    __hash__ = object.__hash__

    def __call__(self, step: Tensor) -> Tensor:
        rate = ops.convert_to_tensor(self.peak, "float32")
        if self.warmup_steps:
            rate = rate * compute_progress(step, 0, self.warmup_steps)
        if self.decay in ("cosine", "linear"):
            progress = compute_progress(step, self.warmup_steps, self.end_step)
            rate = rate * (1 - (1 - self.final_share) * compute_ramp(self.decay, progress))
        for boundary in self.drop_steps:
            rate = ops.where(step >= boundary, 0.1 * rate, rate)
        return rate

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
