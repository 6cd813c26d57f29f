"""The backend interface on jax, where a step is a pure function of the model's state."""

import contextlib
import contextvars
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend
import keras
from jax._src import compilation_cache

from kzoo.core.backend.interface import Function, Tensor
from kzoo.core.backend.jax_devices import is_cpu, to_current_device
from kzoo.core.paths import get_cache_directory

WARMUP_STEPS = 1

_MAX_CACHE_BYTES = 2**31
_batch_axes = contextvars.ContextVar[tuple[str, ...] | None]("batch_axes", default=None)

# A synchronous step allocates on the calling thread, whose freed memory `kzoo.core.runtime` reuses.
# jax reads this flag once, at its first computation, so `apply_settings` would be too late.
if "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
    jax.config.update("jax_cpu_enable_async_dispatch", False)


@contextlib.contextmanager
def apply_settings() -> Iterator[None]:
    """Enables the persistent compilation cache, unless the user has configured one."""
    previous_directory = jax.config.jax_compilation_cache_dir
    previous_size = jax.config.jax_compilation_cache_max_size
    if previous_directory:
        yield
        return
    jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "jax"))
    jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
    try:
        yield
    finally:
        jax.config.update("jax_compilation_cache_dir", previous_directory)
        jax.config.update("jax_compilation_cache_max_size", previous_size)
        # An open cache outlives its setting. Closing one logs a line, so skip it if none is open.
        if getattr(compilation_cache, "_cache_initialized", True):
            compilation_cache.reset_cache()


def value_and_grad(f: Function, xs: list[Tensor]) -> tuple[Any, list[Tensor]]:
    gradients, aux = jax.grad(f, has_aux=True)(xs)
    return aux, gradients


def input_grad(f: Function, x: Tensor) -> Tensor:
    return keras.ops.grad(f)(x)


def get_replica_info() -> tuple[Any, int]:
    axes = _batch_axes.get()
    return (0, 1) if axes is None else (jax.lax.axis_index(axes), jax.lax.axis_size(axes))


def all_reduce_mean(xs: list[Tensor]) -> list[Tensor]:
    axes = _batch_axes.get()
    return xs if axes is None else jax.lax.pmean(xs, axes)


def count_metric_replicas() -> int:
    return 1


def apply_gradients(optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
    # `LossScaleOptimizer.apply` leaks tracers from its `cond`; `stateless_apply` does not.
    values, slots = optimizer.stateless_apply(
        [v.value for v in optimizer.variables], gradients, [v.value for v in variables]
    )
    for variable, value in zip([*variables, *optimizer.variables], [*values, *slots], strict=True):
        variable.assign(value)


def adapt_step(step: Function) -> Function:
    def stateless_step(model: keras.Model, state: tuple[list[Tensor], ...], data: Any) -> Any:
        groups = [model.trainable_variables, model.non_trainable_variables, model.metrics_variables]
        if len(state) == 4:  # `evaluate` omits the optimizer's variables
            groups.insert(2, model.optimizer.variables)
        pairs = zip(keras.tree.flatten(groups), keras.tree.flatten(state), strict=True)
        with keras.StatelessScope(list(pairs)) as scope:
            logs = step(model, data)
        return logs, tuple([scope.get_current_value(v) for v in group] for group in groups)

    return stateless_step


def make_step_function(
    model: Any, step: Function, keras_function: Function, fuse_reductions: bool = False
) -> Function:
    is_replicated = all(variable.value.sharding.is_fully_replicated for variable in model.weights)
    if model.run_eagerly or not model.jit_compile or not is_replicated:
        return keras_function
    jit_step = functools.partial(_jit, fuse_reductions=fuse_reductions, donate_argnums=0)
    # A new function each time: for a method, jax would reuse a trace from before `compile`.
    global_step = functools.wraps(step)(lambda state, data: step(state, data))
    sharding = model.steps_done.value.sharding
    if sharding.num_devices == 1:
        compiled = jit_step(global_step)
        return lambda state, batches: compiled(state, next(batches))

    mesh = sharding.mesh
    run_sharded = jit_step(_shard_step(step, mesh), out_shardings=sharding)
    run_replicated = jit_step(global_step, out_shardings=sharding)
    batch_sharding = jax.NamedSharding(mesh, jax.P(mesh.axis_names))

    def to_global_array(x: Tensor) -> Tensor:
        is_local = jax.process_count() > 1 and getattr(x, "is_fully_addressable", True)
        return jax.make_array_from_process_local_data(batch_sharding, x) if is_local else x

    def run_step(state: Any, batches: Iterator[Any]) -> Any:
        data = jax.tree.map(to_global_array, next(batches))
        batch_size = len(jax.tree.leaves(data)[0])
        compiled = run_replicated if batch_size % mesh.size else run_sharded
        return compiled(state, data)

    return run_step


def _shard_step(step: Function, mesh: Any) -> Function:
    """Maps `step` over the shards of a batch.

    XLA's automatic partitioning would gather the batch wherever a reshape merges the batch axis.
    """
    axes = mesh.axis_names

    @functools.wraps(step)
    def run_on_shard(state: Any, data: Any) -> Any:
        with _batch_axes.set(axes):
            logs, (*other_state, metrics) = step(state, data)
        previous = state[-1]
        deltas = jax.lax.psum([new - old for new, old in zip(metrics, previous, strict=True)], axes)
        metrics = [old + delta for old, delta in zip(previous, deltas, strict=True)]
        return logs, (*other_state, metrics)

    specs = {"in_specs": (jax.P(), jax.P(axes)), "out_specs": jax.P(), "check_vma": False}
    return functools.wraps(step)(jax.shard_map(run_on_shard, mesh=mesh, **specs))


def jit(f: Function, use_xla: bool = True, fuse_reductions: bool = False) -> Function:
    compiled = _jit(f, fuse_reductions)
    if jax.device_count() == 1:
        return compiled
    return lambda *args: compiled(*jax.tree.map(to_current_device, args))


def _jit(f: Function, fuse_reductions: bool, **options: Any) -> Function:
    # XLA's default CPU kernels (YNNPACK) take up to twice as long as its others on batched matrix
    # products and narrow convolutions. Only the outermost `jit` can select the kernels, so
    # `make_step_function` replaces the function that Keras builds.
    fusion_type = "LIBRARY_FUSION_TYPE_REDUCE" if fuse_reductions else ""
    compiler_options = {"xla_cpu_experimental_ynn_fusion_type": fusion_type} if is_cpu() else None
    return jax.jit(f, compiler_options=compiler_options, **options)


fori_loop = keras.ops.fori_loop


def with_dynamic_control_flow(f: Function) -> Function:
    return f


def share_trace(f: Function) -> Function:
    return jax.jit(f)


def fused_batch_norm(x: Tensor, scale: Tensor, offset: Tensor, epsilon: float) -> None:
    return None


def get_random_state() -> None:
    """Returns None: all random state is in Keras variables."""


def set_random_state(state: Any) -> None:
    """Does nothing: all random state is in Keras variables."""


def count_step_flops(model: Any, batch: Any) -> float:
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = tuple([v.value for v in group] for group in (*groups, model.metrics_variables))
    return _count_flops(jax.make_jaxpr(model.train_step)(state, batch).jaxpr)


def _count_flops(jaxpr: Any) -> float:
    """Unlike XLA's cost analysis, this counts every iteration of a loop of static length."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            shape, dimensions = equation.invars[1].aval.shape, parameters["dimension_numbers"]
            axes = dimensions[0][1] if name == "dot_general" else dimensions.rhs_spec[1:]
            term_count = math.prod(shape[axis] for axis in axes)
            dilation = math.prod(parameters.get("lhs_dilation", ()))
            total += 2 * equation.outvars[0].aval.size * term_count / dilation
        counts = list(map(_count_flops, jax.extend.core.jaxprs_in_params(parameters)))
        if counts:
            total += max(counts) * (parameters["length"] if name == "scan" else 1)
    return total


def uses_xla() -> bool:
    return True
