"""Capturing and restoring the training state: model, optimizers and callbacks."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

from kzoo.core import backend
from kzoo.core.errors import DivergedError
from kzoo.core.keras_internals import CALLBACK_STATE_ATTRIBUTES, list_optimized_variables
from kzoo.core.metric_modes import infer_mode
from kzoo.core.optimizers import find_optimizer_attributes
from kzoo.core.state import restore_values, snapshot_values, validate_shapes
from kzoo.io.checkpoints import CheckpointState

# The built-in callbacks with state between epochs.
_KERAS_CALLBACKS = (
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.EarlyStopping,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.SwapEMAWeights,
)


def capture_training_state(model: keras.Model, callbacks: Sequence[Callback]) -> CheckpointState:
    """Copies the training state to the host, including that of the seed generators.

    Raises:
        DivergedError: A trainable or optimizer variable is not finite.
    """
    values, optimizers = snapshot_values(model.variables), find_optimizer_attributes(model)
    slots = {path: snapshot_values(optimizer.variables) for path, optimizer in optimizers.items()}
    trained = [(v, x) for v, x in zip(model.variables, values, strict=True) if v.trainable]
    for path, optimizer in optimizers.items():
        trained += zip(optimizer.variables, slots[path], strict=True)
    for variable, value in trained:
        if not np.isfinite(value).all():
            raise DivergedError(f"Training diverged: {variable.path} contains NaN or infinity.")
    indices = {id(variable): index for index, variable in enumerate(model.variables)}
    return {
        "names": [variable.path for variable in model.variables],
        "model": values,
        "optimizer": slots.pop("optimizer", []),
        "other_optimizers": {
            path: {
                "variables": slots[path],
                "trains": [indices.get(id(v)) for v in list_optimized_variables(optimizers[path])],
            }
            for path in slots
        },
        "random": backend.get_random_state(),
        "callbacks": {k: _get_callback_state(x) for k, x in _index_callbacks(callbacks).items()},
    }


def restore_training_state(
    state: CheckpointState, model: keras.Model, callbacks: Sequence[Callback]
) -> None:
    """Restores a captured `state`. Callbacks that are absent from it are unchanged."""
    groups = [(model.variables, state["model"], "model")]
    if "optimizer" in state:  # absent when a new stage starts with new optimizers
        groups += _match_optimizers(state, model)
    for group in groups:
        validate_shapes(*group)
    for group in groups:
        restore_values(*group)
    backend.set_random_state(state["random"])
    for name, callback in _index_callbacks(callbacks).items():
        if (saved := state["callbacks"].get(name)) is None:
            continue
        if hasattr(callback, "set_state"):
            callback.set_state(saved)
        elif saved.get("criterion", _get_criterion(callback)) == _get_criterion(callback):
            vars(callback).update(_select_state(saved))


def _match_optimizers(state: CheckpointState, model: keras.Model) -> list[tuple[Any, Any, str]]:
    """Pairs each optimizer's variables with their saved values, building it if necessary."""
    groups, variables = [], model.variables
    for path, optimizer in find_optimizer_attributes(model).items():
        if path == "optimizer":
            groups.append((optimizer.variables, state["optimizer"], "optimizer"))
        elif saved := state.get("other_optimizers", {}).get(path):
            indices = saved["trains"]
            if not optimizer.built and indices and set(indices) <= set(range(len(variables))):
                optimizer.build([variables[index] for index in indices])
            if indices or not optimizer.built:  # else it had made no update yet
                groups.append((optimizer.variables, saved["variables"], f"optimizer {path}"))
    return groups


def _get_criterion(callback: Callback) -> list[Any]:
    """Returns the monitor and mode to which a Keras callback's `best` refers."""
    monitor, mode = getattr(callback, "monitor", ""), getattr(callback, "mode", "auto")
    return [monitor, infer_mode(monitor, callback.model) if mode == "auto" else mode]


@contextlib.contextmanager
def preserve_model_state(model: keras.Model) -> Iterator[None]:
    """Restores the variables of `model` and the backend's random state on exit."""
    variables = model.variables
    values, random_state = snapshot_values(variables), backend.get_random_state()
    try:
        yield
    finally:
        restore_values(variables, values, "model")
        backend.set_random_state(random_state)  # on torch, even `predict` advances it


def _get_callback_state(callback: Callback) -> Any:
    if hasattr(callback, "get_state"):
        return callback.get_state()
    if isinstance(callback, _KERAS_CALLBACKS):
        return _select_state(vars(callback)) | {"criterion": _get_criterion(callback)}
    return None


def _select_state(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in attributes.items() if name in CALLBACK_STATE_ATTRIBUTES}


def _index_callbacks(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Keys callbacks by `CLASS/INDEX`, which adding a callback of another class preserves."""
    by_key, counts = {}, collections.Counter[str]()
    for callback in callbacks:
        class_name = type(callback).__name__
        by_key[f"{class_name}/{counts[class_name]}"] = callback
        counts[class_name] += 1
    return by_key
