"""The callback that initializes and finalizes the sparsifier of a `SparseModel` in `fit`."""

import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from kzoo.callbacks.fit_context import FitContext
from kzoo.callbacks.pruning_lifecycle import PruningLifecycle
from kzoo.core import backend, parallel
from kzoo.core.state import assign_values, snapshot_values
from kzoo.pruning.pruner import InputReader, Pruner

_MAX_RELATIVE_PRUNING_ERROR = 0.2
_TRAINED_AT_TARGET_FRACTION = 0.75
"""The fraction of the steps after which SAFE and ADMM count as trained at the target sparsity."""


class SparseLifecycle(PruningLifecycle):
    """Provides a `SparseModel` with training inputs and, if it has none, a schedule length."""

    def __init__(self, pruner: Pruner) -> None:
        super().__init__()
        self.pruner, self._began_at_target = pruner, False
        self._read_inputs: InputReader = tuple

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        if (fit := FitContext.find()) is None:
            return
        config = model.config
        example_counts = [config.calibration_examples] if model.importance else []
        if model.finishes_fit and self.pruner.calibrator.statistics:
            example_counts.append(config.tuning_examples)
        if example_counts:
            example_count = None if None in example_counts else max(example_counts)
            self._read_inputs = fit.open_inputs(example_count)
        if model.finishes_fit:
            self.attach_hooks(fit)

    def _read_global_batches(self) -> Iterator[Any]:
        """Yields inputs concatenated over processes, so that every process gets one result."""
        for x in self._read_inputs():
            with parallel.process_group():
                shards = parallel.all_gather_object(x) if backend.FEEDS_SHARDS else [x]
            yield tree.map_structure(lambda *xs: np.concatenate(xs), *shards, none_is_leaf=False)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        model = self.model
        if model.planned_steps is None:
            model.planned_steps = self.infer_total_steps(epoch, model.step)
        if model.step == 0:
            model.initialize_sparsifier(self._read_global_batches)
        self._began_at_target = bool(model.alive) and self.pruner.is_at_target(model.alive)

    def is_trained_at_target(self) -> bool:
        model = self.model
        if model.config.has_dual:
            return bool(model.step >= _TRAINED_AT_TARGET_FRACTION * model.planned_steps)
        schedule = self.pruner.get_schedule(model.planned_steps)
        return self._began_at_target or model.step >= schedule.trained_at_target_step

    def is_selectable(self, monitor: str) -> bool:
        # SAFE and ADMM never train the pruned network itself, and validation measures it.
        is_validated = self.model.config.has_dual and monitor.startswith("val_")
        return is_validated or self.is_trained_at_target()

    def list_assigned_variables(self) -> list[keras.Variable]:
        return [*super().list_assigned_variables(), *self.model.alive, *self.model.tuned]

    def prune_to_target(self) -> None:
        model, statistics = self.model, self.pruner.calibrator.statistics
        read_inputs = model.augment_inputs(self._read_global_batches)
        state = model.importance, model.alive, self.find_emas(), model.optimizer
        model.store_masks(self.pruner.prune_to_target(read_inputs, *state))
        if model.tuned:
            statistics = statistics if model.average is None else model.average.of(statistics)
            assign_values(model.tuned, snapshot_values(statistics))

    def finalize(self) -> None:
        dense = snapshot_values(self.pruner.variables)
        self.prune_to_target()
        error, norm = self.pruner.measure_distance(dense), np.sqrt(sum(np.sum(x**2) for x in dense))
        if error > _MAX_RELATIVE_PRUNING_ERROR * norm:
            warnings.warn(
                f"The final pruning changed the kernels by {error / norm:.0%} of their norm, "
                "which may have reduced accuracy. Train for more steps, raise `penalty`, or use "
                "sparsifier='gmp'.",
                stacklevel=1,
            )
