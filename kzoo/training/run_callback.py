"""The callback that orders a run's logging, evaluation, checkpoints and previews in `fit`."""

import logging
import math
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

from kzoo.callbacks.checkpoint_manager import CheckpointManager
from kzoo.callbacks.examiner import Examiner
from kzoo.callbacks.fit_context import FitContext
from kzoo.callbacks.monitors import describe_stop
from kzoo.callbacks.pruning_lifecycle import PruningLifecycle, find_lifecycles, is_enabled
from kzoo.core.config import make_unknown_name_error
from kzoo.core.errors import KzooError
from kzoo.core.keras_internals import refresh_jax_state
from kzoo.core.log_queue import LogQueue, allow_delay
from kzoo.core.metric_modes import SAMPLE_METRIC_PREFIXES
from kzoo.core.state import snapshot_values
from kzoo.io.checkpoints import CheckpointState
from kzoo.training.run_logger import RunLogger
from kzoo.training.sampling import SampleMetric
from kzoo.training.signals import DeferredSignalHandler
from kzoo.training.stages import Stage

logger = logging.getLogger(__name__)


class RunCallback(Callback):
    """Orders the events around each step of a stage, so that every checkpoint is complete.

    `fit` runs the stage's remaining steps as one epoch. For `callbacks`, an epoch is
    `monitor.every_steps` steps and batch indices count from the run's start, so a resumed run makes
    the same calls as an uninterrupted one. An exception between two steps is raised only after
    the checkpoint is saved. Logs arrive in bulk, and the events follow only the newest step.

    Attributes:
        state: The checkpoint to resume from, until it is restored; later, the stage's last one.
    """

    def __init__(
        self,
        stage: Stage,
        examiner: Examiner,
        state: CheckpointState | None,
        manager: CheckpointManager,
        run_logger: RunLogger,
        signals: DeferredSignalHandler,
        callbacks: list[Callback],
        sample_metric: SampleMetric | None,
    ) -> None:
        super().__init__()
        self.stage, self.examiner, self.state = stage, examiner, state
        self.run_logger, self.signals = run_logger, signals
        self.recipe, self.history = run_logger.recipe, run_logger.history
        self.step = self._saved_step = len(self.history)
        self.divergence_stop = examiner.model.divergence_stop()
        self._manager, self._callbacks, self._sample_metric = manager, callbacks, sample_metric
        self._stateful_callbacks = [self.divergence_stop, *callbacks]
        steps, self._epoch_steps = self.recipe.train.steps, self.recipe.monitor.every_steps
        epochs = math.ceil(steps / self._epoch_steps)
        self._callback_list = keras.callbacks.CallbackList(
            callbacks, epochs=epochs, steps=self._epoch_steps, total_steps=steps, verbose=0
        )
        self._sample_steps = self.recipe.monitor.fid_every_steps or self._epoch_steps
        self.log_queue = LogQueue(self._needs_fetch, callbacks)
        self._lifecycles: list[PruningLifecycle] = []
        self._step_log_names: set[str] = set()  # the other logs are periodic
        self._is_in_epoch = self._is_stopped_at_epoch_end = False

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._unsynced_model = model  # on jax, reading `self.model` assigns every variable
        self._callback_list.set_model(model)
        if fit := FitContext.find():
            self._lifecycles = find_lifecycles([*fit.sibling_callbacks, *self._callbacks])

    def on_train_begin(self, logs: Any = None) -> None:
        self._callback_list.on_train_begin(logs)
        self._manager.resume(self.state, self.model, self._stateful_callbacks)
        if self.step < self.stage.end:
            self.state = None  # a large model's state takes gigabytes

    def _needs_fetch(self) -> bool:
        """Returns whether an event is due after the newest step."""
        step = self.step + len(self.log_queue.pending)
        return (
            step == self.stage.end
            or step % self._epoch_steps == 0
            or step % self._sample_steps == 0
            or step % self.recipe.train.checkpoint_every_steps == 0
            or self.signals.pending_error is not None
        )

    @allow_delay
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.log_queue.pending:
            return
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self._call_hooks(self._callbacks, "on_epoch_begin", self.step // self._epoch_steps, {})
        self._call_hooks(self._callbacks, "on_train_batch_begin", self.step, logs or {})
        self._stop_if_requested()
        refresh_jax_state(self._unsynced_model)  # in case reading the batch fails

    @allow_delay
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._call_hooks(self._callbacks, "on_train_batch_end", self.step, logs)
        self.step += 1
        self.history.record_logs(self.step, logs)
        self._step_log_names.update(logs)
        if not self.log_queue.pending:
            self._handle_events()

    def _handle_events(self) -> None:
        signals = self.signals
        signals.synchronize()
        is_last = self.step == self.stage.end or self._unsynced_model.stop_training
        is_epoch_end = is_last or self.step % self._epoch_steps == 0
        is_sample_step = is_last or self.step % self._sample_steps == 0
        if is_sample_step:
            with signals.defer_errors():
                self._log_sample_metrics()
        if is_epoch_end:
            self._end_epoch()
            signals.synchronize()
        with signals.defer_errors():
            self.run_logger.log_steps()

        is_due = self.step % self.recipe.train.checkpoint_every_steps == 0
        is_best = (is_sample_step or is_epoch_end) and self._is_new_best()
        if is_due or is_best or is_last or self._unsynced_model.stop_training:
            self._save_checkpoint(is_scheduled=True)
        try:
            if is_epoch_end and not signals.pending_error:
                with signals.defer_errors(), signals.allow_interrupts():  # sampling can be slow
                    self.run_logger.save_curves_and_previews(self.model)
        finally:
            self._stop_if_requested()

    def on_train_end(self, logs: Any = None) -> None:
        self._callback_list.on_train_end(logs)
        if self._callbacks and self.state:  # `EarlyStopping` and `Pruning` change the weights here
            values = snapshot_values(self.model.variables)
            if not all(map(np.array_equal, values, self.state["model"], strict=True)):
                self.state = self.state | {"final_model": values}
                self._manager.write(self.state)

    def save_before_exit(self) -> None:
        """Saves the last completed step of an interrupted run."""
        self.log_queue.flush()
        self._save_checkpoint(is_scheduled=False)
        if self.step:
            logger.info(f"Saved at step {self.step}. The same call resumes.")

    def _stop_if_requested(self) -> None:
        if error := self.signals.pending_error:
            self.save_before_exit()
            raise error

    def _call_hooks(self, callbacks: list[Callback], hook: str, index: int, logs: Any) -> None:
        """Calls `hook` of every callback, even after one raises, so that their states agree.

        Unlike `CallbackList`, this passes `logs` itself, which a callback may extend.
        """
        for callback in callbacks:
            with self.signals.defer_errors(is_local=True):
                getattr(callback, hook)(index, logs)

    def _log_sample_metrics(self) -> None:
        """Adds the sample metrics to this step's logs. A `KzooError` or a signal skips them."""
        if self._sample_metric is None or self.signals.pending_error:
            return
        try:
            with self.signals.allow_interrupts():
                metrics = self._sample_metric()
        except KzooError as error:
            logger.info(f"No sample metrics at step {self.step}. {error}")
        except BaseException as error:
            if error is not self.signals.pending_error:
                raise
        else:
            self.run_logger.log_sample_metrics(metrics)

    def _end_epoch(self) -> None:
        signals, model = self.signals, self._unsynced_model
        with signals.defer_errors():
            self.history.record_logs(self.step, self.examiner.validate())
        if self.step == self.stage.end < self.recipe.train.steps and self.step % self._epoch_steps:
            return  # the epoch continues in the next stage
        self._is_in_epoch, was_stopping = False, model.stop_training
        epoch = (self.step - 1) // self._epoch_steps
        means = self.history.compute_means(epoch * self._epoch_steps) | self._get_periodic_logs()
        logs = dict(means)
        if callbacks := [x for x in self._callbacks if is_enabled(x, self._lifecycles)]:
            with signals.defer_errors(), self.examiner.view_inference_model():
                self._call_hooks(callbacks, "on_epoch_end", epoch, logs)
        added_logs = {name: x for name, x in logs.items() if x is not means.get(name)}
        self.history.record_logs(self.step, added_logs)
        self._is_stopped_at_epoch_end = model.stop_training and not was_stopping
        self._validate_monitor()

    def _validate_monitor(self) -> None:
        """Stops the run with a `ConfigError` if an epoch has not logged the monitored metric."""
        monitor, names, train = (
            self._manager.criterion.monitor,
            self.history.names,
            self.recipe.train,
        )
        is_logged_later = monitor.startswith(SAMPLE_METRIC_PREFIXES) or self.stage.end < train.steps
        if not (monitor in names or train.best_checkpoint_mode != "auto" or is_logged_later):
            error = make_unknown_name_error("train.best_checkpoint_by", monitor, names)
            self.signals.request_stop(error)

    def _get_periodic_logs(self) -> dict[str, float]:
        """Returns the current step's logs that evaluate the weights, such as validation metrics."""
        logs = self.history[self.step]
        return {name: x for name, x in logs.items() if name not in self._step_log_names}

    def _is_new_best(self) -> bool:
        criterion = self._manager.criterion
        value = self._get_periodic_logs().get(criterion.monitor, math.nan)
        return criterion.is_improvement(value, self._manager.best) and self._is_selectable()

    def _is_selectable(self) -> bool:
        return all(x.is_selectable(self._manager.criterion.monitor) for x in self._lifecycles)

    def _save_checkpoint(self, is_scheduled: bool) -> None:
        """Only a scheduled checkpoint, which an uninterrupted run also saves, can be the best."""
        history, stage, step, train = self.history, self.stage, self.step, self.recipe.train
        if step == self._saved_step:
            return
        self.examiner.prepare_checkpoint()
        interval = train.checkpoint_every_steps
        means = history.compute_means(max((step - 1) // interval * interval, stage.start))
        metrics = {name: x for name, x in means.items() if name in self._step_log_names}
        stop = describe_stop(self._callbacks, train.steps)
        state = self._manager.save(
            step,
            self.model,
            self._stateful_callbacks,
            metrics | self._get_periodic_logs(),
            is_scheduled and self._is_selectable(),
            history=history.get_columns(),
            latest=history.get_latest(set(history.names) - self._step_log_names),
            stage=[stage.index, stage.start],
            stop=stop if self._is_stopped_at_epoch_end else None,
        )
        if step == stage.end or self.model.stop_training:
            self.state = state
        self._saved_step = step
        self.run_logger.write_metrics()
