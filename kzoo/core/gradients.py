"""Computing and applying gradients on any backend and replica."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.logs import Logs
from kzoo.core.state import capture_updates, commit_updates, read_value, substitute_variables
from kzoo.core.tensors import compute_magnitudes

UPDATE_LOGS = ("learning_rate", "gradient_norm", "gradient_mean", "gradient_max")
"""The logs of `Model.descend`. The norm precedes clipping; the mean and maximum follow it."""


def compute_gradients(
    loss: Callable[..., tuple[Tensor, Logs]],
    variables: Sequence[keras.Variable],
    values: Sequence[Tensor] | None,
    inputs: Sequence[Tensor],
    state: Sequence[keras.Variable],
    optimizer: keras.Optimizer | None,
) -> tuple[list[Tensor], Logs]:
    """Returns the gradients of `loss(*inputs)` for `variables`, then for `inputs`, and the logs.

    Args:
        values: The values of `variables` at which to differentiate. None uses the current ones.
        state: The variables for which assignments in `loss` take effect.
        optimizer: Supplies the loss scale, which is removed from the returned gradients.
    """
    scale = 1.0 if optimizer is None else ops.convert_to_tensor(optimizer.scale_loss(1.0))

    def compute_scaled_loss(tensors: list[Tensor]) -> tuple[Tensor, Any]:
        with substitute_variables(variables, tensors[: len(variables)]):
            bound_loss = functools.partial(loss, *tensors[len(variables) :])
            (value, logs), updates = capture_updates(state, bound_loss)
        return value * scale, ({"loss": value, **logs}, updates)

    if values is None:
        values = [variable.value for variable in variables]
    (logs, updates), gradients = backend.value_and_grad(compute_scaled_loss, [*values, *inputs])
    commit_updates(state, updates)
    return [gradient / scale for gradient in gradients], logs


def apply_gradients(
    optimizer: keras.Optimizer, gradients: Sequence[Tensor], variables: list[keras.Variable]
) -> Logs:
    """Averages `gradients` over replicas, clips and applies them, and returns `UPDATE_LOGS`."""
    inner_optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    gradients = backend.all_reduce_mean(list(gradients))
    norm, mean, maximum = compute_magnitudes(gradients)
    if inner_optimizer.global_clipnorm:  # on tensorflow, Keras would clip per replica
        clip_scale = ops.minimum(1.0, inner_optimizer.global_clipnorm / norm)
        mean, maximum, *gradients = (x * clip_scale for x in (mean, maximum, *gradients))
    learning_rate = read_value(inner_optimizer.learning_rate)
    backend.apply_gradients(optimizer, [optimizer.scale_loss(g) for g in gradients], variables)
    return dict(zip(UPDATE_LOGS, (learning_rate, norm, mean, maximum), strict=True))
