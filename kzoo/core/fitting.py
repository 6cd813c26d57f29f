"""Validating and preparing the arguments of Keras' `compile`, `fit`, `evaluate` and `predict`."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kzoo.core.divergence import StopOnDivergence
from kzoo.core.errors import ConfigError
from kzoo.core.log_queue import LogQueue
from kzoo.core.metric_modes import set_monitor_modes


def validate_compile_arguments(kwargs: dict[str, Any], model_name: str) -> None:
    """Raises `ConfigError` for the `compile` arguments that a model with a custom step rejects."""
    for name in ("loss", "metrics", "weighted_metrics"):
        if kwargs.get(name) is not None:
            raise ConfigError(
                f"`{name}` must be omitted, since {model_name} defines its own {name}. "
                f"Received: {name}={kwargs[name]!r}."
            )
    if (step_count := kwargs.get("steps_per_execution", 1)) != 1:
        raise ConfigError(
            "`steps_per_execution` must be 1, so that callbacks receive every step. "
            f"Received: steps_per_execution={step_count}."
        )


def bind_fit_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `keras.Model.fit` that follow `x`, all by name."""
    bound = inspect.signature(keras.Model.fit).bind(None, None, *args, **kwargs)
    return dict(list(bound.arguments.items())[2:])


def prepare_callbacks(callbacks: Any, model: keras.Model) -> Any:
    """Returns `callbacks` with a `LogQueue`, and their or the model's `StopOnDivergence` first."""
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    callbacks = keras.tree.flatten(callbacks or [])
    set_monitor_modes(callbacks, model)
    stops = [callback for callback in callbacks if isinstance(callback, StopOnDivergence)]
    others = [callback for callback in callbacks if callback not in stops]
    if not any(isinstance(callback, LogQueue) for callback in others):
        others.append(LogQueue())
    return (stops or [model.divergence_stop()]) + others


def validate_data(x: Any, y: Any, validate: Callable[[Any, Any], None]) -> Any:
    """Calls `validate(inputs, labels)` on arrays, or on the first batch of a dataset or iterator.

    Returns:
        `x`, or for an iterator a generator that starts with the consumed batch.
    """
    if hasattr(x, "shape") or isinstance(x, list | tuple | dict):
        validate(x, y)
        return x
    first_batch = x[0] if isinstance(x, keras.utils.PyDataset) else next(iter(x))
    validate(*keras.utils.unpack_x_y_sample_weight(first_batch)[:2])
    if isinstance(x, Iterator):
        return (batch for batch in itertools.chain([first_batch], x))
    return x
