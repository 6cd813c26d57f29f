"""Operations whose results XLA on a CPU must store instead of fusing them into each consumer.

Each function computes what its name says. Only the compiled code differs: see
`prevent_recomputation`. Other devices and compilers run the standard operation.
"""

import operator
from collections.abc import Callable

from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.tensors import prevent_recomputation


def _store_result(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: prevent_recomputation(operation(*args, **kwargs))


add = _store_result(operator.add)
add_n = _store_result(sum)
multiply = _store_result(operator.mul)
cast = _store_result(ops.cast)
stack = _store_result(ops.stack)
concatenate = _store_result(ops.concatenate)
relu = _store_result(ops.relu)
leaky_relu = _store_result(ops.leaky_relu)


def gated_elu(x: Tensor, training: bool) -> Tensor:
    """Returns ELU(a)·sigmoid(b) in float32, where a and b are the halves of `x`'s channels.

    `x` has 4 axes. In `training`, batch statistics and gradients also read the result.
    """
    if not backend.uses_xla():
        a, b = ops.split(x, 2, axis=3)
        return ops.cast(ops.elu(a) * ops.sigmoid(b), "float32")
    y = ops.cast(ops.custom_gradient(_compute_gated_elu)(x), "float32")
    return prevent_recomputation(y) if training else y


def _compute_gated_elu(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    # XLA stores each exponential that has two consumers, which is slower than recomputing it.
    # Every use is therefore a different expression, which XLA cannot merge with the others.
    def compute_gradient(upstream: Tensor) -> Tensor:
        a, b = ops.split(prevent_recomputation(x), 2, axis=3)
        slope_a = ops.exp(a - ops.relu(a)) * (1 + ops.tanh(b / 2)) / 2
        slope_b = (ops.relu(a) + ops.exp(-ops.relu(-a)) - 1) * (1 - ops.tanh(-b / 2) ** 2) / 4
        return ops.concatenate([slope_a * upstream, slope_b * upstream], axis=3)

    a, b = ops.split(x, 2, axis=3)
    return (ops.relu(a) + ops.exp(ops.minimum(a, 0)) - 1) * ops.sigmoid(b), compute_gradient
