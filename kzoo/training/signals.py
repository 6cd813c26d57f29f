"""Deferring SIGINT, SIGTERM, SIGHUP and exceptions until the state can be saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

from kzoo.core import parallel
from kzoo.core.errors import KzooError, RunError

_EXCEPTION_CODE = 255
"""The substitute for a signal number in a process that has raised an exception."""


class DeferredSignalHandler:
    """A context that records a stop signal instead of raising it. A second SIGINT is raised.

    Attributes:
        pending_error: The exception to raise after saving, or None. With several processes, only
            `synchronize` sets it.
    """

    def __init__(self) -> None:
        self.pending_error: BaseException | None = None
        self._is_single_process = parallel.get_process_info()[1] == 1
        self._signal_number = 0
        self._local_error: BaseException | None = None
        self._is_deferring = True
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other receives signals
            numbers = [signal.SIGINT, signal.SIGTERM]
            hangup = getattr(signal, "SIGHUP", None)  # Windows has none, and `nohup` ignores it
            if hangup and signal.getsignal(hangup) != signal.SIG_IGN:
                numbers.append(hangup)
            for number in numbers:
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle_signal(self, number: int, frame: object) -> None:
        is_second_interrupt = self._signal_number == number == signal.SIGINT
        self._signal_number = number
        if self._is_single_process or is_second_interrupt:
            self.pending_error = _make_exception(number)
            if is_second_interrupt or not self._is_deferring:
                self._is_deferring = True
                raise self.pending_error
        with contextlib.suppress(OSError):  # `print` is not safe in a signal handler
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit without saving.\n")

    def request_stop(self, error: BaseException) -> None:
        """Records `error` as the reason to stop, unless there is an earlier reason."""
        self._local_error = self._local_error or error
        self._signal_number = self._signal_number or _EXCEPTION_CODE
        if self._is_single_process:
            self.pending_error = self.pending_error or error

    def synchronize(self) -> None:
        """Sets `pending_error` in every process if any must stop, so that all stop at one step."""
        if not self._is_single_process and (number := parallel.all_reduce_max(self._signal_number)):
            self.pending_error = self._local_error or _make_exception(number)

    @contextlib.contextmanager
    def defer_errors(self, is_local: bool = False) -> Iterator[None]:
        """Converts an exception into a stop request, unless other processes could deadlock.

        They cannot if the block `is_local`, with no collective. Every process raises a `KzooError`.
        """
        try:
            yield
        except BaseException as error:
            is_safe = is_local or isinstance(error, KzooError) or self._is_single_process
            if error is self.pending_error or not is_safe:
                raise
            self.request_stop(error)

    @contextlib.contextmanager
    def allow_interrupts(self) -> Iterator[None]:
        """Makes a signal raise `pending_error` immediately, if the run has only one process."""
        self._is_deferring = False
        try:
            yield
        finally:
            self._is_deferring = True


def _make_exception(signal_number: int) -> BaseException:
    if signal_number == _EXCEPTION_CODE:
        return RunError("Another process of this run has failed, and reports the cause.")
    if signal_number == signal.SIGINT:
        return KeyboardInterrupt()
    return SystemExit(128 + signal_number)
