"""The number of weights that gradual pruning has removed at each step."""

import dataclasses
import fractions
import math
from typing import Any

import numpy as np
from keras import ops

from kzoo.core.backend import Tensor
from kzoo.core.schedules import compute_ramp
from kzoo.pruning.config import Sparsity

MAX_LEVELS = 2**17
"""The maximum row count of a schedule. A ramp of more steps uses each row for several steps."""


@dataclasses.dataclass(frozen=True)
class PruningSchedule:
    """The pruned counts k_t as a lookup table, since a compiled step has no double precision.

    Attributes:
        length: The step from which the counts equal those of the target sparsity.
        stride: The number of steps between two rows.
        rows: The counts at steps 0, `stride`, 2·`stride`..., followed by the target counts.
        columns: The column of `rows` for each pool. Pools of equal size and sparsity share one.
        trained_at_target_step: The step count that includes one step at the target sparsity.
    """

    length: int
    stride: int
    rows: np.ndarray
    columns: np.ndarray
    trained_at_target_step: int

    def get_counts(self, step: Any, math_library: Any = ops) -> Tensor:
        """Returns the pruned count of each pool at the zero-based `step`, by `ops` or NumPy."""
        row = math_library.where(step >= self.length, len(self.rows) - 1, step // self.stride)
        return math_library.take(math_library.take(self.rows, row, axis=0), self.columns)


def build_schedule(config: Sparsity, pools: np.ndarray, total_steps: int) -> PruningSchedule:
    """Tabulates the sparsity ramp for `pools`, whose two rows are sizes and target sparsities."""
    length = round(config.schedule_share * total_steps)
    if config.schedule_share < 1:  # the ramp ends no later than the last step
        length = min(length, total_steps - 1)
    length = max(length, 1)
    stride = math.ceil(length / MAX_LEVELS)
    ramp = compute_ramp(config.sparsity_schedule, np.r_[0:length:stride, length] / length, np)
    (sizes, sparsities), columns = np.unique(pools, axis=1, return_inverse=True)
    rows = np.floor(ramp[:, None] * sparsities * sizes).astype("int32")
    rows[ramp == 1] = count_pruned(sizes, sparsities)
    ramp_steps = 0 if config.sparsity_schedule == "constant" else length
    trained_step = min(ramp_steps + 2, total_steps)  # one step prunes to the target, one trains
    return PruningSchedule(length, stride, rows, columns.ravel().astype("int32"), trained_step)


def count_pruned(sizes: np.ndarray, sparsities: np.ndarray) -> np.ndarray:
    """Returns ⌊sparsity × size⌋ in exact arithmetic. In floating point, 0.7 × 90 is below 63."""
    counts = (int(n) * _to_fraction(x) for n, x in zip(sizes, sparsities.tolist(), strict=True))
    return np.array([math.floor(count) for count in counts], "int32")


def _to_fraction(value: float) -> fractions.Fraction:
    """Returns the rational that `value` approximates, such as 7/10 for float32(0.7), or 1/3."""
    if len(repr(value)) <= 12:
        return fractions.Fraction(repr(value))
    if float(np.float32(decimal := round(value, 6))) == value:
        return fractions.Fraction(repr(decimal))
    return fractions.Fraction(value).limit_denominator(10**6)
