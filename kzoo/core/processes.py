"""Terminating worker processes whose parent has been killed."""

import contextlib
import os
import signal
import threading

import psutil


def terminate_with_parent(parent_pid: int) -> None:
    """Sends SIGTERM to this process once the process `parent_pid` has exited."""

    def wait_for_parent() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.status() != psutil.STATUS_ZOMBIE:  # `wait` does not return for a zombie
                with contextlib.suppress(psutil.TimeoutExpired):
                    parent.wait(timeout=0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_for_parent, daemon=True).start()
