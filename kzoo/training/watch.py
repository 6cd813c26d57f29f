"""Polling a run's checkpoints from a second process."""

import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path

from kzoo.core.errors import RunError
from kzoo.io.checkpoints import is_locked
from kzoo.training.run import Run, open_run
from kzoo.training.run_directory import RunDirectory

logger = logging.getLogger(__name__)

IDLE_TIMEOUT_SECONDS = 300
"""The default timeout while no process is training into the directory."""


def watch_checkpoints(
    path: Path, timeout: float | None = None, poll_interval: float = 0.5
) -> Iterator[Run]:
    """Yields a run's newest checkpoint and then each later one, until its training has ended.

    The run directory `path` need not exist yet. A corrupt or deleted checkpoint is skipped, and
    `RunError` is raised if none is read. `timeout` limits each wait, in seconds. None means no
    limit while a process is training, and `IDLE_TIMEOUT_SECONDS` otherwise.
    """
    directory = RunDirectory(path)
    store = directory.checkpoints
    has_yielded = was_training = has_warned = False
    last_step = (store.steps() or [1])[-1] - 1
    wait_start = time.monotonic()
    while True:
        is_training = is_locked(path)  # before the listing, which then has the last checkpoint
        was_training |= is_training
        if later_steps := [step for step in store.steps() if step > last_step]:
            last_step = later_steps[0]
            if state := store.try_load(last_step):
                yield open_run(directory, state)
                has_yielded, wait_start = True, time.monotonic()
            elif store.path(last_step).exists():
                logger.warning(f"{store.path(last_step)} is corrupt; skipping it.")
            continue
        if not is_training and (was_training or _is_finished(directory, last_step)):
            reason = "Its training has ended"
            break
        default_timeout = math.inf if is_training else IDLE_TIMEOUT_SECONDS
        limit = default_timeout if timeout is None else timeout
        if time.monotonic() - wait_start >= limit:
            reason = f"No new checkpoint was saved for {limit:g} seconds"
            break
        if not (is_training or has_warned):
            has_warned = True
            logger.warning(f"No process is training into {path}; waiting {limit:g} s.")
        time.sleep(poll_interval)
    if not has_yielded:
        raise RunError(f"{path} has no checkpoint to evaluate. {reason}.")
    logger.warning(f"Stopped watching {path}. {reason}.")


def _is_finished(directory: RunDirectory, step: int) -> bool:
    return step > 0 and step >= directory.read_manifest()["recipe"].train.steps
