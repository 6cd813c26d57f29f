"""Checkpoint files: nested JSON data and arrays in one `.npz`, read without executing code."""

import contextlib
import dataclasses
import errno
import io
import json
import logging
import math
import re
import zipfile
from pathlib import Path
from typing import IO, Any, TypedDict

import filelock
import numpy as np

from kzoo.core.errors import RunError
from kzoo.core.metric_modes import Mode
from kzoo.io.files import atomic_write, remove_temporary_files, translate_write_errors

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""The version of the run directory and its checkpoints. All earlier versions stay readable."""

LOCK_FILE_NAME = ".lock"


class BestCheckpoint(TypedDict):
    """The step of the best checkpoint, and its value of the monitored metric."""

    step: int
    score: float


class CheckpointState(TypedDict, total=False):
    """The content of a checkpoint. The keys present depend on its writer and its format."""

    # From `capture_training_state`.
    names: list[str]  # the path of each model variable
    model: list[np.ndarray]
    optimizer: list[np.ndarray]
    other_optimizers: dict[str, dict[str, Any]]  # `variables` and `trains`, by attribute path
    random: Any
    callbacks: dict[str, Any]  # by `CLASS/INDEX`
    # From `CheckpointManager` and `CheckpointStore`.
    format: int
    step: int
    scores: dict[str, float]
    selectable: bool
    criterion: dict[str, str]
    best: BestCheckpoint | None
    stop: dict[str, Any] | None
    # From the `Checkpoint` callback.
    epoch: int
    experiment: dict[str, Any]
    learning_rates: list[float | None]
    # From a recipe's run.
    stage: Any
    history: dict[str, np.ndarray]
    latest: dict[str, float]
    final_model: list[np.ndarray]


def validate_format(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise RunError(
            f"{path} is in format {version}, from a newer kzoo; this one reads formats up to "
            f"{FORMAT_VERSION}. Upgrade kzoo."
        )


def lock_directory(directory: Path, per_process: bool = False) -> filelock.BaseFileLock:
    """Locks `directory` against other writers, until release or process exit.

    With `per_process`, this process may take the lock again.
    """
    path = directory.resolve() / LOCK_FILE_NAME
    # The timeout exceeds the time for which `is_locked` acquires the lock.
    lock = filelock.FileLock(path, timeout=0.5, thread_local=False, is_singleton=per_process)
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise RunError(
                f"{directory} is in use: another process is training into it. Stop that one, or "
                "choose another directory."
            ) from None
    return lock


def is_locked(directory: Path) -> bool:
    """Returns whether a writer has locked `directory`."""
    if not (directory / LOCK_FILE_NAME).exists():
        return False
    try:
        with filelock.FileLock(directory / LOCK_FILE_NAME, blocking=False):
            return False
    except OSError as error:  # a read-only directory cannot be probed
        return isinstance(error, filelock.Timeout)


@dataclasses.dataclass(frozen=True)
class Criterion:
    """The criterion that selects the best checkpoint."""

    monitor: str  # the name of the metric
    mode: Mode
    data: str = ""  # the fingerprint of the split that it is measured on, where known

    def is_improvement(self, score: float, best: BestCheckpoint | None) -> bool:
        if not math.isfinite(score) or best is None:
            return math.isfinite(score)
        return bool(score < best["score"] if self.mode == "min" else score > best["score"])


class CheckpointStore:
    """The checkpoints in a directory, each named for its step."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def path(self, step: int) -> Path:
        return self.directory / f"step-{step:09d}.npz"

    def steps(self) -> list[int]:
        """Lists the saved steps, oldest first."""
        try:
            paths = list(self.directory.iterdir())
        except FileNotFoundError, NotADirectoryError:
            return []
        except OSError as error:  # `glob` would hide this, and the run would start again
            raise RunError(f"Cannot list {self.directory}: {error.strerror}.") from None
        names = (re.fullmatch(r"step-(\d{9,})\.npz", path.name) for path in paths)
        return sorted(int(name[1]) for name in names if name)

    def save(self, step: int, state: CheckpointState) -> None:
        """Writes a checkpoint atomically."""
        arrays: dict[str, Any] = {}

        def encode_value(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            if not isinstance(value, np.ndarray) or value.dtype.hasobject:
                raise RunError(f"A checkpoint takes JSON data and arrays. Received: {value!r}.")
            if value.dtype.kind == "V":  # the format lacks bfloat16; float32 represents it exactly
                value = value.astype("float32")
            arrays[str(len(arrays))] = value
            return {"$array": str(len(arrays) - 1)}

        text = json.dumps({"format": FORMAT_VERSION, "step": step, **state}, default=encode_value)
        with atomic_write(self.path(step)) as temporary_path:
            np.savez(temporary_path, state=np.frombuffer(text.encode(), "uint8"), **arrays)

    def load(self, step: int, arrays: bool = True) -> CheckpointState:
        """Reads a checkpoint and verifies its checksums. Arrays are None unless `arrays`."""
        return self._parse(self.path(step), step, arrays)

    def _parse(self, source: Path | IO[bytes], step: int, arrays: bool) -> CheckpointState:
        with zipfile.ZipFile(source) as archive:

            def read_member(name: str) -> np.ndarray:
                with archive.open(f"{name}.npy") as file:
                    value = np.lib.format.read_array(file)
                    file.read()  # the checksum is compared at the end of the member
                    return value

            def decode_node(node: dict[str, Any]) -> Any:
                if "$array" not in node:
                    return node
                return read_member(node["$array"]) if arrays else None

            state = json.loads(read_member("state").tobytes(), object_hook=decode_node)
        validate_format(state["format"], self.path(step))
        return state

    def try_load(self, step: int, arrays: bool = True) -> CheckpointState | None:
        """Like `load`, but returns None if the checkpoint is corrupt or has been removed.

        An I/O error says nothing about the file's content, so it raises `RunError`.
        """
        path = self.path(step)
        try:
            with contextlib.suppress(Exception):  # `zipfile` reports some I/O errors as corruption
                return self.load(step, arrays)
            return self._parse(io.BytesIO(path.read_bytes()), step, arrays)
        except RunError, MemoryError:
            raise
        except OSError as error:
            if error.errno in (None, errno.ENOENT, errno.EINVAL):  # a decompressor's has no errno
                return None
            raise RunError(f"Cannot read {path}: {error.strerror}. Nothing was changed.") from None
        except Exception:  # a corrupt archive fails in many ways
            return None

    def load_latest(self, arrays: bool = True) -> CheckpointState | None:
        """Reads the newest valid checkpoint, if any, and warns about newer corrupt ones."""
        corrupt_steps: list[int] = []
        while steps := [step for step in self.steps() if step not in corrupt_steps]:
            if (state := self.try_load(steps[-1], arrays)) is None:
                if steps[-1] in self.steps():  # else a live run has just removed it
                    corrupt_steps.append(steps[-1])
                continue
            for step in corrupt_steps:
                logger.warning(f"{self.path(step)} is corrupt; falling back to step {steps[-1]}.")
            return state
        if corrupt_steps:
            raise RunError(f"Every checkpoint in {self.directory} is corrupt.")
        return None

    def find_best(
        self, newest: CheckpointState, criterion: Criterion, trust_format_1: bool = True
    ) -> BestCheckpoint | None:
        """Returns the `step` and `score` of the best checkpoint in the stage of `newest`.

        If `criterion` has changed, the retained checkpoints are ranked again by their own scores.
        A format-1 checkpoint lacks `selectable`, and may be best only with `trust_format_1`.
        """
        expected = dataclasses.asdict(criterion)
        if newest.get("criterion") == expected:
            return newest["best"]
        best: BestCheckpoint | None = None
        for step in self.steps():
            state = self.try_load(step, arrays=False) if step <= newest["step"] else None
            if (
                state is not None
                and state.get("selectable", trust_format_1)
                and state.get("stage") == newest.get("stage")
                and state.get("criterion", expected)["data"] == criterion.data
                and criterion.is_improvement(state["scores"].get(criterion.monitor, math.nan), best)
            ):
                best = {"step": step, "score": state["scores"][criterion.monitor]}
        return best

    def quarantine(self, step: int, reason: str) -> None:
        """Renames a checkpoint to `*.REASON`, which excludes it from `steps`."""
        self.path(step).replace(self.path(step).with_suffix(f".{reason}"))

    def prepare_resume(self, step: int) -> None:
        """Deletes temporary files, and renames checkpoints after `step` to `*.damaged`."""
        remove_temporary_files(self.directory)
        for saved_step in self.steps():
            if saved_step > step:
                self.quarantine(saved_step, "damaged")

    def prune(self, keep: int, best: int | None) -> None:
        """Removes all but the newest `keep` and the best."""
        for step in self.steps()[:-keep]:
            if step != best:
                with contextlib.suppress(PermissionError):  # on Windows, while it is being read
                    self.path(step).unlink()
