"""The backend interface. Only this package imports jax, tensorflow or torch.

`kzoo.core.backend.interface` documents each function.
"""

import importlib
from typing import TYPE_CHECKING

import keras

from kzoo.core.backend.interface import Computation, Distribution
from kzoo.core.backend.interface import Tensor as Tensor
from kzoo.core.errors import BackendError
from kzoo.core.startup import BACKENDS

if TYPE_CHECKING:  # mypy checks every implementation against the protocols
    from kzoo.core.backend import (
        jax,
        jax_devices,
        tensorflow,
        tensorflow_devices,
        torch,
        torch_devices,
    )

    _computations: list[Computation] = [jax, tensorflow, torch]
    _distributions: list[Distribution] = [jax_devices, tensorflow_devices, torch_devices]

NAME: str = keras.config.backend()
if NAME not in BACKENDS:
    raise BackendError(
        f"`KERAS_BACKEND` must be one of {', '.join(BACKENDS)}. Received: KERAS_BACKEND={NAME}."
    )

_computation: Computation = importlib.import_module(f"{__name__}.{NAME}")
_distribution: Distribution = importlib.import_module(f"{__name__}.{NAME}_devices")

value_and_grad = _computation.value_and_grad
input_grad = _computation.input_grad
get_replica_info = _computation.get_replica_info
all_reduce_mean = _computation.all_reduce_mean
count_metric_replicas = _computation.count_metric_replicas
apply_gradients = _computation.apply_gradients
adapt_step = _computation.adapt_step
make_step_function = _computation.make_step_function
jit = _computation.jit
fori_loop = _computation.fori_loop
with_dynamic_control_flow = _computation.with_dynamic_control_flow
share_trace = _computation.share_trace
fused_batch_norm = _computation.fused_batch_norm
get_random_state = _computation.get_random_state
set_random_state = _computation.set_random_state
uses_xla = _computation.uses_xla
apply_settings = _computation.apply_settings
WARMUP_STEPS = _computation.WARMUP_STEPS
count_step_flops = _computation.count_step_flops

get_peak_device_bytes = _distribution.get_peak_device_bytes
is_cpu = _distribution.is_cpu
get_device_names = _distribution.get_device_names
get_device_memory = _distribution.get_device_memory
get_device_contexts = _distribution.get_device_contexts
fetch_scalars = _distribution.fetch_scalars
prefetch_batches = _distribution.prefetch_batches
to_replicated = _distribution.to_replicated
make_replication_scope = _distribution.make_replication_scope
get_user_replica_count = _distribution.get_user_replica_count
disable_batch_sharding = _distribution.disable_batch_sharding
initialize_distributed = _distribution.initialize_distributed
get_process_info = _distribution.get_process_info
all_gather = _distribution.all_gather
FEEDS_SHARDS = _distribution.FEEDS_SHARDS
PEER_FAILURE_PATTERNS = _distribution.PEER_FAILURE_PATTERNS
count_unused_devices = _distribution.count_unused_devices
launch_processes = _distribution.launch_processes
