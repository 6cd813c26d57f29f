"""The backend interface on torch, where each process replays a traced step on its shard."""

import contextlib
import contextvars
import functools
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kzoo.core.backend.interface import Function, Tensor
from kzoo.core.backend.torch_devices import all_gather, get_process_info, is_cpu
from kzoo.core.backend.torch_tracing.function import TracedFunction
from kzoo.core.backend.torch_tracing.function import fori_loop as fori_loop
from kzoo.core.backend.torch_tracing.recording import Effect, record_as_one_operation

WARMUP_STEPS = 3


class _BatchLayout(NamedTuple):
    shard_index: int = 0
    shard_count: int = 1
    replica_count: int = 1


_UNSHARDED = _BatchLayout()
_layout = contextvars.ContextVar("layout", default=_UNSHARDED)
_TRANSPOSE_FILTER = "ignore", re.compile(r"Tensor\.T is deprecated on 0-D"), Warning, None, 0


@contextlib.contextmanager
def apply_settings() -> Iterator[None]:
    """Hides the harmless warning that `keras.ops.count_nonzero` causes by transposing a scalar."""
    # `catch_warnings` would reset the record of warnings already shown, so they would repeat.
    filters: Any = warnings.filters
    filters.insert(0, _TRANSPOSE_FILTER)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # after `warnings.resetwarnings`
            filters.remove(_TRANSPOSE_FILTER)


def value_and_grad(f: Function, xs: list[Tensor]) -> tuple[Any, list[Tensor]]:
    xs = [x.detach().requires_grad_() for x in xs]
    with torch.enable_grad():
        value, aux = f(xs)
    with torch.autograd.set_multithreading_enabled(False):  # other threads would not see `_layout`
        gradients = torch.autograd.grad(value, xs, materialize_grads=True)
    return keras.tree.map_structure(torch.Tensor.detach, aux), list(gradients)


def input_grad(f: Function, x: Tensor) -> Tensor:
    create_graph = torch.is_grad_enabled()
    if not (create_graph and x.requires_grad):
        x = x.detach().requires_grad_()
    with torch.enable_grad():
        total = f(x).sum()
    return torch.autograd.grad(total, x, create_graph=create_graph, materialize_grads=True)[0]


def get_replica_info() -> tuple[int, int]:
    layout = _layout.get()
    return layout.shard_index, layout.shard_count


def count_metric_replicas() -> int:
    return _layout.get().replica_count


def all_reduce_mean(xs: list[Tensor]) -> list[Tensor]:
    # `DistributedDataParallel` averages only the gradients of its own forward pass.
    shard_count = _layout.get().shard_count
    if shard_count == 1:
        return xs
    buffer = _all_reduce_sum(torch.cat([x.reshape(-1) for x in xs]))
    means = (buffer / shard_count).split([x.numel() for x in xs])
    return [mean.reshape(x.shape) for mean, x in zip(means, xs, strict=True)]


@record_as_one_operation(Effect.COLLECTIVE)
def _all_reduce_sum(buffer: Tensor) -> Tensor:
    total = buffer.detach().clone()
    torch.distributed.all_reduce(total)
    return total


def apply_gradients(optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
    optimizer.apply(gradients, variables)


def adapt_step(step: Function) -> Function:
    return lambda model, data: _run_on_shard(functools.partial(_run_seeded, step, model), data)


def make_step_function(
    model: Any, step: Function, keras_function: Function, fuse_reductions: bool = False
) -> Function:
    # An override of a `@portable` step is ordinary torch code, and `jit_compile` is Keras' option.
    portable_step = getattr(step, "portable_step", None)
    if model.run_eagerly or model.jit_compile or portable_step is None:
        return keras_function
    traced = TracedFunction(functools.partial(_run_seeded, portable_step, model), is_step=True)
    has_equal_shards = model.trains_on_equal_shards and step.__name__ == "train_step"
    return lambda batches: _run_on_shard(traced, batches[0], has_equal_shards)


@torch.no_grad()
def _run_on_shard(step: Function, data: Any, has_equal_shards: bool = False) -> Any:
    """Calls `step(data, layout)` on this process's shard or, if shards differ, on their union."""
    process_index, process_count = get_process_info()
    layout = _BatchLayout(process_index, process_count, process_count)
    if process_count == 1:
        return step(data, layout)
    data = keras.tree.map_structure(keras.ops.convert_to_tensor, data, none_is_leaf=False)
    if not has_equal_shards:
        sizes = all_gather(np.array([len(keras.tree.flatten(data)[0])], "int32"))[:, 0]
        if np.ptp(sizes):
            layout = _BatchLayout(replica_count=process_count)
            data = keras.tree.map_structure(
                lambda x: _gather_shards(x, sizes), data, none_is_leaf=False
            )
    devices = [] if is_cpu() else [torch.cuda.current_device()]
    with _layout.set(layout), torch.random.fork_rng(devices):
        return step(data, layout)


def _run_seeded(step: Function, model: Any, data: Any, layout: _BatchLayout) -> Any:
    if layout.replica_count > 1:  # Keras' built-in dropout samples from the global generator
        _seed_generators(model.seed, model.steps_done.value, layout.shard_index)
    return step(model, data)


@record_as_one_operation(Effect.RANDOM_STATE)  # a step that samples nothing replays without it
def _seed_generators(seed: int, step: Tensor, shard_index: int) -> None:
    torch.manual_seed(hash((seed, int(step), shard_index)))


def _gather_shards(x: Tensor, shard_sizes: np.ndarray) -> Tensor:
    padded = [x.new_zeros((shard_sizes.max(), *x.shape[1:])) for _ in shard_sizes]
    torch.distributed.all_gather(padded, torch.cat([x, padded[0][len(x) :]]))
    return torch.cat([shard[:size] for shard, size in zip(padded, shard_sizes, strict=True)])


def jit(f: Function, use_xla: bool = True, fuse_reductions: bool = False) -> Function:
    return TracedFunction(f)


with_dynamic_control_flow = record_as_one_operation(Effect.HOST_READ)


def share_trace(f: Function) -> Function:
    return f


def fused_batch_norm(
    x: Tensor, scale: Tensor, offset: Tensor, epsilon: float
) -> tuple[Tensor, ...]:
    y, mean, inverse_std = torch.native_batch_norm(
        x.movedim(3, 1), scale, offset, None, None, True, 0, epsilon
    )
    return y.movedim(1, 3), mean.detach(), (inverse_std.detach() ** -2 - epsilon).clamp(min=0)


@record_as_one_operation(Effect.RANDOM_STATE)
def get_random_state() -> list[np.ndarray]:
    # An unseeded `Dropout` and a shuffling `DataLoader` sample from these generators.
    states = [torch.get_rng_state()]
    if not is_cpu() and torch.cuda.is_available():
        states.append(torch.cuda.get_rng_state())
    return [state.numpy() for state in states]


@record_as_one_operation(Effect.RANDOM_STATE)
def set_random_state(state: list[np.ndarray] | None) -> None:
    setters = [torch.set_rng_state, torch.cuda.set_rng_state][: len(get_random_state())]
    for setter, saved_state in zip(setters, state or [], strict=False):
        setter(torch.tensor(saved_state))


def count_step_flops(model: Any, batch: Any) -> float:
    from torch.utils.flop_counter import flop_registry

    counts = []

    class FlopCounter(TorchDispatchMode):  # the hooks of `FlopCounterMode` break `autograd.grad`
        def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            result = op(*args, **kwargs or {})
            if count_flops := flop_registry.get(op.overloadpacket):
                counts.append(count_flops(*args, **kwargs or {}, out_val=result))
            return result

    with FlopCounter():
        model.train_step(keras.tree.map_structure(keras.ops.convert_to_tensor, batch))
    return sum(counts)


def uses_xla() -> bool:
    return False
