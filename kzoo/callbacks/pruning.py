"""Gradual magnitude pruning under any `fit`."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.callbacks.fit_context import FitContext
from kzoo.callbacks.pruning_lifecycle import PruningLifecycle
from kzoo.core.backend import Tensor
from kzoo.core.errors import ConfigError, RunError
from kzoo.core.keras_internals import get_callback_model
from kzoo.pruning.config import Sparsity
from kzoo.pruning.pruner import InputReader, Pruner
from kzoo.pruning.sparsifiers import apply_gmp_update


class Pruning(PruningLifecycle):
    """Gradual magnitude pruning (Zhu and Gupta): zeroes a rising fraction of the kernel weights.

    A pruned weight never regrows. When `fit` ends, even early, the model and any EMA of its weights
    have the target sparsity, and batch norm has been recalibrated on the training data. Validation
    measures that network, and only an epoch that was trained at the target can be the best.

    Args:
        sparsity: The fraction of kernel weights to set to 0.
        steps: The total number of training steps. Defaults to the length of the first `fit`.
        **options: Other fields of `kzoo.pruning.Sparsity`. Here `schedule_share` defaults to 0.75,
            so that the last quarter of the steps trains at the target sparsity.

    Example:
        ```python
        model.fit(x, y, epochs=20, callbacks=[kzoo.callbacks.Pruning(0.9)])
        kzoo.pruning.export(model, "pruned.keras")
        ```
    """

    def __init__(
        self,
        sparsity: float | Sequence[float] | None = None,
        *,
        steps: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.config = Sparsity.of(sparsity, {"schedule_share": 0.75, **options})
        if steps is not None and not (isinstance(steps, int) and steps > 0):
            raise ConfigError(f"`steps` must be a positive integer. Received: steps={steps!r}.")
        self._requested_steps = steps

    def set_model(self, model: keras.Model) -> None:
        fit = FitContext.find()
        if fit is None:
            return  # `evaluate` and `predict` prune nothing
        if model is not get_callback_model(self):
            self._total_steps = self._requested_steps or 0  # 0 until it is inferred
            self._step, self._masks = 0, list[Tensor]()
        super().set_model(model)
        fit.build(model)
        self.pruner = Pruner(model, self.config)
        self._read_inputs: InputReader | None = None
        # A custom step may transform its inputs, or never call the model. The statistics that it
        # has accumulated while training at the target sparsity are then the correct ones.
        if self.pruner.calibrator.statistics and type(model).train_step is keras.Model.train_step:
            self._read_inputs = fit.open_inputs(self.config.tuning_examples)
        self.attach_hooks(fit)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if get_callback_model(self) is None:
            raise RunError("`Pruning` must be passed to `fit` in a list: `callbacks=[...]`.")
        self._total_steps = self._total_steps or self.infer_total_steps(epoch, self._step)
        _ = self.model  # on jax, this writes the current state back to the variables
        # There are no masks at first, and they are stale after layers are frozen or unfrozen.
        if [tuple(x.shape) for x in self._masks] != [v.shape for v in self.pruner.variables]:
            self._masks = self.pruner.infer_masks()
        self._began_at_target = self.pruner.is_at_target(self._masks)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        model, pruner = self.model, self.pruner
        self._step += model.steps_per_execution
        counts = pruner.get_schedule(self._total_steps).get_counts(self._step - 1, np)
        emas = pruner.find_ema_variables(self.find_emas(), model.optimizer)
        self._masks = apply_gmp_update(pruner, counts, self._masks, emas, in_step=False)

    def is_trained_at_target(self) -> bool:
        schedule = self.pruner.get_schedule(self._total_steps)
        return self._began_at_target or self._step >= schedule.trained_at_target_step

    def prune_to_target(self) -> list[Tensor]:
        emas, optimizer = self.find_emas(), self.model.optimizer
        return self.pruner.prune_to_target(self._read_inputs, (), self._masks, emas, optimizer)

    def finalize(self) -> None:
        self._masks = self.prune_to_target()

    def get_state(self) -> dict[str, Any]:
        masks = [ops.convert_to_numpy(mask) for mask in self._masks]
        return {"step": self._step, "masks": masks, "target": self._describe_target()}

    def set_state(self, state: dict[str, Any]) -> None:
        if state.get("target", self._describe_target()) != self._describe_target():
            raise RunError(
                f"The checkpoint was pruned to {state['target']}, but this `Pruning` prunes to "
                f"{self._describe_target()}. Use another directory."
            )
        self._step, self._masks = state["step"], state["masks"]

    def _describe_target(self) -> str:
        """Describes the target sparsity. Checkpoints store the string, so its format is fixed."""
        config = self.config
        target = config.n_m if config.scope == "n_m" else config.sparsity
        return f"{target} ({config.scope}) of {self.pruner.weight_count:,} weights"
