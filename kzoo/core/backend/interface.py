"""The functions that each backend implements, in its modules `NAME` and `NAME_devices`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

Tensor = Any
"""A tensor of the backend in use."""

type Function = Callable[..., Any]
type ContextFactory = Callable[[], AbstractContextManager[Any]]


class Computation(Protocol):
    """Gradients, compilation and collectives inside a step."""

    WARMUP_STEPS: int
    """The number of initial calls in which a step is traced or compiled."""

    def value_and_grad(self, f: Function, xs: list[Tensor]) -> tuple[Any, list[Tensor]]:
        """For `f(xs) -> (scalar, aux)`, returns `aux` and the scalar's gradients for `xs`."""

    def input_grad(self, f: Function, x: Tensor) -> Tensor:
        """Returns the gradient of `sum(f(x))`. It is differentiable, on torch too."""

    def get_replica_info(self) -> tuple[Any, int]:
        """Returns this replica's shard index and the shard count; `(0, 1)` if not sharded."""

    def all_reduce_mean(self, xs: list[Tensor]) -> list[Tensor]:
        """Returns the mean of each tensor over the shards of the batch."""

    def count_metric_replicas(self) -> int:
        """Returns the number of replicas over which Keras sums the state of a metric."""

    def apply_gradients(self, optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
        """Applies one update from `gradients` that are already averaged over replicas."""

    def adapt_step(self, step: Function) -> Function:
        """Adapts `step(model, data)` to the signature that this backend's `fit` calls."""

    def make_step_function(
        self, model: Any, step: Function, keras_function: Function, fuse_reductions: bool = False
    ) -> Function:
        """Compiles the bound `step` for `fit` or `evaluate`, or returns Keras' function for it."""

    def jit(self, f: Function, use_xla: bool = True, fuse_reductions: bool = False) -> Function:
        """Implements `kzoo.core.compilation.compile_function`."""

    def fori_loop(self, lower: int, upper: int | Tensor, body: Function, carry: Any) -> Any:
        """Like `keras.ops.fori_loop`, with a tensor index and one trace of `body` on torch too."""

    def with_dynamic_control_flow(self, f: Function) -> Function:
        """Marks `f`, which reads only its tensor arguments, as branching on their values.

        On torch, a replayed step then calls `f` itself, and not one recorded path through it.
        """

    def share_trace(self, f: Function) -> Function:
        """Returns `f(*tensors)`, which a compiled caller traces once for each set of shapes."""

    def count_step_flops(self, model: Any, batch: Any) -> float | None:
        """Counts the FLOPs of a training step's matrix products and convolutions, if possible."""

    def uses_xla(self) -> bool:
        """Returns whether XLA will compile the code being traced."""

    def fused_batch_norm(
        self, x: Tensor, scale: Tensor, offset: Tensor, epsilon: float
    ) -> tuple[Tensor, ...] | None:
        """Runs `kzoo.ops.normalization.batch_norm` as one kernel, or returns None under XLA."""

    def get_random_state(self) -> Any:
        """Returns the state of the global generators that built-in Keras layers sample from."""

    def set_random_state(self, state: Any) -> None:
        """Restores a result of `get_random_state`."""

    def apply_settings(self) -> AbstractContextManager[None]:
        """Applies the framework's part of `kzoo.core.runtime.runtime_settings` until exit."""


class Distribution(Protocol):
    """Devices and processes."""

    FEEDS_SHARDS: bool
    """Whether each process passes `fit` its shard of a batch instead of the global batch."""
    PEER_FAILURE_PATTERNS: list[str]
    """Substrings of the errors that the loss of another process causes."""

    def is_cpu(self) -> bool:
        """Returns whether this process computes on a CPU."""

    def get_device_names(self) -> list[str]:
        """Returns the hardware name of each local device."""

    def get_device_memory(self) -> int | None:
        """Returns the bytes that a local accelerator can allocate, or None if that is unknown."""

    def get_peak_device_bytes(self) -> int | None:
        """Returns the peak memory allocated on the first accelerator, or None on a CPU."""

    def get_device_contexts(self) -> list[ContextFactory]:
        """Returns, for each local device, a factory of contexts that compute on it."""

    def fetch_scalars(self, xs: list[Tensor]) -> list[float]:
        """Copies scalar tensors to the host, and waits for the device only once."""

    def prefetch_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Makes the transfer of NumPy batches to the device asynchronous, unless `fit` does."""

    def to_replicated(self, x: Tensor) -> Tensor:
        """Converts a single-device tensor to a value that a replicated variable accepts."""

    def make_replication_scope(self, count: int) -> ContextFactory:
        """Returns a factory of contexts in which new models are replicated on `count` devices."""

    def get_user_replica_count(self) -> int | None:
        """Returns the replica count of a distribution or strategy set by the user, or None."""

    def disable_batch_sharding(self) -> AbstractContextManager[None]:
        """Returns a context in which Keras leaves sharding to `make_step_function`."""

    def initialize_distributed(self) -> None:
        """Connects to the other processes that the launcher's environment names, if any."""

    def get_process_info(self) -> tuple[int, int]:
        """Returns this process's index and the process count."""

    def all_gather(self, x: np.ndarray) -> np.ndarray:
        """Stacks every process's int32 array `x`. All must have the same shape."""

    def count_unused_devices(self) -> int:
        """Returns the number of local devices that would need additional processes."""

    def launch_processes(self, count: int, arguments: list[str]) -> int | None:
        """Runs a module in `count` processes. Returns the exit status, or None if none started."""
