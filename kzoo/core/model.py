"""The base model: a family writes one step in `keras.ops`, which `fit` runs on every backend."""

import dataclasses
import functools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from kzoo.core import backend, fitting, keras_internals
from kzoo.core.backend import Tensor
from kzoo.core.compilation import compile_function
from kzoo.core.config import ModelConfig
from kzoo.core.divergence import StopOnDivergence
from kzoo.core.ema import ExponentialMovingAverage
from kzoo.core.errors import ConfigError
from kzoo.core.evaluation import compute_mean_logs, make_totals_function
from kzoo.core.gradients import UPDATE_LOGS, apply_gradients, compute_gradients
from kzoo.core.limits import validate_model_size
from kzoo.core.logs import LogMeans, Logs
from kzoo.core.micro_batches import (
    accumulate_gradients,
    compute_activation_budget,
    find_largest_divisor,
)
from kzoo.core.noise import Noise, make_seed_key
from kzoo.core.optimizers import OptimizerGroup
from kzoo.core.runtime import runtime_settings
from kzoo.core.state import add_replicated_weight, get_values, substitute_variables
from kzoo.core.stepping import get_portable_step, portable

__all__ = ["UPDATE_LOGS", "Model", "portable"]


class Model(keras.Model):
    """The base class of every family. A subclass defines `create_layers` and a `@portable` step.

    Args:
        config: The family's hyperparameters, an instance of `config_class`.
        seed: The seed of the initial weights and of all training noise. None samples a seed, which
            `keras.utils.set_random_seed` makes reproducible.
        ema_decay: The decay of an exponential moving average (EMA) of the weights, or None.
    """

    config_class: ClassVar[type[ModelConfig]]
    evaluation_logs: ClassVar[tuple[str, ...]] = ()
    """The names of the logs that `test_step` returns in addition to `log_names`."""
    average_skips_start: ClassVar[bool] = False
    """Whether the EMA starts at the weights after the first update, not at the initial weights."""
    fuse_step_reductions: ClassVar[bool] = False
    """The `fuse_reductions` option of `compile_function` for the training and test steps."""
    class_names: tuple[str, ...] = ()
    """The class name of each label index, in a model restored from a run."""
    finishes_fit = True
    """Whether `fit` may finalize the model, as by pruning it. A run finalizes a copy instead."""
    trains_on_equal_shards = False
    """Whether each process's training batch has one size, as in a run, so no step must check it."""
    train_function: Any
    test_function: Any

    def __init__(
        self, config: Any, *, seed: int | None = None, ema_decay: float | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(config, self.config_class):
            raise ConfigError(
                f"`config` must be a {self.config_class.__name__}. "
                f"Received: config of type {type(config).__name__}."
            )
        validate_model_size(config)
        super().__init__(**kwargs)
        self.config = config
        self.seed = random.getrandbits(31) if seed is None else seed
        self.micro_batch_size: int | None = None
        self._get_compiled = functools.cache(self._compile_method)

        caller_state = random.getstate()
        random.seed(self.seed)  # Keras' built-in layers seed their initializers from `random`
        self.create_layers(np.random.default_rng(self.seed))
        random.setstate(caller_state)

        self.average: ExponentialMovingAverage | None = None
        if ema_decay is not None:
            self.average = ExponentialMovingAverage(self.weights_to_average(), ema_decay)
        self.noise_key = add_replicated_weight(self, "noise_key", make_seed_key(self.seed))
        self.steps_done = add_replicated_weight(self, "steps_done", np.zeros((), "int32"))
        self.log_means = LogMeans([*self.log_names(), *self.evaluation_logs])
        self.built = True

    # Hooks that a family overrides.

    def create_layers(self, rng: np.random.Generator) -> None:
        """Creates and builds every layer from `self.config`."""
        raise NotImplementedError

    def log_names(self) -> Sequence[str]:
        """Returns the names of all logs of the training step, in display order."""
        return ("loss", *UPDATE_LOGS)

    def parts(self) -> dict[str, list[keras.Variable]]:
        """Returns the variable groups that an `OptimizerGroup` trains separately, by name."""
        return {}

    def weights_to_average(self) -> list[keras.Variable]:
        """Returns the weights that the EMA tracks. It is called after `create_layers`."""
        return self.weights

    def settle(self) -> None:
        """Updates derived state, such as spectral-norm vectors, to match the EMA weights."""

    def bytes_per_example(self) -> int:
        """Estimates the activation memory of one example in a training step, in bytes."""
        return 1

    def couples_examples(self) -> bool:
        """Returns whether micro-batching would change the result, as with batch normalization."""
        return False

    def suits_xla(self) -> bool:
        """Returns the default of `jit_compile` on tensorflow: whether to compile with XLA."""
        return keras_internals.supports_jit(self)

    def divergence_stop(self) -> StopOnDivergence:
        """Returns the divergence callback that `fit` runs first, unless `callbacks` has one."""
        return StopOnDivergence()

    def check_inputs(self, x: Any) -> None:
        """Raises `DataError` if `x`, the inputs or a dataset's first batch of them, is invalid."""

    def check_labels(self, y: Any, x: Any) -> None:
        """Raises `DataError` if `y` is invalid as the labels of `x`. Absent labels are None."""

    def check_call_inputs(self, x: Any) -> None:
        """Raises `DataError` if `x` is invalid as the input of `call` or `predict`."""

    def load_pretrained(self) -> None:
        """Loads the frozen pretrained networks that the loss uses, such as VGG, before step 1."""

    def start_from(self, models: Sequence[keras.Model], config: Any) -> None:
        """Initializes weights from `models`, those of the runs in `config.list_initial_runs()`."""

    def pictures(
        self, count: int, seed: int = 0, examples: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Returns RGB uint8 preview images by name, of `count` samples or of real `examples`."""
        return {}

    def delivered(self) -> keras.Model:
        """Returns the inference model, which `run.model` exposes after training."""
        return self.averaged()

    def save_delivered(self, path: Path) -> None:
        """Saves the inference model, `delivered()`, as a `.keras` file at `path`."""
        self.delivered().save(path)

    # Methods that a step calls.

    def noise(self, batch_size: int, training: bool = True) -> Noise:
        """Returns the random number generator for this step's `batch_size` examples.

        With `training=False`, it depends on each example's index in the data, not on `batch_size`.
        """
        replica_index, _ = backend.get_replica_info()
        indices = ops.arange(batch_size, dtype="int32") + replica_index * batch_size
        if training:
            return Noise.of(self.noise_key.value, indices).fold(self.steps_done.value)
        evaluated_count = self.log_means.examples.value * backend.count_metric_replicas()
        start_index = ops.cast(ops.round(evaluated_count), "int32")
        return Noise.of(self.noise_key.value, indices + start_index).fold("evaluation")

    def piece_size(self, batch_size: int) -> int:
        """Returns the micro-batch size, a divisor of `batch_size`."""
        if self.couples_examples() and not self.micro_batch_size:
            return batch_size
        limit = self.micro_batch_size or self.examples_that_fit(self.bytes_per_example())
        return find_largest_divisor(batch_size, limit)

    def examples_that_fit(self, bytes_each: int) -> int:
        """Returns the maximum batch size, at least 1, for `bytes_each` bytes per example.

        The budget is 1 GiB on a CPU. On an accelerator, it is half of the memory that the weights
        and the optimizer leave free, or 8 GiB if the backend does not report the memory.
        """
        return max(compute_activation_budget(self.parameter_count()) // bytes_each, 1)

    def gradients(
        self,
        loss: Callable[..., tuple[Tensor, Logs]],
        part: str | None = None,
        *,
        at: Sequence[Tensor] | None = None,
        commit: bool = True,
        by: Sequence[keras.Variable] | None = None,
        inputs: Sequence[Tensor] = (),
    ) -> tuple[list[Tensor], Logs]:
        """Computes the gradients of `loss` on this replica's examples, without regularizers.

        Args:
            loss: Returns the loss and a dict of other logs.
            part: The variable group in `parts()` to differentiate. None selects all variables.
            at: The values of those variables at which to differentiate, without assigning them.
            commit: Whether assignments in `loss`, such as batch-norm statistics, take effect.
            by: A subset of the group's variables to differentiate instead.
            inputs: The arguments of `loss`, whose gradients follow those of the variables.

        Returns:
            The gradients, and the logs including `loss`.
        """
        variables, optimizer = self._get_variable_group(part)
        variables = variables if by is None else list(by)
        state = self.non_trainable_variables + self.metrics_variables if commit else []
        return compute_gradients(loss, variables, at, inputs, state, optimizer)

    def gradients_in_pieces(
        self,
        make_loss: Callable[..., Any],
        batch: list[Any],
        *,
        at: Sequence[Tensor] | None = None,
        state: Sequence[keras.Variable] = (),
        **logs: tuple[int, ...],
    ) -> tuple[list[Tensor], Logs]:
        """Computes `gradients` by gradient accumulation, over micro-batches of `piece_size`.

        Args:
            make_loss: Maps a micro-batch of each tensor in `batch` to a `loss` for `gradients`.
            batch: Tensors whose first axis is the batch.
            at: The values of the trainable variables at which to differentiate.
            state: The variables whose assignments in `loss` carry over between micro-batches.
            **logs: The shape of each log that `loss` returns.
        """

        def differentiate_micro_batch(*tensors: Tensor) -> tuple[list[Tensor], Logs]:
            return self.gradients(make_loss(*tensors), at=at, commit=bool(state))

        size = self.piece_size(keras.tree.flatten(batch)[0].shape[0])
        variables, log_shapes = self.trainable_variables, {"loss": (), **logs}
        return accumulate_gradients(
            differentiate_micro_batch, batch, size, variables, log_shapes, state=state
        )

    def descend(self, gradients: Sequence[Tensor], part: str | None = None) -> Logs:
        """Applies `gradients` to variable group `part`, after averaging over replicas and clipping.

        Returns:
            The logs named in `UPDATE_LOGS`.
        """
        variables, optimizer = self._get_variable_group(part)
        return apply_gradients(optimizer, gradients, variables)

    def minimize(self, loss: Callable[[], tuple[Tensor, Logs]], part: str | None = None) -> Logs:
        """Takes one optimizer step on `loss`, by calling `gradients` and then `descend`."""
        gradients, logs = self.gradients(loss, part)
        return logs | self.descend(gradients, part)

    def _get_variable_group(self, name: str | None) -> tuple[list[keras.Variable], Any]:
        """Returns the variables of group `name`, or all for None, and their optimizer."""
        optimizer = getattr(self, "optimizer", None)
        if name is None:
            return self.trainable_variables, optimizer
        if not isinstance(optimizer, OptimizerGroup) or name not in optimizer.members:
            raise ConfigError(
                f"`optimizer` must be an OptimizerGroup with the members {list(self.parts())}. "
                f"Received: an optimizer without the member {name!r}."
            )
        return self.parts()[name], optimizer.members[name]

    # Inference.

    @property
    def step(self) -> int:
        """The number of completed training steps."""
        return int(self.steps_done.numpy())

    def parameter_count(self) -> int:
        """Returns the number of trainable parameters."""
        return sum(math.prod(variable.shape) for variable in self.trainable_variables)

    def compiled_method(
        self, name: str, averaged: bool = False, *, fuse_reductions: bool = False
    ) -> Callable[..., Any]:
        """Compiles a method of tensors into a stateless function of the current weights.

        Args:
            name: The method's name.
            averaged: Whether to use the EMA weights, if the model has them.
            fuse_reductions: The option of `compile_function`, for normalization-heavy methods.
        """
        compile_method = self.compiled_functions(averaged, fuse_reductions=fuse_reductions)
        return compile_method(getattr(type(self), name))

    def compiled_functions(
        self, averaged: bool, *, fuse_reductions: bool = False
    ) -> Callable[[Callable[..., Any]], Any]:
        """Returns a function that compiles any `function(model, *tensors)` like `compiled_method`.

        Compilation is cached by the identity of `function`, so do not pass a new lambda each time.
        """
        values = get_values(self.weights)
        if averaged and self.average is not None:
            values = self._get_compiled(Model._compute_ema_values, False)(values)

        def compile_and_bind(function: Callable[..., Any]) -> Callable[..., Any]:
            return functools.partial(self._get_compiled(function, fuse_reductions), values)

        return compile_and_bind

    def mean_logs(self, batches: Iterable[Any], averaged: bool = False) -> dict[str, float]:
        """Evaluates `batches` on all devices, statelessly, on the EMA weights if `averaged`."""
        test_step = get_portable_step(type(self).test_step)
        if test_step is None:
            raise ConfigError(f"{type(self).__name__}.test_step must be `@portable`.")
        compile_method = self.compiled_functions(
            averaged, fuse_reductions=self.fuse_step_reductions
        )
        compute_totals = compile_method(make_totals_function(test_step))
        batches = self._validate_data(iter(batches))
        return compute_mean_logs(compute_totals, batches, self.log_means.names)

    def averaged(self) -> Self:
        """Returns an uncompiled copy with the EMA weights, or the raw ones if there is no EMA."""
        copy = self.from_config(self.get_config() | {"ema_decay": None})
        copy.set_weights(self.plain_weights(averaged=True))
        return copy

    def plain_weights(self, averaged: bool) -> list[np.ndarray]:
        """Returns the EMA weights if `averaged`, else the raw ones, for a model without an EMA."""
        ema_ids = set() if self.average is None else {id(v) for v in self.average.weights}
        values = self.compiled_method("_get_weight_values", averaged)()
        pairs = zip(self.weights, values, strict=True)
        return [ops.convert_to_numpy(value) for v, value in pairs if id(v) not in ema_ids]

    def _compile_method(self, method: Callable[..., Any], fuse_reductions: bool) -> Any:
        return compile_function(
            functools.partial(method, self),
            variables=self.weights,
            use_xla=self.suits_xla(),
            fuse_reductions=fuse_reductions,
        )

    def _get_weight_values(self) -> list[Tensor]:
        return [variable.value for variable in self.weights]

    def _compute_ema_values(self) -> list[Tensor]:
        assert self.average is not None
        sources = self.average.sources()
        values = [ops.cast(x, v.dtype) for x, v in zip(self.average.weights, sources, strict=True)]
        with substitute_variables(sources, values):
            self.settle()
            return self._get_weight_values()

    # Overrides of Keras' trainer.

    def compile(
        self, optimizer: Any = "adam", *, micro_batch_size: int | None = None, **kwargs: Any
    ) -> None:
        """Like `keras.Model.compile`, without `loss` or `metrics`, which the model defines.

        Args:
            optimizer: Any Keras optimizer, or an `OptimizerGroup`.
            micro_batch_size: The maximum micro-batch size for gradient accumulation. None derives
                it from a memory budget.
        """
        fitting.validate_compile_arguments(kwargs, type(self).__name__)
        if backend.NAME == "tensorflow" and kwargs.get("jit_compile", "auto") == "auto":
            has_one_replica = self.distribute_strategy.num_replicas_in_sync == 1
            is_eager = kwargs.get("run_eagerly")
            kwargs["jit_compile"] = has_one_replica and self.suits_xla() and not is_eager
        is_group = isinstance(optimizer, OptimizerGroup)
        if is_group and self.dtype_policy.name == "mixed_float16":
            optimizer = optimizer.with_loss_scaling()
        super().compile(optimizer, **{"auto_scale_loss": not is_group, **kwargs})
        self.micro_batch_size = micro_batch_size
        if is_group:
            for variables, member in map(self._get_variable_group, self.parts()):
                if not member.built:
                    member.build(variables)
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Like `keras.Model.fit`, with data checks and `DivergedError` on divergence."""
        kwargs = fitting.bind_fit_arguments(args, kwargs)
        kwargs["callbacks"] = fitting.prepare_callbacks(kwargs.get("callbacks"), self)
        if isinstance(validation_data := kwargs.get("validation_data"), tuple | list):
            self._validate_data(*validation_data[:2])
        with backend.disable_batch_sharding(), runtime_settings(retain_memory=True):
            x = self._validate_data(x, kwargs.get("y"))
            batches = backend.prefetch_batches(x) if isinstance(x, Iterator) else x
            return super().fit(batches, **kwargs)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Like `keras.Model.evaluate`, but validates the data. It uses the raw weights."""
        with backend.disable_batch_sharding(), runtime_settings():
            if not keras_internals.is_validation_call(kwargs):  # `fit` has an iterator over `x`
                x = self._validate_data(x, y)
            return super().evaluate(x, y, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        x = fitting.validate_data(x, None, lambda inputs, _: self.check_call_inputs(inputs))
        with backend.disable_batch_sharding(), runtime_settings():
            return super().predict(x, *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        self.check_call_inputs(x)
        return super().predict_on_batch(x)

    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().train_on_batch(self._validate_data(x, y), y, *args, **kwargs)

    def test_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().test_on_batch(self._validate_data(x, y), y, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and all(isinstance(x, np.ndarray) for x in keras.tree.flatten(args[0])):
            self.check_call_inputs(args[0])  # only NumPy inputs, since a tensor may be symbolic
        return super().__call__(*args, **kwargs)

    def _validate_data(self, x: Any, y: Any = None) -> Any:
        def validate_batch(inputs: Any, labels: Any) -> None:
            self.check_inputs(inputs)
            self.check_labels(labels, inputs)

        return fitting.validate_data(x, y, validate_batch)

    def __setattr__(self, name: str, value: Any) -> None:
        if keras_internals.is_jax_state_attribute(name):  # Keras would search it after each step
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return [self.log_means]

    def _get_metrics_result_or_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        # Keras falls back to the last batch's logs unless a step reports every metric.
        return {name: mean for name, mean in self.get_metrics_result().items() if name in logs}

    def _maybe_symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        """Skips Keras' build, which would consume iterator batches under a tensorflow strategy."""

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            self.load_pretrained()
            super().make_train_function(force)
            self.train_function = self._compile_step(self.train_step, self.train_function)

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            self.load_pretrained()
            super().make_test_function(force)
            self.test_function = self._compile_step(self.test_step, self.test_function)

    def _compile_step(self, step: Callable[..., Any], keras_function: Callable[..., Any]) -> Any:
        function = backend.make_step_function(self, step, keras_function, self.fuse_step_reductions)
        return runtime_settings()(function)

    # Serialization.

    def get_config(self) -> dict[str, Any]:
        return {
            "config": dataclasses.asdict(self.config),
            "seed": self.seed,
            "ema_decay": None if self.average is None else self.average.decay,
            "name": self.name,
            "dtype": self.dtype_policy.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        config = keras.saving.deserialize_keras_object(config)
        return cls(cls.config_class.from_dict(config.pop("config")), **config)

    def get_compile_config(self) -> dict[str, Any]:
        # Omits `jit_compile`, which Keras stores as resolved for the current backend.
        if not (config := super().get_compile_config()):
            return {}
        optimizer = keras_internals.remove_backend_classes(config["optimizer"])
        return {"optimizer": optimizer, "micro_batch_size": self.micro_batch_size}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
