"""Tensor reductions and compiler hints.

Stacking tensors of the same shape reduces compile time and kernel launches.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence

import keras
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor

_MAX_STACKED_SIZE = 2**20  # copying a larger tensor costs more than a separate kernel


def group_by_shape[Item](
    items: Iterable[Item], shape: Callable[[Item], Iterable[int]]
) -> list[list[Item]]:
    """Groups `items` by `shape(item)`, in order of first appearance."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(tuple(shape(item)), []).append(item)
    return list(groups.values())


def compute_magnitudes(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the global L2 norm, the mean over tensors of mean |x|, and the largest |x|."""
    small = [x for x in tensors if math.prod(x.shape) <= _MAX_STACKED_SIZE]
    large = [x[None] for x in tensors if math.prod(x.shape) > _MAX_STACKED_SIZE]
    stacks = [ops.stack(group) for group in group_by_shape(small, lambda x: x.shape)]
    norm = compute_global_norm(stacks + large)
    groups = [ops.abs(x) for x in stacks + large]
    mean = sum(ops.mean(x) * x.shape[0] for x in groups) / len(tensors)
    return norm, mean, ops.max(ops.stack([ops.max(x) for x in groups]))


def compute_global_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the L2 norm of all elements of `tensors`."""
    return ops.sqrt(sum(map(_sum_squares, tensors)))


def _sum_squares(x: Tensor) -> Tensor:
    if math.prod(x.shape) <= _MAX_STACKED_SIZE:
        return ops.sum(x * x)
    # Adding slices first prevents XLA from materializing all the squares.
    rows = ops.reshape(x, (math.gcd(math.prod(x.shape), 16), -1))
    return ops.sum(sum(row * row for row in ops.unstack(rows)))


def absolute(x: Tensor) -> Tensor:
    """Returns |x|, with a gradient of 0 at 0. The gradient of jax's `abs` is 1 there."""
    return x * ops.stop_gradient(ops.sign(x))


def is_xla_on_cpu() -> bool:
    """Returns whether XLA will compile the code being traced, for a CPU."""
    return backend.uses_xla() and backend.is_cpu()


def prevent_recomputation(x: Tensor) -> Tensor:
    """Returns `x`, and prevents XLA from recomputing `x` or its gradient in each consumer.

    On a CPU, XLA duplicates cheap operations into every consumer, so a chain of n residual
    connections costs O(n²). It removes optimization barriers before that pass, but must
    materialize the operand of a loop whose trip count is unknown.
    """
    if not is_xla_on_cpu():
        return x
    if keras.backend.is_int_dtype(x.dtype):
        return _materialize(x)
    return ops.custom_gradient(lambda x: (_materialize(x), _materialize))(x)


def _materialize(x: Tensor) -> Tensor:
    # The condition reads `x` inside the loop. A second consumer would split the fusion of `x`.
    def is_never_true(x: Tensor) -> Tensor:  # which XLA cannot prove
        return ops.cast(x[(0,) * len(x.shape)], "float32") * 0 > 0

    return ops.while_loop(is_never_true, lambda x: -x, x)
