"""Devices and processes on torch, where `torchrun` starts one process per device."""

import atexit
import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import keras
import loky
import numpy as np
import torch

from kzoo.core.backend.interface import ContextFactory, Tensor
from kzoo.core.processes import terminate_with_parent

FEEDS_SHARDS = True
PEER_FAILURE_PATTERNS = ["gloo", "NCCL", "DistBackendError", "DistNetworkError"]

_LAUNCHER_PID_VARIABLE = "KZOO_LAUNCHER_PID"


def _is_initialized() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def initialize_distributed() -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not _is_initialized():
        if "TORCHELASTIC_RUN_ID" in os.environ:  # a killed `torchrun` cannot stop its workers
            terminate_with_parent(int(os.environ.get(_LAUNCHER_PID_VARIABLE, os.getppid())))
        keras.distribution.initialize()
        atexit.register(torch.distributed.destroy_process_group)


def get_process_info() -> tuple[int, int]:
    if not _is_initialized():
        return 0, 1
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def all_gather(x: np.ndarray) -> np.ndarray:
    local_tensor = keras.ops.array(x)
    gathered = [torch.empty_like(local_tensor) for _ in range(get_process_info()[1])]
    torch.distributed.all_gather(gathered, local_tensor)
    return torch.stack(gathered).cpu().numpy()


def is_cpu() -> bool:
    return bool(keras.ops.zeros(()).device.type == "cpu")


def get_device_names() -> list[str]:
    return [keras.ops.zeros(()).device.type]


def get_device_memory() -> int | None:
    device = keras.ops.zeros(()).device
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def get_peak_device_bytes() -> int | None:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None


def get_device_contexts() -> list[ContextFactory]:
    return [contextlib.nullcontext]


def fetch_scalars(xs: list[Tensor]) -> list[float]:
    return torch.stack([x.float() for x in xs]).tolist()


def prefetch_batches(batches: Iterator[Any]) -> Iterator[Any]:
    # Keras' blocking copy would wait for all queued steps. Only CUDA stages the source on return.
    device = keras.ops.zeros(()).device

    def transfer_array(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        with keras.device("cpu"):
            x = keras.ops.convert_to_tensor(x)
        return x.to(device, non_blocking=device.type in ("cpu", "cuda"))

    return (keras.tree.map_structure(transfer_array, batch) for batch in batches)


def to_replicated(x: Tensor) -> Tensor:
    return x


def get_user_replica_count() -> int | None:
    return None  # every process is a replica, with or without a distribution


def make_replication_scope(count: int) -> ContextFactory:
    return contextlib.nullcontext


def disable_batch_sharding() -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def count_unused_devices() -> int:
    return 0 if "WORLD_SIZE" in os.environ else max(torch.cuda.device_count() - 1, 0)


def launch_processes(count: int, arguments: list[str]) -> int | None:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import SignalException, errors

    if count == 1 or "WORLD_SIZE" in os.environ:
        return None
    os.environ.setdefault("OMP_NUM_THREADS", str(max(loky.cpu_count() // count, 1)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ[_LAUNCHER_PID_VARIABLE] = str(os.getpid())
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)  # workers report their errors
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    try:
        run.main([*rendezvous, f"--nproc-per-node={count}", "--module", *arguments])
    except SignalException as error:
        return 128 + int(error.sigval)
    except errors.ChildFailedError as error:
        return int(error.get_first_failure()[1].exitcode)
    return 0
