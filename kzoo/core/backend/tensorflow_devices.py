"""Devices and processes on tensorflow, via `tf.distribute`.

`keras.distribution.DataParallel` uses only one device on this backend.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from kzoo.core.backend.interface import ContextFactory, Tensor

FEEDS_SHARDS = False
PEER_FAILURE_PATTERNS = ["UnavailableError", "Collective ops is aborted", "Socket closed"]

_cluster_strategy: Any = None


def initialize_distributed() -> None:
    """Creates the strategy that `TF_CONFIG` specifies. This must precede any other operation."""
    cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    if tf.distribute.has_strategy():
        register_strategy(tf.distribute.get_strategy())
    elif _cluster_strategy is None and sum(map(len, cluster.values())) > 1:
        register_strategy(tf.distribute.MultiWorkerMirroredStrategy())


def register_strategy(strategy: Any) -> None:
    """Records `strategy` as the process group, if it has several workers."""
    global _cluster_strategy
    if getattr(strategy.extended, "_num_workers", 1) > 1:
        _cluster_strategy = strategy


def get_process_info() -> tuple[int, int]:
    if _cluster_strategy is None:
        return 0, 1
    return _cluster_strategy.extended._id_in_cluster, _cluster_strategy.extended._num_workers


def all_gather(x: np.ndarray) -> np.ndarray:
    strategy = _cluster_strategy
    copies = strategy.experimental_distribute_values_from_function(lambda _: tf.constant(x[None]))
    return strategy.gather(copies, axis=0).numpy()[:: len(strategy.extended.worker_devices)]


def is_cpu() -> bool:
    return not tf.config.list_physical_devices("GPU") or not tf.config.list_logical_devices("GPU")


def _list_devices() -> list[str]:
    if _cluster_strategy is not None:
        return list(_cluster_strategy.extended.worker_devices)
    return [device.name for device in tf.config.list_logical_devices("CPU" if is_cpu() else "GPU")]


def get_device_names() -> list[str]:
    return [tf.DeviceSpec.from_string(name).device_type.lower() for name in _list_devices()]


def get_device_memory() -> int | None:
    return None  # tensorflow has no public function for it


def get_peak_device_bytes() -> int | None:
    return None if is_cpu() else tf.config.experimental.get_memory_info("GPU:0")["peak"]


def get_device_contexts() -> list[ContextFactory]:
    return [functools.partial(tf.device, name) for name in _list_devices()]


def fetch_scalars(xs: list[Tensor]) -> list[float]:
    return tf.stack([tf.cast(x, tf.float32) for x in xs]).numpy().tolist()


def prefetch_batches(batches: Iterator[Any]) -> Iterator[Any]:
    return batches  # Keras reads them through a prefetching `tf.data` pipeline


def to_replicated(x: Tensor) -> Tensor:
    return x


def get_user_replica_count() -> int | None:
    if not tf.distribute.has_strategy():
        return None
    return tf.distribute.get_strategy().num_replicas_in_sync


@functools.cache  # a second strategy would reuse the first one's collective keys
def make_replication_scope(count: int) -> ContextFactory:
    if count == 1:
        return contextlib.nullcontext
    return (_cluster_strategy or tf.distribute.MirroredStrategy(_list_devices()[:count])).scope


def disable_batch_sharding() -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def count_unused_devices() -> int:
    return 0


def launch_processes(count: int, arguments: list[str]) -> int | None:
    return None
