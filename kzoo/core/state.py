"""Substituting, copying and restoring the values of variables."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.errors import RunError
from kzoo.core.keras_internals import inherit_outer_scope


@contextlib.contextmanager
def substitute_variables(
    variables: Iterable[keras.Variable] = (), values: Iterable[Tensor] = ()
) -> Iterator[dict]:
    """Opens a scope in which `variables` read as `values` and all assignments are local.

    Yields:
        The current values, by `id` of variable.
    """
    scope = keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True)
    values_by_id = inherit_outer_scope(scope)
    with scope:
        yield values_by_id


def capture_updates(
    variables: Sequence[keras.Variable], function: Callable[[], Any]
) -> tuple[Any, dict[str, Tensor]]:
    """Returns the result of `function`, and its assignments to `variables` for `commit_updates`."""
    with substitute_variables() as current:
        before = dict(current)
        result = function()
    return result, {
        str(index): current[id(variable)]
        for index, variable in enumerate(variables)
        if current.get(id(variable)) is not before.get(id(variable))
    }


def commit_updates(variables: Sequence[keras.Variable], assigned: dict[str, Tensor]) -> None:
    """Applies the assignments that `capture_updates` returned."""
    for index, value in assigned.items():
        variables[int(index)].assign(value)


def assign_values(variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(backend.to_replicated(value))


def get_values(variables: Iterable[keras.Variable]) -> list[Tensor]:
    """Returns the current values, to pass to a compiled function."""
    return [ops.convert_to_tensor(variable) for variable in variables]


def read_value(variable: keras.Variable) -> Tensor:
    """Returns a variable's value as a tensor that later assignments do not change."""
    return ops.copy(ops.stop_gradient(ops.convert_to_tensor(variable)))


def add_weight(layer: keras.Layer, name: str, value: Tensor, **options: Any) -> keras.Variable:
    """Adds a weight that starts at `value`. Keras' initializers would compile for each shape."""
    return layer.add_weight(
        name=name,
        shape=tuple(value.shape),
        dtype=keras.backend.standardize_dtype(value.dtype),
        initializer=lambda *args, **kwargs: value,
        autocast=False,
        **options,
    )


def add_replicated_weight(layer: keras.Layer, name: str, value: Tensor) -> keras.Variable:
    """Adds non-trainable state that every replica must assign the same value to."""
    return add_weight(layer, name, value, trainable=False, aggregation="only_first_replica")


def snapshot_values(variables: Iterable[keras.Variable]) -> list[np.ndarray]:
    """Copies values to the host, where the next step neither changes nor frees them."""
    return [np.array(ops.convert_to_numpy(read_value(variable))) for variable in variables]


def restore_values(
    variables: Sequence[keras.Variable], values: Sequence[np.ndarray], owner: str
) -> None:
    """Assigns the result of `snapshot_values`, after validating all of its shapes."""
    validate_shapes(variables, values, owner)
    assign_values(variables, values)


def validate_shapes(
    variables: Sequence[keras.Variable], values: Sequence[np.ndarray], owner: str
) -> None:
    """Raises `RunError` unless `values` matches `variables` in count and shapes."""
    saved, expected = ([tuple(x.shape) for x in items] for items in (values, variables))
    pairs = itertools.zip_longest(saved, expected, fillvalue="missing")
    for index, (saved_shape, shape) in enumerate(pairs):
        if saved_shape != shape:
            raise RunError(
                f"The checkpoint is of another {owner}: variable {index} must have shape {shape}. "
                f"Received: shape={saved_shape}. Use another directory."
            )
