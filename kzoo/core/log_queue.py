"""Fetching the logs of many training steps at once, so that the host runs ahead of the device."""

import collections
import time
from collections.abc import Callable, Sequence
from typing import Any

from keras.callbacks import BackupAndRestore, Callback, ModelCheckpoint, ProgbarLogger

from kzoo.core import backend, parallel
from kzoo.core.keras_internals import find_fit_locals, is_default_hook
from kzoo.core.stepping import get_portable_step

FETCH_INTERVAL_SECONDS = 1.0
MAX_PENDING_STEPS = 256
_UNCOORDINATED_STEPS = 16  # the interval of processes that cannot agree on a measured one
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def allow_delay[Hook](hook: Hook) -> Hook:
    """Marks a callback's batch hook as correct even if `LogQueue` delays `on_train_batch_end`."""
    vars(hook)["allows_delay"] = True
    return hook


def allows_delay(callback: Callback) -> bool:
    """Returns whether `callback` is known not to need the model's state at each step."""
    if type(callback) in (ModelCheckpoint, BackupAndRestore):
        return bool(callback.save_freq == "epoch")
    hooks = (getattr(callback, name) for name in _BATCH_HOOKS)
    are_marked = all(is_default_hook(hook) or hasattr(hook, "allows_delay") for hook in hooks)
    return are_marked or type(callback) is ProgbarLogger


class LogQueue(Callback):
    """Keeps each step's logs on the device, and delays `on_train_batch_end` until a bulk fetch.

    The callbacks still receive every step, in order, and before validation or `on_epoch_end`.
    If any callback does not allow the delay, each step's logs are fetched at once.

    Args:
        needs_fetch: Whether to fetch after the current step. All processes must get one result.
        nested_callbacks: The callbacks whose hooks another callback calls.

    Attributes:
        pending: The batch index and the logs of each step that the callbacks have not received.
    """

    def __init__(
        self, needs_fetch: Callable[[], bool] = bool, nested_callbacks: Sequence[Callback] = ()
    ) -> None:
        super().__init__()
        self._needs_fetch, self._nested_callbacks = needs_fetch, nested_callbacks
        self.pending = collections.deque[tuple[int, dict[str, Any]]]()

    def on_train_begin(self, logs: Any = None) -> None:
        model, fit_locals = self.model, find_fit_locals()
        if fit_locals is None or get_portable_step(type(model).train_step) is None:
            return  # any other step may return tensors that the next one overwrites
        hooks = fit_locals[0]
        callbacks = [*hooks.callbacks, *self._nested_callbacks]
        needs_each_step = model.run_eagerly or not all(map(allows_delay, callbacks))
        self._is_delaying = not parallel.all_reduce_max(needs_each_step)
        self._unsynced_model = model  # on jax, reading `self.model` assigns every variable
        self._callback_list, hooks.on_train_batch_end = hooks, self._enqueue
        hooks.on_test_begin = self._flush_before(hooks.on_test_begin)
        hooks.on_epoch_end = self._flush_before(hooks.on_epoch_end)
        self._capacity, self._start_time = 1, time.monotonic()

    def _flush_before(self, hook: Callable[..., None]) -> Callable[..., None]:
        def flush_and_call(*args: Any, **kwargs: Any) -> None:
            self.flush()
            hook(*args, **kwargs)

        return flush_and_call

    def _enqueue(self, batch: int, logs: dict[str, Any]) -> None:
        self.pending.append((batch, logs))
        is_full = len(self.pending) >= self._capacity
        if is_full or self._unsynced_model.stop_training or self._needs_fetch():
            self.flush()

    def flush(self) -> None:
        """Fetches the pending logs in one transfer, and calls the callbacks for each step."""
        if not self.pending:
            return
        # A wrapped network's metric may be a vector, which remains a tensor, as in Keras.
        names = [name for name, x in self.pending[-1][1].items() if len(x.shape) == 0]
        tensors = [logs[name] for _, logs in self.pending for name in names]
        values = iter(backend.fetch_scalars(tensors))
        if self._is_delaying:
            self._capacity = self._choose_capacity()
        try:
            while self.pending:
                batch, logs = self.pending.popleft()
                logs = dict(sorted(logs.items())) | dict(zip(names, values, strict=False))
                for callback in self._callback_list.callbacks:
                    callback.on_train_batch_end(batch, logs=logs)
        finally:
            self.pending.clear()
        self._start_time = time.monotonic()

    def _choose_capacity(self) -> int:
        """Returns the step count until the next fetch, which is the same in every process."""
        if parallel.get_process_info() != backend.get_process_info():
            return _UNCOORDINATED_STEPS
        step_seconds = max(time.monotonic() - self._start_time, 1e-9) / len(self.pending)
        capacity = min(max(FETCH_INTERVAL_SECONDS / step_seconds, 1), MAX_PENDING_STEPS)
        return parallel.all_reduce_max(int(capacity))
