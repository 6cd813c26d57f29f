"""The backend interface on tensorflow, where each replica runs the step on its shard."""

import contextlib
import contextvars
import logging
import re
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kzoo.core.backend.interface import Function, Tensor
from kzoo.core.backend.tensorflow_devices import all_gather, get_process_info, register_strategy

WARMUP_STEPS = 1

_has_global_batch = contextvars.ContextVar("has_global_batch", default=False)
_is_tracing_for_xla = contextvars.ContextVar("is_tracing_for_xla", default=False)


@contextlib.contextmanager
def apply_settings() -> Iterator[None]:
    """Hides a false retracing warning: tensorflow counts all results of `jit` as one function."""
    tf.get_logger().addFilter(_should_log)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(_should_log)


def _should_log(record: logging.LogRecord) -> bool:
    return not re.search(r"function (jit|share_trace)\.<locals>", record.getMessage())


def value_and_grad(f: Function, xs: list[Tensor]) -> tuple[Any, list[Tensor]]:
    xs = [tf.convert_to_tensor(x) for x in xs]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(xs)
        value, aux = f(xs)
    gradients = tape.gradient(value, xs, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    return aux, [tf.convert_to_tensor(g) for g in gradients]  # an embedding's gradient is sparse


def input_grad(f: Function, x: Tensor) -> Tensor:
    return keras.ops.grad(f)(x)


def get_replica_info() -> tuple[Any, int]:
    if _has_global_batch.get() or count_metric_replicas() == 1:
        return 0, 1
    return tf.distribute.get_replica_context().replica_id_in_sync_group, count_metric_replicas()


def count_metric_replicas() -> int:
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def all_reduce_mean(xs: list[Tensor]) -> list[Tensor]:
    if get_replica_info()[1] == 1:
        return xs
    return list(tf.distribute.get_replica_context().all_reduce("MEAN", xs))


def apply_gradients(optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
    replica_count = count_metric_replicas()  # the optimizer sums over replicas again
    optimizer.apply([g / replica_count for g in gradients], variables)


def adapt_step(step: Function) -> Function:
    return step


def make_step_function(
    model: Any, step: Function, keras_function: Function, fuse_reductions: bool = False
) -> Function:
    # `keras_function` retraces with an unknown batch size after two sizes; steps need a static one.
    strategy = model.distribute_strategy
    register_strategy(strategy)

    def global_step(data: Any) -> Any:
        with _has_global_batch.set(True):  # set here because each replica runs on its own thread
            return step(data)

    def distribute_step(replica_step: Function) -> Function:
        def run_on_replicas(data: Any) -> Any:
            return strategy.experimental_local_results(strategy.run(replica_step, (data,)))[0]

        return run_on_replicas if model.run_eagerly else jit(run_on_replicas, model.jit_compile)

    run_sharded, run_replicated = distribute_step(step), distribute_step(global_step)

    def gather_shards(shards: Any) -> Tensor:
        local_shards = strategy.experimental_local_results(shards)
        if get_process_info()[1] == 1:
            return tf.concat(local_shards, 0)
        dtype = local_shards[0].dtype
        gather_dtype = tf.float64 if dtype.is_floating else tf.int64  # `gather` supports few dtypes
        shards = strategy.run(lambda x: tf.cast(x, gather_dtype), (shards,))
        return tf.cast(strategy.gather(shards, 0), dtype)

    def run_step(batches: Iterator[Any]) -> Any:
        data = next(batches)
        if strategy.num_replicas_in_sync == 1:
            return run_sharded(data)
        shards = strategy.experimental_local_results(keras.tree.flatten(data)[0])
        shard_sizes = np.array([len(shard) for shard in shards], "int32")
        if get_process_info()[1] > 1:
            shard_sizes = all_gather(shard_sizes)
        if np.ptp(shard_sizes) == 0:
            return run_sharded(data)
        return run_replicated(keras.tree.map_structure(gather_shards, data, none_is_leaf=False))

    return run_step


def jit(f: Function, use_xla: bool = True, fuse_reductions: bool = False) -> Function:
    def call_traced(*args: Any) -> Any:
        with _is_tracing_for_xla.set(use_xla):
            return f(*args)

    return tf.function(call_traced, jit_compile=use_xla, autograph=False)


fori_loop = keras.ops.fori_loop


def with_dynamic_control_flow(f: Function) -> Function:
    return f


def share_trace(f: Function) -> Function:
    traced = tf.function(lambda *args: f(*args), autograph=False)  # named for `_should_log`
    return lambda *args: traced(*args) if tf.inside_function() else f(*args)


def fused_batch_norm(
    x: Tensor, scale: Tensor, offset: Tensor, epsilon: float
) -> tuple[Tensor, ...] | None:
    if uses_xla():
        return None
    y, mean, unbiased_variance = tf.compat.v1.nn.fused_batch_norm(x, scale, offset, epsilon=epsilon)
    count = x.shape[:3].num_elements()
    return y, tf.stop_gradient(mean), tf.stop_gradient(unbiased_variance) * ((count - 1) / count)


def get_random_state() -> None:
    """Returns None: all random state is in Keras variables."""


def set_random_state(state: Any) -> None:
    """Does nothing: all random state is in Keras variables."""


def count_step_flops(model: Any, batch: Any) -> None:
    """Returns None: tensorflow's profiler does not count the iterations of a loop."""


def uses_xla() -> bool:
    return _is_tracing_for_xla.get()
