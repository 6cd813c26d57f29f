"""Applying validation and best-epoch selection to the network pruned to its target sparsity."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras.callbacks import BackupAndRestore, Callback, ModelCheckpoint, SwapEMAWeights

from kzoo.callbacks.ema import find_emas
from kzoo.callbacks.fit_context import FitContext
from kzoo.callbacks.monitors import selects_epoch
from kzoo.core.ema import ExponentialMovingAverage
from kzoo.core.errors import ConfigError
from kzoo.core.state import assign_values, snapshot_values
from kzoo.ops.keras_overrides import patch_attributes
from kzoo.pruning.pruner import Pruner


class PruningLifecycle(Callback):
    """The base of the callbacks that end a `fit` by pruning to the target sparsity.

    While `fit` validates and runs `on_epoch_end`, the model contains the pruned view: the network
    that `fit` would produce if it ended there. Training then continues from the previous state.
    """

    pruner: Pruner
    _fit: FitContext

    def prune_to_target(self) -> Any:
        """Prunes the model and its EMAs to the target sparsity, and recalibrates batch norm."""
        raise NotImplementedError

    def finalize(self) -> None:
        """Calls `prune_to_target` permanently, at the end of training."""
        raise NotImplementedError

    def is_trained_at_target(self) -> bool:
        """Returns whether the weights have been trained at the target sparsity."""
        raise NotImplementedError

    def is_selectable(self, monitor: str) -> bool:
        """Returns whether the current weights may be chosen as the best by the log `monitor`."""
        return self.is_trained_at_target()

    def find_emas(self) -> list[ExponentialMovingAverage]:
        """Lists the model's built-in EMA, if any, and that of each `EMA` callback."""
        return find_emas(self._fit, self.model)

    def list_assigned_variables(self) -> list[keras.Variable]:
        """Lists the variables that `prune_to_target` assigns."""
        pruner, emas = self.pruner, self.find_emas()
        groups = [pruner.variables, *pruner.find_ema_variables(emas, self.model.optimizer)]
        groups += [pruner.calibrator.variables, *(x.of(pruner.calibrator.variables) for x in emas)]
        return [variable for group in groups for variable in group]

    def infer_total_steps(self, epoch: int, completed_steps: int) -> int:
        """Returns the step count at the end of `fit`, which begins `epoch` after `completed_steps`.

        `ModelConfig.for_steps` cannot replace this. `Pruning` and `Sparse` have no recipe, and a
        classifier from `Recipe.build` must reach its sparsity in a `fit` of any length. A schedule
        that `for_steps` sets, such as the GQN's, instead keeps the recipe's length in any `fit`.
        """
        params = self.params
        if "total_steps" in params:  # the last epoch is shorter than `params["steps"]`
            return int(params["total_steps"])
        if not params.get("steps"):
            raise ConfigError(
                "The pruning schedule requires the number of training steps, but the data has no "
                "length. Pass `steps_per_epoch` to `fit`, or pass `steps` along with `sparsity`."
            )
        return completed_steps + (params["epochs"] - epoch) * int(params["steps"])

    def attach_hooks(self, fit: FitContext) -> None:
        """Wraps the hooks of the callback list of `fit`. Call it from `set_model`."""
        self._fit, self._view, self._is_view_active = fit, contextlib.ExitStack(), False
        self._validate_callbacks()
        hooks = fit.callback_list
        test_begin, test_end = hooks.on_test_begin, hooks.on_test_end
        epoch_end, train_end = hooks.on_epoch_end, hooks.on_train_end

        def on_test_begin(logs: Any = None) -> None:
            test_begin(logs)
            self._enter_view()

        def on_test_end(logs: Any = None) -> None:
            if self._find_callbacks(SwapEMAWeights):  # its `on_test_end` swaps the weights back
                self._view.close()
            test_end(logs)

        def on_train_end(logs: Any = None) -> None:
            train_end(logs)  # `EarlyStopping` may restore older weights here
            self.finalize()

        hooks.on_test_begin, hooks.on_test_end = on_test_begin, on_test_end
        hooks.on_epoch_end = functools.partial(self._end_epoch, epoch_end)
        hooks.on_train_end = on_train_end

    def _validate_callbacks(self) -> None:
        for callback in self._find_callbacks(ModelCheckpoint):
            if callback.save_best_only and callback.save_freq != "epoch":
                raise ConfigError(
                    "Under pruning, `save_freq` must be 'epoch' in a `ModelCheckpoint` with "
                    f"save_best_only=True. Received: save_freq={callback.save_freq}."
                )
        kernel_ids = set(map(id, self.pruner.variables))
        callbacks = [*self._fit.sibling_callbacks, *self._fit.callbacks.callbacks]
        for other in find_lifecycles(callbacks):
            variables = other.pruner.variables if hasattr(other, "pruner") else ()
            if other is not self and kernel_ids & set(map(id, variables)):
                raise ConfigError(
                    "Two sparsifiers prune the same kernels. Use one `Pruning` callback or one "
                    "sparse model, or make their layers disjoint with `exclude`."
                )

    def _find_callbacks(self, callback_class: type) -> list[Any]:
        return [x for x in self._fit.sibling_callbacks if isinstance(x, callback_class)]

    def _end_epoch(self, dispatch: Callable[..., None], epoch: int, logs: Any = None) -> None:
        callbacks, deferred = self._fit.sibling_callbacks, list[Callable[[], None]]()
        skipped = [x for x in callbacks if not is_enabled(x, [self])]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._view)
            for callback in self._find_callbacks(SwapEMAWeights):
                callback.on_epoch_end(epoch, logs)
                skipped.append(callback)
            if any(selects_epoch(x) and x not in skipped for x in callbacks):
                self._enter_view()
            for callback in callbacks:
                if callback in skipped:
                    stack.enter_context(patch_attributes(callback, on_epoch_end=lambda *args: None))
                elif self._saves_training_state(callback):
                    defer = functools.partial(_defer_hook, deferred, callback.on_epoch_end)
                    stack.enter_context(patch_attributes(callback, on_epoch_end=defer))
            dispatch(epoch, logs)
        for hook in deferred:
            hook()

    def _saves_training_state(self, callback: Callback) -> bool:
        if isinstance(callback, ModelCheckpoint):  # before the target, its file is for resuming
            return not (callback.save_best_only or self.is_trained_at_target())
        return isinstance(callback, BackupAndRestore) or hasattr(callback, "saves_training_state")

    def _enter_view(self) -> None:
        if not self._is_view_active:
            variables = self.list_assigned_variables()
            self._view.enter_context(preview_change(variables, self.prune_to_target))
            self._view.enter_context(patch_attributes(self, _is_view_active=True))


def _defer_hook(queue: list[Callable[[], None]], hook: Callable[..., None], *args: Any) -> None:
    queue.append(functools.partial(hook, *args))


@contextlib.contextmanager
def preview_change(variables: list[keras.Variable], change: Callable[[], Any]) -> Iterator[None]:
    """Calls `change`, and restores on exit the elements of `variables` not assigned since."""
    originals = snapshot_values(variables)
    try:
        change()
    except BaseException:
        assign_values(variables, originals)
        raise
    previewed = snapshot_values(variables)
    try:
        yield
    finally:
        values = zip(originals, previewed, snapshot_values(variables), strict=True)
        restored = [np.where(new == preview, old, new) for old, preview, new in values]
        assign_values(variables, restored)


def find_lifecycles(callbacks: Iterable[Callback]) -> list[PruningLifecycle]:
    """Lists the `callbacks` that prune."""
    return [callback for callback in callbacks if isinstance(callback, PruningLifecycle)]


def is_enabled(callback: Callback, lifecycles: Sequence[PruningLifecycle]) -> bool:
    """Returns False if `callback` would stop at or select an epoch not trained at the target."""
    if isinstance(callback, keras.callbacks.EarlyStopping):
        return all(lifecycle.is_trained_at_target() for lifecycle in lifecycles)
    return not selects_epoch(callback) or all(x.is_selectable(callback.monitor) for x in lifecycles)
