"""Gradient accumulation over equal micro-batches, so that memory does not grow with the batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.state import assign_values, read_value, substitute_variables

_CPU_BUDGET_BYTES = 2**30
_DEFAULT_BUDGET_BYTES = 8 * 2**30
# In float32: the weight, two moments, the EMA, a gradient, its running sum, and two temporaries.
_STATE_BYTES_PER_PARAMETER = 8 * 4


def compute_activation_budget(parameter_count: int) -> int:
    """Returns the bytes that the activations of one micro-batch may take on a device."""
    if backend.is_cpu():
        return _CPU_BUDGET_BYTES
    if (memory_bytes := backend.get_device_memory()) is None:
        return _DEFAULT_BUDGET_BYTES
    # The other half is for workspaces, and for validation beside a CUDA graph's memory pool.
    return (memory_bytes - _STATE_BYTES_PER_PARAMETER * parameter_count) // 2


def find_largest_divisor(batch_size: int, limit: int) -> int:
    """Returns the largest divisor of `batch_size` that is at most `limit`."""
    return max(size for size in range(1, min(limit, batch_size) + 1) if batch_size % size == 0)


def make_padded_batches(count: int, limit: int) -> list[np.ndarray]:
    """Splits `range(count)` into equal batches of at most `limit`, padded with the last index."""
    batch_count = math.ceil(count / limit)
    padded_count = batch_count * math.ceil(count / batch_count)
    return np.split(np.arange(padded_count).clip(max=count - 1), batch_count)


def accumulate_gradients(
    compute_gradients: Callable[..., tuple[Any, Any]],
    batch: list[Any],
    micro_batch_size: int,
    variables: Any,
    log_shapes: Mapping[str, tuple[int, ...]],
    *,
    state: Sequence[keras.Variable] = (),
    uses_collectives: bool = False,
) -> tuple[Any, Any]:
    """Returns the mean of `compute_gradients(*micro_batch)` over the micro-batches of `batch`.

    Args:
        compute_gradients: Returns gradients in the structure of `variables`, and a dict of logs.
            Both must be means over independent examples.
        batch: Tensors, or structures of them, whose first axis is the batch. None passes through.
        micro_batch_size: The number of examples per call. It must divide the batch size.
        variables: The differentiated variables: a list, or a dict of lists.
        log_shapes: The shape of every log, by name.
        state: The only variables that `compute_gradients` may assign to.
        uses_collectives: Whether it calls `all_reduce_mean`. tensorflow cannot in a loop,
            so the loop is then unrolled.
    """
    count = tree.flatten(batch)[0].shape[0] // micro_batch_size
    if count == 1:
        return compute_gradients(*batch)

    def add_micro_batch(index: Tensor, carry: Any) -> Any:
        def take_micro_batch(x: Tensor) -> Tensor:
            # With a stride of `count`, each micro-batch spans all devices that shard the batch.
            return ops.take(ops.reshape(x, (micro_batch_size, count, *x.shape[1:])), index, axis=1)

        total, values = carry
        with substitute_variables(state, values):
            micro_batch = tree.map_structure(take_micro_batch, batch, none_is_leaf=False)
            result = compute_gradients(*micro_batch)
            values = [variable.value for variable in state]
        return tree.map_structure(lambda a, b: a + b / count, total, result), values

    zero_gradients = tree.map_structure(lambda variable: ops.zeros(variable.shape), variables)
    zero_logs = {name: ops.zeros(shape) for name, shape in log_shapes.items()}
    carry = (zero_gradients, zero_logs), [read_value(variable) for variable in state]
    if uses_collectives and backend.NAME == "tensorflow" and backend.get_replica_info()[1] > 1:
        for index in range(count):
            carry = add_micro_batch(index, carry)
    else:
        carry = backend.fori_loop(0, count, add_micro_batch, carry)
    total, values = carry
    assign_values(state, values)
    return total
