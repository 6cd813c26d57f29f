"""Saving and restoring training state, and choosing which checkpoints to retain."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import keras

from kzoo.callbacks.training_state import capture_training_state, restore_training_state
from kzoo.core import backend, parallel
from kzoo.core.errors import ConfigError
from kzoo.io.checkpoints import BestCheckpoint, CheckpointState, CheckpointStore, Criterion


class CheckpointManager:
    """Retains the newest `keep` checkpoints in `directory`, and the `best` by `criterion`."""

    def __init__(self, directory: Path, keep: int) -> None:
        if keep < 2:
            raise ConfigError(f"`keep` must be at least 2, for a fallback. Received: keep={keep}.")
        self.files, self.keep = CheckpointStore(directory), keep
        self.criterion = Criterion("loss", "min")
        self.best: BestCheckpoint | None = None

    def save(
        self,
        step: int,
        model: keras.Model,
        callbacks: Sequence[keras.callbacks.Callback],
        scores: Mapping[str, float],
        is_selectable: bool,
        **extra_state: Any,
    ) -> CheckpointState:
        """Writes and returns a checkpoint, which may become the best if it `is_selectable`."""
        state, best = capture_training_state(model, callbacks), self.best
        score = scores.get(self.criterion.monitor, math.nan)
        if is_selectable and self.criterion.is_improvement(score, best):
            best = {"step": step, "score": score}
        state |= {
            "step": step,
            "scores": dict(scores),
            "selectable": is_selectable,
            "criterion": dataclasses.asdict(self.criterion),
            "best": best,
        }
        state.update(cast("CheckpointState", extra_state))
        self.write(state)
        return state

    def write(self, state: CheckpointState) -> None:
        """Writes or replaces a checkpoint, and deletes those that are no longer retained."""

        def write_files() -> None:
            self.files.save(state["step"], state)
            best = state["best"]
            self.files.prune(self.keep, best["step"] if best else None)

        with parallel.process_group():
            parallel.run_on_main_process(write_files)
        self.best = state["best"]

    def resume(
        self,
        state: CheckpointState | None,
        model: keras.Model,
        callbacks: Sequence[keras.callbacks.Callback],
        trust_format_1: bool = True,
    ) -> None:
        """Restores `state`, the newest valid checkpoint, if any, and finds the best."""
        if state is not None:
            restore_training_state(state, model, callbacks)
        if backend.get_process_info()[0] == 0:
            self.files.prepare_resume(state["step"] if state else 0)
        if state is None:
            self.best = None
            return
        with parallel.process_group():
            self.best = parallel.run_on_main_process(
                lambda: self.files.find_best(state, self.criterion, trust_format_1)
            )
