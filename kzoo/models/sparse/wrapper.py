"""Sparse training of any Keras network, with its compiled loss and metrics."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from kzoo.callbacks.fit_context import build_from_batch
from kzoo.core import keras_internals
from kzoo.core.backend import Tensor
from kzoo.core.errors import ConfigError
from kzoo.core.logs import Logs
from kzoo.core.model import portable
from kzoo.core.state import capture_updates, commit_updates, get_values, substitute_variables
from kzoo.models.sparse.base import SparseModel
from kzoo.models.sparse.config import SparseConfig
from kzoo.ops.keras_overrides import patch_attributes, use_cpu_kernels

_NETWORK_COMPILE_ARGUMENTS = ("loss", "loss_weights", "metrics", "weighted_metrics")


@keras.saving.register_keras_serializable("kzoo")
class Sparse(SparseModel):
    """Trains any Keras network so that a fraction of its kernel weights ends at exactly 0.

    The network is trained in place, and remains a standard Keras model. When `fit` returns, the
    network is pruned and its batch norm is recalibrated. Wrapping a compiled network compiles the
    wrapper too.

    Args:
        network: A built model. Its frozen layers are not pruned.
        sparsity: The fraction of kernel weights to set to 0.
        ema_decay: The decay of an EMA of the weights, for `averaged()`. None disables the EMA.
        **options: Fields of `SparseConfig` and `kzoo.pruning.Sparsity`.

    Example:
        ```python
        model = kzoo.models.Sparse(network, 0.9, sparsifier="safe")
        model.compile("adam", "mse")
        model.fit(x, y, epochs=20)
        kzoo.pruning.export(network, "pruned.keras")
        ```
    """

    config_class = SparseConfig  # type: ignore[assignment]

    def __init__(
        self,
        network: keras.Model,
        sparsity: float | Sequence[float] | None = None,
        *,
        ema_decay: float | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(network, keras.Model):
            raise ConfigError(f"`network` must be a keras.Model. Received: {type(network)}.")
        if options.get("sparsifier") == "none" and sparsity is None:
            sparsity = 0.0
        # Keras cannot track attributes before its `__init__`, which calls `create_layers`.
        object.__setattr__(self, "_get_network", lambda: network)
        policies = {layer.dtype_policy.name for layer in keras_internals.flatten_layers(network)}
        super().__init__(
            SparseConfig.of(sparsity, options),
            seed=0,
            ema_decay=ema_decay,
            name=name,
            dtype="mixed_float16" if "mixed_float16" in policies else "float32",  # for loss scaling
            autocast=False,
        )
        if network.compiled and network.optimizer is not None:
            self.compile()

    def create_layers(self, rng: np.random.Generator) -> None:
        self.network = self._get_network()
        super().create_layers(rng)

    def compute_objective(
        self, x: Any, y: Any, sample_weight: Any, training: bool
    ) -> tuple[Tensor, Logs]:
        prediction = self.network(x, training=training)
        arguments = x, y, prediction, sample_weight
        loss = keras_internals.compute_replica_loss(self.network, *arguments, training)
        get_result = functools.partial(keras_internals.get_local_metrics_result, self.network)
        with patch_attributes(self.network, get_metrics_result=get_result):
            self.network.compute_metrics(*arguments)
        return loss, {}

    @portable
    def train_step(self, x: Any, y: Any, sample_weight: Any) -> Logs:
        return self.run_sparsifier_step(x, y, sample_weight)

    @portable
    def test_step(self, x: Any, y: Any, sample_weight: Any) -> Logs:
        weights, state = self.trainable_variables, self.metrics_variables
        # The stateless scope collects the layers' `add_loss` terms.
        with substitute_variables(weights, get_values(weights)), use_cpu_kernels(self.network):
            (loss, _), updates = capture_updates(
                state, lambda: self.compute_objective(x, y, sample_weight, False)
            )
        commit_updates(state, updates)
        return {"loss": loss}

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Like `keras.Model.compile`, and compiles the network too.

        Omitted arguments default to those that the network was compiled with, if any.
        `micro_batch_size` limits the examples per forward pass, by gradient accumulation.
        """
        network, kwargs["loss"] = self.network, loss
        previous = keras_internals.get_compile_arguments(network) if network.compiled else {}
        network_arguments = {}
        for name in _NETWORK_COMPILE_ARGUMENTS:
            value = kwargs.pop(name, None)
            network_arguments[name] = previous.get(name) if value is None else value
        optimizer = optimizer or getattr(network, "optimizer", None) or "rmsprop"
        if previous.get("run_eagerly"):
            kwargs.setdefault("run_eagerly", True)
        super().compile(optimizer, **kwargs)
        network.compile(self.optimizer, run_eagerly=self.run_eagerly, **network_arguments)

    def make_train_function(self, force: bool = False) -> None:
        self._reject_custom_step("train_step")
        super().make_train_function(force)

    def make_test_function(self, force: bool = False) -> None:
        self._reject_custom_step("test_step")
        super().make_test_function(force)

    def _reject_custom_step(self, name: str) -> None:
        if getattr(getattr(self.network, name), "__func__", None) is not getattr(keras.Model, name):
            raise ConfigError(
                f"{type(self.network).__name__} overrides `{name}`, which `Sparse` would replace. "
                "Move the loss into `compute_loss`, or use the callback `kzoo.callbacks.Pruning`."
            )

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        loss_tracker = keras_internals.get_loss_tracker(self.network)
        return [self.log_means, *(x for x in self.network.metrics if x is not loss_tracker)]

    def _symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Builds the network's loss and metrics, whose variables a step cannot create."""
        if keras_internals.has_unbuilt_loss_or_metrics(self.network):
            if data_batch is None:
                data_batch = next(keras_internals.make_batch_reader(iterator)())
            build_from_batch(self.network, data_batch)

    _maybe_symbolic_build = _symbolic_build

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)
        if network.get("compile_config"):
            compile_config = keras_internals.remove_backend_classes(network["compile_config"])
            network["compile_config"] = compile_config | {"jit_compile": "auto"}
        return {
            "network": network,
            "ema_decay": None if self.average is None else self.average.decay,
            "name": self.name,
            **dataclasses.asdict(self.config),
            "steps": self.planned_steps,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # Keras would build and compile the network only after the wrapper has been constructed.
        serialized = dict(config["network"])
        build_config = serialized.pop("build_config", None)
        compile_config = serialized.pop("compile_config", None)
        config = keras.saving.deserialize_keras_object(config | {"network": serialized})
        if build_config and not config["network"].built:
            config["network"].build_from_config(build_config)
        if compile_config:
            config["network"].compile_from_config(compile_config)
        config.pop("sparsity" if config["scope"] == "n_m" else "n_m")  # the unused field
        return cls(**config)

    def get_compile_config(self) -> dict[str, Any]:
        return {"micro_batch_size": self.micro_batch_size} if self.compiled else {}
