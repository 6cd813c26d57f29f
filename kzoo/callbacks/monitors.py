"""Detecting how callbacks affect a `fit`: whether they add logs, select an epoch or stop it."""

from collections.abc import Sequence
from typing import Any

from keras.callbacks import Callback, EarlyStopping, LambdaCallback, ModelCheckpoint

from kzoo.core.keras_internals import is_default_hook
from kzoo.io.checkpoints import CheckpointState

_LOGGING_HOOKS = ("on_epoch_end", "on_train_batch_end", "on_batch_end")


def adds_logs(callback: Callback) -> bool:
    """Returns whether `callback` may add entries to the logs."""
    module = type(callback).__module__
    is_builtin = module.startswith(("keras.", "kzoo.")) and module != "kzoo.callbacks.fid"
    if is_builtin and not isinstance(callback, LambdaCallback):
        return False
    hooks = (getattr(callback, name) for name in _LOGGING_HOOKS)
    return not all(is_default_hook(hook) for hook in hooks)


def selects_epoch(callback: Callback) -> bool:
    """Returns whether `callback` is one of Keras' that choose the best epoch."""
    is_best_only = isinstance(callback, ModelCheckpoint) and callback.save_best_only
    return is_best_only or isinstance(callback, EarlyStopping)


def describe_stop(callbacks: Sequence[Callback], length: int) -> dict[str, Any]:
    """Records the custom callbacks and the planned `length` (epochs or steps) at an early stop."""
    return {"callbacks": _list_custom_classes(callbacks), "length": length}


def is_still_stopped(state: CheckpointState, callbacks: Sequence[Callback], length: int) -> bool:
    """Returns whether the reason for which the training of `state` stopped early still applies.

    `EarlyStopping` applies until it is removed or its `patience` is raised. Another callback's stop
    applies until a callback is removed or the training is lengthened.
    """
    saved = [x for name, x in state["callbacks"].items() if name.startswith("EarlyStopping/")]
    if any(stopper["stopped_epoch"] for stopper in saved):
        stoppers = [callback for callback in callbacks if isinstance(callback, EarlyStopping)]
        return any(
            old["stopped_epoch"]
            and old["wait"] >= new.patience
            and old.get("criterion", [new.monitor])[0] == new.monitor
            for old, new in zip(saved, stoppers, strict=False)
        )
    stop, names = state.get("stop") or {}, set(_list_custom_classes(callbacks))
    return bool(stop) and length <= stop["length"] and set(stop["callbacks"]) <= names


def _list_custom_classes(callbacks: Sequence[Callback]) -> list[str]:
    return sorted({type(callback).__name__ for callback in callbacks if adds_logs(callback)})
