"""Access to the private Keras APIs that kzoo needs. Check them when upgrading Keras."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.losses import loss as loss_module
from keras.src.random.seed_generator import global_seed_generator
from keras.src.trainers import trainer
from keras.src.trainers.data_adapters import get_data_adapter

CALLBACK_STATE_ATTRIBUTES = (
    *("best", "best_epoch", "best_weights", "cooldown_counter", "stopped_epoch", "wait"),
    *("_batches_seen_since_last_saving", "_ema_weights_in_model"),
)
"""The attributes in which Keras' built-in callbacks store their state between epochs."""


def inherit_outer_scope(scope: keras.StatelessScope) -> dict[int, Any]:
    """Copies the active scope's values into `scope`, which inherits none by default.

    Returns:
        The live mapping of `scope`, from `id(variable)` to value.
    """
    if outer := get_stateless_scope():
        scope.state_mapping = outer.state_mapping | scope.state_mapping
    return scope.state_mapping


def list_seed_states(model: keras.Layer) -> list[keras.Variable]:
    """Returns the state variable of every seed generator in `model` and its sublayers."""
    layers = model._flatten_layers()
    return [generator.state for layer in layers for generator in layer._seed_generators]


def get_metric_direction(metric: keras.Metric) -> str | None:
    """Returns "up" or "down" if `metric` declares the direction in which it improves."""
    return getattr(metric, "_direction", None)


def is_validation_call(evaluate_kwargs: dict[str, Any]) -> bool:
    """Returns whether `fit` passed these arguments to `evaluate`, to reuse its cached iterator."""
    return "_use_cached_eval_dataset" in evaluate_kwargs


def is_jax_state_attribute(name: str) -> bool:
    """Returns whether the jax trainer stores its state in attribute `name` after each step."""
    return name == "_jax_state"


def get_iteration_count(optimizer: keras.Optimizer) -> int:
    """Returns the number of gradients that `optimizer` has applied or accumulated."""
    return int(optimizer._iterations.numpy())


def list_optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Returns the variables that `optimizer` was built on."""
    return optimizer._trainable_variables


def list_graph_nodes(model: keras.Function) -> list[Any]:
    """Returns the nodes of a functional model, from its inputs to its outputs."""
    nodes_by_depth = sorted(model._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in nodes_by_depth for node in nodes]


def is_default_hook(hook: Any) -> bool:
    """Returns whether a callback method is the no-op that `keras.callbacks.Callback` defines."""
    return getattr(hook, "_is_default", False)


def find_fit_locals() -> tuple[Any, Any, Any, bool] | None:
    """Reads from the call stack the fields of `FitContext`, or returns None outside `fit`."""
    frame, lists = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        if isinstance(owner := frame.f_locals.get("self"), keras.callbacks.CallbackList):
            lists.append(owner)
        if lists and "epoch_iterator" in (names := frame.f_locals):
            if frame.f_code.co_name != "fit":
                return None
            validates = names["validation_data"] is not None
            return lists[-1], lists[0], names["epoch_iterator"], validates
    return None


def make_batch_reader(epoch_iterator: Any) -> Callable[[], Iterator[Any]]:
    """Returns a function that iterates over the batches of `fit` as NumPy, with no side effect."""
    adapter = copy.copy(epoch_iterator.data_adapter)  # arrays are shuffled by its epoch counter
    if not hasattr(adapter, "py_dataset"):
        return adapter.get_numpy_iterator
    count = adapter.py_dataset.num_batches  # its own iterator would shuffle and start workers
    if count is None:
        return lambda: (adapter.py_dataset[index] for index in itertools.count())
    order = np.random.default_rng(0).permutation(count).tolist()
    return lambda: (adapter.py_dataset[index] for index in order)


def peek_generator(epoch_iterator: Any, read: Callable[[Any], list[Any]]) -> list[Any] | None:
    """Returns `read(batches)` and puts those batches back, or None if `fit` has no generator."""
    adapter = epoch_iterator.data_adapter
    if (make_iterator := getattr(adapter, "generator", None)) is None:
        return None
    iterator = make_iterator()
    batches = read(iterator)
    replays = [itertools.chain(batches, iterator)]
    adapter.generator = lambda: replays.pop() if replays else make_iterator()
    return batches


def skip_data_epochs(epoch_iterator: Any, count: int) -> None:
    """Advances the shuffling of the data by `count` epochs."""
    for _ in range(count):
        epoch_iterator.data_adapter.on_epoch_end()


def set_initial_epoch(model: keras.Model, epoch: int | None) -> None:
    """Overrides the `initial_epoch` of `fit`. None removes the override."""
    model._initial_epoch = epoch


def build_symbolically(model: keras.Model, *, iterator: Any = None, batch: Any = None) -> None:
    """Creates the variables of the layers, loss and metrics from `iterator` or `batch`."""
    model._symbolic_build(iterator=iterator, data_batch=batch)


def refresh_jax_state(model: keras.Model) -> None:
    """Copies the variables' values into the state that the jax trainer restores after an error."""
    if getattr(model, "_jax_state", None) and model._jax_state_synced:
        model._jax_state |= {
            "trainable_variables": [v.value for v in model.trainable_variables],
            "non_trainable_variables": [v.value for v in model.non_trainable_variables],
            "optimizer_variables": [v.value for v in model.optimizer.variables],
        }


def needs_metrics_build(model: keras.Model) -> bool:
    """Returns whether the metrics passed to `compile` are unbuilt."""
    return model._get_unbuilt_components()[1]


def flatten_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns `layer` and all its sublayers, recursively."""
    return list(layer._flatten_layers())


def list_child_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Lists the direct sublayers of `layer`."""
    return layer._flatten_layers(include_self=False, recursive=False)


def list_direct_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Lists the weights of `layer` without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def is_property_storage(layer: keras.Layer, variable: keras.Variable) -> bool:
    """Returns whether `variable` backs a property of `layer`, as `_kernel` backs `kernel`."""
    return getattr(layer, f"_{variable.name}", None) is variable


def get_ternary_kernel(layer: keras.Layer) -> Any:
    """Returns the ternary kernel that an unquantized `TernaryDense` computes with."""
    return layer._ternary_kernel()[0]


def dequantize_weight(layer: keras.Layer) -> Any | None:
    """Returns the quantized weight of `layer` as float32, or None if it has none."""
    quantized = layer._quantized_weight() if hasattr(layer, "_quantized_weight") else None
    return None if quantized is None else quantized.dequantize("float32")


def list_optimizer_emas(optimizer: keras.Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Lists the `(variable, EMA variable)` pairs of an optimizer that has `use_ema=True`."""
    emas = optimizer._model_variables_moving_average
    return list(zip(optimizer._trainable_variables, emas, strict=True))


def supports_jit(model: keras.Layer) -> bool:
    """Returns whether Keras considers `model` compilable by XLA."""
    return trainer.model_supports_jit(model)


def make_shuffled_batch_reader(x: Any, batch_size: int) -> Callable[[], Iterator[Any]]:
    """Returns a function that iterates over `x`, in any format that `fit` takes, as NumPy."""
    return get_data_adapter(x, batch_size=batch_size, shuffle=True).get_numpy_iterator


def compute_replica_loss(
    model: keras.Model, x: Any, y: Any, y_pred: Any, sample_weight: Any, training: bool
) -> Any:
    """Returns the result of `model.compute_loss`, without Keras' division by the replica count."""
    loss = model._compute_loss(x, y, y_pred, sample_weight, training)
    return loss_module.unscale_loss_for_distribution(loss)


def get_compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Returns the arguments of the last `model.compile`, or an empty dict if there was none."""
    compile_config = getattr(model, "_compile_config", None)
    return compile_config.config if compile_config else {}


def get_loss_tracker(model: keras.Model) -> keras.Metric | None:
    """Returns the metric that `compile` creates for the log `loss`."""
    return getattr(model, "_loss_tracker", None)


def has_unbuilt_loss_or_metrics(model: keras.Model) -> bool:
    """Returns whether the loss or the metrics passed to `compile` have yet to be built."""
    return any(model._get_unbuilt_components()[1:3])


def get_callback_model(callback: keras.callbacks.Callback) -> keras.Model | None:
    """Returns `callback.model` without synchronizing jax state, or None before `set_model`."""
    return callback._model


def get_global_seed_state() -> keras.Variable:
    """Returns the state of the generator that unseeded `keras.random` functions use."""
    return global_seed_generator().state


def remove_backend_classes(config: Any) -> Any:
    """Renames torch's private optimizer classes, which fail elsewhere, in a serialized object."""
    if not isinstance(config, dict):
        return config
    config = {key: remove_backend_classes(value) for key, value in config.items()}
    if str(config.get("module")).startswith("keras.src.backend.torch.optimizers"):
        config |= {"module": "keras.optimizers", "registered_name": None}
    return config


def get_local_metrics_result(model: keras.Model) -> dict[str, Any]:
    """Returns `model.get_metrics_result()` without torch's all-reduce of every metric variable."""
    return trainer.BaseTrainer.get_metrics_result(model)
