"""`portable`, which adapts a step written in `keras.ops` to the backend in use."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from kzoo.core import backend
from kzoo.core.backend import Tensor
from kzoo.core.errors import DataError
from kzoo.core.keras_internals import list_seed_states
from kzoo.core.logs import Logs
from kzoo.core.optimizers import list_inner_optimizers
from kzoo.core.state import assign_values, read_value

_REPLICA_SEED_STRIDE = 2**23  # large, since torch adds a generator's seed to its call counter


def portable(step: Callable[..., Logs]) -> Callable[..., Any]:
    """Makes a `train_step(self, x)` or `test_step(self, x)` backend-agnostic.

    The step receives the batch's inputs. A second parameter of any name receives the labels, and
    one named `sample_weight` receives the sample weights. The step reads and assigns variables as
    eager code would, and returns logs. After a training step, the EMA is updated and the step count
    is incremented. Batch callbacks receive the logs of that step, not running means.
    """
    training = step.__name__ == "train_step"
    parameters = list(inspect.signature(step).parameters.values())[2:]
    labels_name = _find_labels_parameter(parameters)
    takes_sample_weight = any(parameter.name == "sample_weight" for parameter in parameters)

    def run_step(model: keras.Model, data: Any) -> dict[str, Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        kwargs = {} if labels_name is None else {labels_name: y}
        if takes_sample_weight:
            kwargs["sample_weight"] = sample_weight
        elif sample_weight is not None:
            raise DataError(
                f"{type(model).__name__} takes no sample weights: `sample_weight` must be None."
            )
        previous_update_count = _count_updates(model) if training else None
        with _replica_scope(model):
            logs = step(model, x, **kwargs)
            values = model.log_means.update_state(logs, keras.tree.flatten(x)[0].shape[0])
        if training:
            if model.average is not None:
                _update_ema(model, previous_update_count)
            model.steps_done.assign(model.steps_done.value + 1)
        for metric in model.metrics[1:]:  # the metrics of a wrapped network
            # On torch, a result may be the variable itself, which the next step overwrites.
            result = keras.tree.map_structure(ops.copy, metric.result())
            values |= result if isinstance(result, dict) else {metric.name: result}
        return values

    adapted = backend.adapt_step(run_step)
    adapted.__name__, adapted.__doc__ = step.__name__, step.__doc__
    vars(adapted)["portable_step"] = run_step
    return adapted


def get_portable_step(step: Callable[..., Any]) -> Callable[..., dict[str, Tensor]] | None:
    """Returns a `@portable` step as a function of `(model, batch)`, or None for any other step."""
    return getattr(step, "portable_step", None)


def _find_labels_parameter(parameters: list[inspect.Parameter]) -> str | None:
    """Returns `y`, or else the first of `parameters` that is required or defaults to None."""
    if any(parameter.name == "y" for parameter in parameters):
        return "y"
    for parameter in parameters:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        has_default_value = not (parameter.default is None or parameter.default is parameter.empty)
        if not (is_variadic or has_default_value or parameter.name == "sample_weight"):
            return parameter.name
    return None


def _count_updates(model: keras.Model) -> Tensor | None:
    """Returns the optimizers' update count, or None if the EMA is updated on every step."""
    optimizers = [] if model.average is None else list_inner_optimizers(model.optimizer)
    accumulates = any(optimizer.gradient_accumulation_steps for optimizer in optimizers)
    if not optimizers or not (accumulates or model.dtype_policy.name == "mixed_float16"):
        return None
    return sum(read_value(optimizer.iterations) for optimizer in optimizers)


def _update_ema(model: keras.Model, previous_update_count: Tensor | None) -> None:
    update_count: Tensor = 1
    first_update_step = 1
    if previous_update_count is not None:  # the step may have accumulated or skipped its gradient
        update_count = _count_updates(model) > previous_update_count
        optimizer = list_inner_optimizers(model.optimizer)[0]
        first_update_step = optimizer.gradient_accumulation_steps or 1
    restart = model.average_skips_start and model.steps_done.value < first_update_step
    model.average.update(update_count, restart)


@contextlib.contextmanager
def _replica_scope(model: keras.Model) -> Iterator[None]:
    """Offsets Keras' layer seeds per replica, and counts a replicated batch once in the metrics."""
    replica_index, shard_count = backend.get_replica_info()
    replica_count = backend.count_metric_replicas()
    seeds = list_seed_states(model) if shard_count > 1 else []
    offsets = [
        ops.cast(ops.stack([replica_index * _REPLICA_SEED_STRIDE, replica_index * 0]), seed.dtype)
        for seed in seeds
    ]
    metric_variables = model.metrics_variables if replica_count > shard_count else []
    old_values = [read_value(variable) for variable in metric_variables]
    assign_values(seeds, [v.value + offset for v, offset in zip(seeds, offsets, strict=True)])
    yield
    assign_values(seeds, [v.value - offset for v, offset in zip(seeds, offsets, strict=True)])
    for variable, old_value in zip(metric_variables, old_values, strict=True):
        increment = (variable.value - old_value) / replica_count
        variable.assign(old_value + ops.cast(increment, variable.dtype))
