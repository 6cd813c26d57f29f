"""The training step of SAFE, ADMM, GMP and IHT, for any network (Lee et al., 2025)."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.errors import ConfigError
from kzoo.core.fitting import bind_fit_arguments
from kzoo.core.logs import Logs
from kzoo.core.model import Model
from kzoo.core.state import (
    add_replicated_weight,
    assign_values,
    capture_updates,
    commit_updates,
    get_values,
    snapshot_values,
)
from kzoo.models.sparse.config import SparseConfig
from kzoo.models.sparse.lifecycle import SparseLifecycle
from kzoo.ops.keras_overrides import supports_xla, use_cpu_kernels
from kzoo.ops.multi_tensor import merge_small
from kzoo.pruning import sparsifiers
from kzoo.pruning.calibration import compute_activation_importance, get_importance_shape
from kzoo.pruning.kernels import walk_layers
from kzoo.pruning.pruner import InputReader, Pruner


class SparseModel(Model):
    """The base of `Sparse` and `SparseClassifier`. A subclass defines `network` and the loss.

    Attributes:
        network: The Keras model that is being trained.
        z: The sparse copy of each penalized variable: the kernels, then the batch norm scales.
        u: The scaled dual variable of each penalized variable, which accumulates θ − z.
        alive: GMP's pruning masks.
        importance: SAFE+'s √P.
        tuned: A classifier's batch norm statistics after pruning and recalibration. A checkpoint
            stores them in addition to the dense weights, from which training resumes.
        planned_steps: T, the length of the schedules: `config.steps`, or that of the first `fit`.
    """

    config: SparseConfig  # type: ignore[assignment]
    network: keras.Model
    objective_logs: tuple[str, ...] = ()
    tuned: Sequence[keras.Variable] = ()

    def compute_objective(
        self, x: Any, y: Any, sample_weight: Any, training: bool
    ) -> tuple[Tensor, Logs]:
        """Calls the network, and returns the loss and the logs named in `objective_logs`."""
        raise NotImplementedError

    def augment_inputs(self, read_inputs: InputReader) -> InputReader:
        """Returns a reader of the inputs as the network receives them in a training step."""
        return read_inputs

    def create_layers(self, rng: np.random.Generator) -> None:
        config, network = self.config, self.network
        self.pruner = pruner = Pruner(network, config)
        self.planned_steps = config.steps
        self._trainable_ids = tuple(map(id, network.trainable_variables))
        penalized = pruner.variables + _find_batch_norm_scales(network) if config.has_dual else []
        self._get_penalized = lambda: penalized  # Keras would track a list attribute

        def add_state(name: str, shapes: Sequence[Any], value: Any) -> list[keras.Variable]:
            values = (np.full(shape, value) for shape in shapes)
            return [add_replicated_weight(self, f"{name}_{i}", x) for i, x in enumerate(values)]

        masked = pruner.variables if config.sparsifier == "gmp" else []
        weighted = pruner.kernels if config.sparsifier == "safe+" else []
        importance_shapes = [get_importance_shape(kernel) for kernel in weighted]
        self.z = add_state("z", [v.shape for v in penalized], np.float32(0))
        self.u = add_state("u", [v.shape for v in penalized], np.float32(0))
        self.alive = add_state("alive", [v.shape for v in masked], True)
        self.importance = add_state("importance", importance_shapes, np.float32(1))

    def weights_to_average(self) -> list[keras.Variable]:
        return self.network.weights

    def log_names(self) -> Sequence[str]:
        sparsifier_logs = ("distance", "penalty") if self.config.has_dual else ("sparsity",)
        return ["loss", *self.objective_logs, *sparsifier_logs, "learning_rate", "gradient_norm"]

    def suits_xla(self) -> bool:
        return supports_xla(self)

    def call(self, x: Any, training: bool = False) -> Any:
        return self.network(x, training=training)

    def run_sparsifier_step(self, x: Any, y: Any, sample_weight: Any = None) -> Logs:
        """Takes one training step of `config.sparsifier`."""
        gradients, logs = self._compute_gradients([x, y, sample_weight])
        if self.config.has_dual:
            logs |= self._apply_admm_update(gradients)
        else:
            logs |= self.descend(gradients) | self._prune_by_magnitude()
        return {name: logs[name] for name in self.log_names()}

    def _compute_gradients(self, batch: list[Any]) -> tuple[list[Tensor], Logs]:
        """Returns the gradients at θ or, for SAFE, at the perturbed weights, and the logs at θ."""
        config = self.config
        state = self.network.non_trainable_variables + self.metrics_variables
        batch_size = keras.tree.flatten(batch[0])[0].shape[0]

        def make_loss(x: Any, y: Any, sample_weight: Any) -> Callable[[], tuple[Tensor, Logs]]:
            return functools.partial(self.compute_objective, x, y, sample_weight, training=True)

        def compute_gradients_at(values: list[Tensor] | None) -> tuple[list[Tensor], Logs]:
            shapes: dict[str, Any] = dict.fromkeys(self.objective_logs, ())
            with use_cpu_kernels(self.network, in_loop=self.piece_size(batch_size) < batch_size):
                return self.gradients_in_pieces(make_loss, batch, at=values, state=state, **shapes)

        # Both of SAFE's passes start from the same state, so they use the same dropout mask. Only
        # the first pass updates the batch norm statistics and the metrics.
        random_state = backend.get_random_state()
        (gradients, logs), updates = capture_updates(state, lambda: compute_gradients_at(None))
        if config.sparsifier in ("safe", "safe+") and config.radius:
            gradients = backend.all_reduce_mean(gradients)
            theta = [v.value for v in self.trainable_variables]
            theta = sparsifiers.perturb_weights(theta, gradients, config.radius)
            backend.set_random_state(random_state)
            (gradients, _), _ = capture_updates(state, lambda: compute_gradients_at(theta))
        commit_updates(state, updates)
        float_ids = {id(v) for v in self.network.non_trainable_weights if "float" in v.dtype}
        statistics = [state[int(i)] for i in updates if id(state[int(i)]) in float_ids]
        if statistics and backend.get_replica_info()[1] > 1:
            assign_values(statistics, backend.all_reduce_mean([v.value for v in statistics]))
        return gradients, logs

    def _apply_admm_update(self, gradients: list[Tensor]) -> Logs:
        """Updates θ by the penalized `gradients`, and z and u every K steps."""
        penalized, kernel_count = self._get_penalized(), len(self.pruner.kernels)
        theta, z, u = map(get_values, (penalized, self.z, self.u))
        penalty = self.compute_penalty(self.steps_done.value)
        distance = sparsifiers.compute_relative_distance(theta[:kernel_count], z[:kernel_count])

        gradients_by_id = dict(zip(map(id, self.trainable_variables), gradients, strict=True))
        ids = list(map(id, penalized))
        gradients = [gradients_by_id[key] for key in ids]
        gradients = sparsifiers.add_penalty_gradients(gradients, theta, z, u, penalty)
        gradients_by_id.update(zip(ids, gradients, strict=True))
        logs = self.descend(list(gradients_by_id.values()))
        self._zero_biases()

        theta, importance = get_values(penalized), get_values(self.importance)
        new_z, new_u = ops.cond(
            (self.steps_done.value + 1) % self.config.dual_update_steps == 0,
            lambda: sparsifiers.update_duals(self.pruner, theta, u, importance),
            lambda: (z, u),
        )
        assign_values([*self.z, *self.u], [*new_z, *new_u])
        return logs | {"distance": distance, "penalty": penalty}

    def compute_penalty(self, step: Tensor) -> Tensor:
        """Returns λ_t at the zero-based `step`."""
        config, total_steps = self.config, self._get_total_steps()
        default_schedule = "constant" if config.sparsifier == "admm" else "cosine"
        schedule = config.penalty_schedule or default_schedule
        return sparsifiers.compute_scheduled_penalty(step, total_steps, schedule, config.penalty)

    def _prune_by_magnitude(self) -> Logs:
        """Applies GMP or IHT, unless the sparsifier is `none`, and logs the kernels' sparsity."""
        pruner = self.pruner
        if self.config.sparsifier != "none":
            step, emas = self.steps_done.value, [] if self.average is None else [self.average]
            counts = pruner.get_schedule(self._get_total_steps()).get_counts(step)
            groups = pruner.find_ema_variables(emas, self.optimizer)
            masks = sparsifiers.apply_gmp_update(pruner, counts, self.alive, groups, in_step=True)
            self.store_masks(masks)
        kernels = merge_small(get_values(pruner.variables))
        nonzero_counts = (ops.cast(ops.count_nonzero(x), "float32") for x in kernels)
        return {"sparsity": 1 - sum(nonzero_counts) / pruner.weight_count}

    def store_masks(self, masks: list[Tensor]) -> None:
        """Assigns `masks` to `alive`, which only GMP has."""
        if self.alive:
            assign_values(self.alive, masks)

    def _zero_biases(self) -> None:
        for variable in self.trainable_variables:
            if self.config.zero_bias and variable.name in ("bias", "beta"):
                variable.assign(ops.zeros(variable.shape))

    def _get_total_steps(self) -> int:
        if self.planned_steps is None:
            raise ConfigError("`steps` must be set to train outside `fit`. Received: steps=None.")
        return self.planned_steps

    def initialize_sparsifier(self, read_inputs: InputReader) -> None:
        """Computes `importance`, `z` and `alive` from the current weights, before step 0."""
        config, pruner = self.config, self.pruner
        if self.importance:
            importance = compute_activation_importance(
                self.network, pruner.kernels, read_inputs(), config.calibration_examples
            )
            assign_values(self.importance, importance)
        if config.has_dual:
            self._zero_biases()
            kernels = pruner.project_kernels(pruner.target_counts, self.importance)[0]
            scales = snapshot_values(self._get_penalized()[len(kernels) :])
            assign_values(self.z, [*kernels, *scales])
        elif self.alive:
            counts = pruner.get_schedule(1).get_counts(0, np)
            self.store_masks(pruner.project_kernels(counts, (), pruner.infer_masks())[1])

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Like `keras.Model.fit`, and ends by pruning the network and recalibrating batch norm."""
        if self._trainable_ids != tuple(map(id, self.network.trainable_variables)):
            raise ConfigError(
                "Layers of `network` were frozen or unfrozen after wrapping. Wrap it again."
            )
        kwargs = bind_fit_arguments(args, kwargs)
        callbacks = kwargs.pop("callbacks", None) or []
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = callbacks.callbacks
        lifecycle = [] if self.config.sparsifier == "none" else [SparseLifecycle(self.pruner)]
        return super().fit(x, callbacks=[*keras.tree.flatten(callbacks), *lifecycle], **kwargs)

    def train_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if self.step == 0:
            self.initialize_sparsifier(lambda: [x])
        return super().train_on_batch(x, *args, **kwargs)


def _find_batch_norm_scales(network: keras.Model) -> list[keras.Variable]:
    """Lists the trainable `gamma` of each batch norm layer."""
    norms = [x for _, x in walk_layers(network) if isinstance(x, keras.layers.BatchNormalization)]
    return [norm.gamma for norm in norms if norm.gamma is not None and norm.gamma.trainable]
