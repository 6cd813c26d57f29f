"""Saving and resuming any Keras model's training."""

import logging
import os
import weakref
from typing import Any, Literal

import keras

from kzoo.callbacks.checkpoint_manager import CheckpointManager
from kzoo.callbacks.experiment import describe_experiment, find_difference
from kzoo.callbacks.fit_context import FitContext
from kzoo.callbacks.monitors import adds_logs, describe_stop, is_still_stopped
from kzoo.callbacks.pruning_lifecycle import find_lifecycles
from kzoo.callbacks.training_state import restore_training_state
from kzoo.core import parallel
from kzoo.core.config import make_unknown_name_error
from kzoo.core.errors import ConfigError, RunError
from kzoo.core.keras_internals import set_initial_epoch
from kzoo.core.log_queue import allow_delay
from kzoo.core.metric_modes import SAMPLE_METRIC_PREFIXES, infer_mode
from kzoo.core.model import Model
from kzoo.core.optimizers import find_optimizers, get_learning_rate
from kzoo.core.paths import expand_path
from kzoo.io.checkpoints import CheckpointState, Criterion, lock_directory

logger = logging.getLogger(__name__)

# Callbacks change an optimizer's learning rate. If it is still the one that `Checkpoint` last saw,
# a second `fit` in this process continues the same experiment.
_LAST_LEARNING_RATES = weakref.WeakKeyDictionary[keras.optimizers.Optimizer, float | None]()


class Checkpoint(keras.callbacks.Callback):
    """Saves all training state after each epoch. The same call of `fit` then resumes.

    A checkpoint contains the weights, every optimizer, the seed generators and the other
    callbacks' state: that of Keras' `ModelCheckpoint`, `EarlyStopping` and `ReduceLROnPlateau`,
    and of any callback with `get_state()` and `set_state(state)`, such as `EMA`. Writes are
    atomic, and a corrupt checkpoint falls back to the one before.

    Args:
        directory: The directory of the checkpoint files.
        keep: The number of most recent checkpoints to retain, in addition to the best.
        monitor: The metric that ranks the checkpoints. Defaults to `val_loss` or `loss`.
        mode: Whether `monitor` is minimized or maximized. `auto` infers it from the metric.

    Raises:
        RunError: In `fit`, if `directory` belongs to another architecture, loss or optimizer.
    """

    # Under pruning, `on_epoch_end` must see the training state and not the pruned network.
    saves_training_state = True

    def __init__(
        self,
        directory: str | os.PathLike[str],
        keep: int = 3,
        monitor: str | None = None,
        mode: Literal["auto", "min", "max"] = "auto",
    ) -> None:
        super().__init__()
        if mode not in ("auto", "min", "max"):
            raise ConfigError(f"`mode` must be 'auto', 'min' or 'max'. Received: mode={mode!r}.")
        self.directory = expand_path(directory)
        self._manager = CheckpointManager(self.directory, keep)
        self._monitor, self._mode = monitor, mode
        self._fit: FitContext | None = None
        self._lock: Any = None

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._unsynced_model = model  # on jax, reading `self.model` assigns every variable
        if (fit := FitContext.find()) is None:
            return
        fit.build(model)
        if self._monitor:
            fit.build_metrics(model)
        # Run last: other callbacks reset in `on_train_begin` and update in `on_epoch_end`.
        self._fit, self._other_callbacks = fit, fit.run_last(self)
        self._manager.criterion = self._resolve_criterion(fit.validates)
        for callback in self._other_callbacks:
            if isinstance(callback, keras.callbacks.CSVLogger) and self._manager.files.steps():
                callback.append = True  # or resuming would erase the earlier epochs

    def _resolve_criterion(self, validates: bool) -> Criterion:
        monitor = self._monitor or ("val_loss" if validates else "loss")
        if self._monitor and (names := self._list_log_names()) is not None:
            names += [f"val_{name}" for name in names if validates]
            if monitor not in names:
                raise make_unknown_name_error("metric to monitor", monitor, names)
        mode = infer_mode(monitor, self.model) if self._mode == "auto" else self._mode
        if mode is None:
            raise ConfigError(
                f"Cannot infer whether monitor={monitor!r} is minimized or maximized. Check its "
                "name, or pass mode='min' or mode='max'."
            )
        return Criterion(monitor, mode)

    def _list_log_names(self) -> list[str] | None:
        """Returns None if a custom step or callback may log other names."""
        model = self.model
        if any(map(adds_logs, self._other_callbacks)):
            return None
        if not isinstance(model, Model) and type(model).train_step is not keras.Model.train_step:
            return None
        return ["learning_rate", *model.get_metrics_result()]

    def on_train_begin(self, logs: Any = None) -> None:
        if self._fit is None:
            raise RunError("`Checkpoint` must be passed to `fit` in a list, not a CallbackList.")
        self._experiment, self._is_interrupted = describe_experiment(self.model), False
        self._has_seen_monitor = self._monitor is None or self._mode != "auto"
        try:
            with parallel.process_group():
                state = parallel.run_on_main_process(self._lock_and_load)
            if state is not None:
                self._validate_experiment(state)
            trust_format_1 = not find_lifecycles(self._other_callbacks)
            self._manager.resume(state, self.model, self._other_callbacks, trust_format_1)
        except RunError:
            self._release_lock()
            raise
        self._record_learning_rates()
        self._steps = state["step"] if state else 0
        if state is None:
            return
        epoch_count = self.params["epochs"]
        if is_still_stopped(state, self._other_callbacks, epoch_count):
            self._fit.skip_epochs(self.model, max(epoch_count, state["epoch"]))
            logger.info(f"{self.directory} stopped early, after epoch {state['epoch']}.")
        else:
            self._fit.skip_epochs(self.model, state["epoch"])
            logger.info(f"Resuming from {self.directory}, after epoch {state['epoch']}.")

    def _lock_and_load(self) -> CheckpointState | None:
        # A `fit` that fails never calls `on_train_end`, so the next one may find the lock taken.
        self._lock = lock_directory(self.directory, per_process=True)
        return self._manager.files.load_latest()

    def _validate_experiment(self, state: CheckpointState) -> None:
        if "epoch" not in state:
            raise RunError(f"{self.directory} belongs to a recipe's run. Use another directory.")
        if (saved := state.get("experiment")) is None:  # format 1
            return
        configs = self._experiment["optimizer"], saved["optimizer"]
        rows = zip(find_optimizers(self.model), *configs, state["learning_rates"], strict=False)
        for optimizer, config, saved_config, saved_rate in rows:
            rate = get_learning_rate(optimizer)
            is_trained = bool(keras.ops.convert_to_numpy(optimizer.iterations))
            if is_trained and rate in (saved_rate, _LAST_LEARNING_RATES.get(optimizer)):
                config["learning_rate"] = saved_config.get("learning_rate")
        if difference := find_difference(saved, self._experiment):
            raise RunError(
                f"The checkpoints in {self.directory} are of another model or optimizer: "
                f"{difference}. Use another directory, or undo the change."
            )

    def _record_learning_rates(self) -> list[float | None]:
        rates = {x: get_learning_rate(x) for x in find_optimizers(self.model)}
        _LAST_LEARNING_RATES.update(rates)
        return list(rates.values())

    def _release_lock(self) -> None:
        if self._lock:
            self._lock.release(force=True)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        set_initial_epoch(self._unsynced_model, None)  # or a later `fit` would skip epochs too
        self._record_learning_rates()

    def on_train_end(self, logs: Any = None) -> None:
        set_initial_epoch(self._unsynced_model, None)
        self._release_lock()

    @allow_delay
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps += self._unsynced_model.steps_per_execution
        self._is_interrupted = self._unsynced_model.stop_training

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        metrics = {name: x for name, x in (logs or {}).items() if isinstance(x, int | float)}
        monitor, is_stopped = self._manager.criterion.monitor, self._unsynced_model.stop_training
        stop = None
        if is_stopped and not self._is_interrupted:
            stop = describe_stop(self._other_callbacks, self.params["epochs"])
        self._manager.save(
            self._steps,
            self.model,
            self._other_callbacks,
            metrics,
            all(x.is_selectable(monitor) for x in find_lifecycles(self._other_callbacks)),
            epoch=epoch + 1,
            experiment=self._experiment,
            learning_rates=self._record_learning_rates(),
            stop=stop,
        )
        self._validate_monitor(metrics)

    def _validate_monitor(self, metrics: dict[str, float]) -> None:
        """Rejects a name that only a custom step or callback could log, once none has."""
        assert self._fit is not None
        monitor = self._manager.criterion.monitor
        self._has_seen_monitor |= monitor in metrics or monitor.startswith(SAMPLE_METRIC_PREFIXES)
        is_complete = not self._fit.validates or any(name.startswith("val_") for name in metrics)
        if is_complete and not self._has_seen_monitor:
            self._release_lock()
            error = make_unknown_name_error("metric to monitor", monitor, metrics or ["loss"])
            raise ConfigError(
                f"{error} This epoch is saved. If a callback logs the metric only in later epochs, "
                "pass `mode`."
            )

    def restore_best(self) -> None:
        """Restores the best checkpoint into the fitted model and its callbacks.

        After a pruning `fit`, the model is then pruned and recalibrated, as when `fit` returns.
        """
        if self._manager.best is None:
            raise RunError(
                f"There is no best checkpoint: no epoch logged {self._manager.criterion.monitor!r}"
                ", or none was trained at the target sparsity."
            )
        state = self._manager.files.load(self._manager.best["step"])
        restore_training_state(state, self.model, self._other_callbacks)
        self._record_learning_rates()
        for lifecycle in find_lifecycles(self._other_callbacks):
            lifecycle.finalize()
