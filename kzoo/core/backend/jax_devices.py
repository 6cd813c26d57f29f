"""Devices and processes on jax. Weights are replicated by `keras.distribution.DataParallel`."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils

from kzoo.core.backend.interface import ContextFactory, Tensor

FEEDS_SHARDS = True
PEER_FAILURE_PATTERNS = ["Gloo", "NCCL", "coordination service", "UNAVAILABLE"]

_SETTING_NAMES = "JOB_ADDRESSES", "NUM_PROCESSES", "PROCESS_ID"
_HEARTBEAT_TIMEOUT_SECONDS = 30  # after this, the other processes treat a silent one as dead


def initialize_distributed() -> None:
    settings = {name: os.environ.get(f"KERAS_DISTRIBUTION_{name}") for name in _SETTING_NAMES}
    if jax.distributed.is_initialized():
        return
    if all(settings.values()):
        addresses, count, index = map(str, settings.values())
        coordinator = addresses.split(",")[0]
        is_loopback = coordinator.startswith(("127.", "localhost"))
        jax.distributed.initialize(
            coordinator,
            int(count),
            int(index),
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if is_loopback else None,
        )
    elif os.environ.get("JAX_COORDINATOR_ADDRESS"):  # Slurm or MPI provides the other settings
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS)


def get_process_info() -> tuple[int, int]:
    return jax.process_index(), jax.process_count()


def all_gather(x: np.ndarray) -> np.ndarray:
    return np.asarray(multihost_utils.process_allgather(x))


def is_cpu() -> bool:
    return bool(jax.default_backend() == "cpu")


def get_device_names() -> list[str]:
    return [device.device_kind for device in jax.local_devices()]


def get_device_memory() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def get_peak_device_bytes() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def get_device_contexts() -> list[ContextFactory]:
    return [functools.partial(jax.default_device, device) for device in jax.local_devices()]


def to_current_device(x: Tensor) -> Tensor:
    """Returns the default device's copy of `x`, so that a function of it runs on that device."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return x
    device = jax.config.jax_default_device or jax.local_devices()[0]
    if not x.is_fully_addressable:  # `addressable_shards` fails on some of these arrays
        x = x.addressable_data(0)
    elif x.is_fully_replicated:
        x = {shard.device: shard.data for shard in x.addressable_shards}.get(device, x)
    return jax.device_put(x, device)


def fetch_scalars(xs: list[Tensor]) -> list[float]:
    # `device_get` overlaps transfers, but on a CPU it is much slower than viewing the buffer.
    return [np.asarray(x).item() for x in (xs if is_cpu() else jax.device_get(xs))]


def prefetch_batches(batches: Iterator[Any]) -> Iterator[Any]:
    return batches  # Keras transfers one batch ahead


def to_replicated(x: Tensor) -> Tensor:
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    is_local = is_concrete and x.is_fully_addressable and jax.process_count() > 1
    return np.asarray(x) if is_local else x


def get_user_replica_count() -> int | None:
    distribution = keras.distribution.distribution()
    return None if distribution is None else distribution.num_model_replicas


def make_replication_scope(count: int) -> ContextFactory:
    if count == 1:
        return contextlib.nullcontext
    devices = sorted(jax.devices(), key=lambda device: device.process_index)[:count]
    return keras.distribution.DataParallel(devices=devices, auto_shard_dataset=False).scope


@contextlib.contextmanager
def disable_batch_sharding() -> Iterator[None]:
    """Unsets the distribution: Keras rejects a batch that the device count does not divide."""
    distribution = keras.distribution.distribution()
    is_data_parallel = isinstance(distribution, keras.distribution.DataParallel)
    if not is_data_parallel or (distribution.auto_shard_dataset and jax.process_count() > 1):
        yield
        return
    keras.distribution.set_distribution(None)
    try:
        yield
    finally:
        keras.distribution.set_distribution(distribution)


def count_unused_devices() -> int:
    return 0


def launch_processes(count: int, arguments: list[str]) -> int | None:
    return None
