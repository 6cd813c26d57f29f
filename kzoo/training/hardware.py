"""Selecting the devices that a recipe trains on, and validating its memory requirements."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path

import keras
import psutil

from kzoo.core import backend, parallel
from kzoo.core.backend.interface import ContextFactory
from kzoo.core.config import ModelConfig
from kzoo.core.errors import ConfigError, KzooError, RunError
from kzoo.core.limits import validate_model_size
from kzoo.core.micro_batches import find_largest_divisor
from kzoo.core.model import Model
from kzoo.core.runtime import runtime_settings
from kzoo.training.config import Train
from kzoo.training.recipe import Recipe

# Weights, gradients, two optimizer moments, the EMA, a checkpoint's copy of four of those, and
# transformed kernels.
_WEIGHT_COPIES = 12
_HOST_WEIGHT_COPIES = 5  # with an accelerator, the host stores the initial weights or a checkpoint
_BATCH_COPIES = 8  # prefetched batches, and their conversion to floats
_LAUNCH_HINT = "Use `kzoo train`, or start the script with `torchrun --nproc-per-node {}`."


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices that each training batch is sharded over."""

    train: Train
    count: int  # over all processes
    scope: ContextFactory  # new models are replicated on the devices in its context

    def build_model(self, recipe: Recipe) -> Model:
        """Builds the replicated model. Raises `ConfigError` if training would exceed memory."""
        self._validate_size(recipe.model)
        with self.scope():
            model = recipe.build()
        self._require_memory(model)
        model.finishes_fit = model.stop_training = False
        model.trains_on_equal_shards = True
        return model

    def fix_micro_batch_size(self, model: Model, stored_size: int | None) -> int | None:
        """Limits `model` to a resumed run's `stored_size`, so that more memory changes no result.

        Returns:
            The size to store: that of the micro-batches into which memory splits a batch, or None.
        """
        if self.train.micro_batch_size:
            return None
        shard_size = self.train.batch_size // self.count
        if stored_size and stored_size < model.piece_size(shard_size):
            model.micro_batch_size = stored_size
        size = model.piece_size(shard_size)
        return size if size < shard_size else None

    def _validate_size(self, config: ModelConfig) -> None:
        """Raises `ConfigError` if the model or a batch exceeds memory, before allocating either."""
        validate_model_size(config, _WEIGHT_COPIES if backend.is_cpu() else _HOST_WEIGHT_COPIES)
        batch_bytes = self.train.batch_size * math.prod(config.image_shape)
        if _BATCH_COPIES * batch_bytes > psutil.virtual_memory().total:
            raise ConfigError(
                f"A batch takes {batch_bytes / 1e9:.1f} GB as 8-bit images, which is too much for "
                f"this machine. Received: train.batch_size={self.train.batch_size}."
            )

    def _require_memory(self, model: Model) -> None:
        """Raises `ConfigError` if a step exceeds a CPU's memory. A GPU raises its own error."""
        micro_batch_size = model.piece_size(self.train.batch_size // self.count)
        weight_bytes = 4 * _WEIGHT_COPIES * model.parameter_count()
        required_bytes = weight_bytes + micro_batch_size * model.bytes_per_example()
        total_bytes = psutil.virtual_memory().total
        if backend.is_cpu() and required_bytes > total_bytes:
            can_split = micro_batch_size > 1 and weight_bytes < total_bytes
            fix = "Set train.micro_batch_size" if can_split else "Use a smaller model"
            raise ConfigError(
                f"A step on a micro-batch of {micro_batch_size} examples needs about "
                f"{required_bytes / 1e9:.0f} GB, and this machine has {total_bytes / 1e9:.0f} GB. "
                f"{fix}, or lower train.batch_size."
            )

    def format_summary(self, model: Model) -> str:
        """Returns one line each on the backend and devices, the model, and the batch."""
        shard_size = self.train.batch_size // self.count
        micro_batch_size = model.piece_size(shard_size)
        batch = str(self.train.batch_size)
        if self.count > 1:
            batch += f", {shard_size} on each device"
        if micro_batch_size < shard_size:
            batch += f", in micro-batches of {micro_batch_size}"
        return (
            f"backend: {backend.NAME}, {self._format_devices()}\n"
            f"model: {type(model).__name__}, {model.parameter_count():,} parameters, "
            f"{self.train.precision}\n"
            f"batch: {batch}"
        )

    def _format_devices(self) -> str:
        names = backend.get_device_names()
        text = f"{self.count} {'device' if self.count == 1 else 'devices'} ({names[0]})"
        process_count = parallel.get_process_info()[1]
        if process_count > 1:
            return f"{text} in {process_count} processes"
        if self.train.devices:
            return text
        if unused_count := backend.count_unused_devices():
            hint = _LAUNCH_HINT.format("gpu")
            return f"{text} of {unused_count + 1}. torch needs a process for each. {hint}"
        if self.count < len(names) and not backend.get_user_replica_count():
            return f"{text} of {len(names)}, the largest count that divides train.batch_size"
        return text


def resolve_device_count(train: Train, available: int) -> int:
    """Returns `train.devices`, or else the batch size's largest divisor up to `available`."""
    count = train.devices or find_largest_divisor(train.batch_size, available)
    if train.batch_size % count:
        raise ConfigError(
            "`train.batch_size` must be divisible by the number of devices. Change it or "
            f"`train.devices`. Received: train.batch_size={train.batch_size}, "
            f"train.devices={count}."
        )
    return count


def _select_devices(train: Train, process_count: int) -> Devices:
    available = process_count * len(backend.get_device_names())
    user_count = backend.get_user_replica_count()
    fixed_count = user_count or (available if process_count > 1 else None)
    if fixed_count:
        if train.devices not in (None, fixed_count):
            raise ConfigError(
                f"`train.devices` must be unset or {fixed_count}, the device count of the launcher "
                f"or distribution in use. Received: train.devices={train.devices}."
            )
        train = train.override({"devices": fixed_count})
    requested = train.devices or 1
    if requested > available:
        hint = f" {_LAUNCH_HINT.format(requested)}" if backend.NAME == "torch" else ""
        raise ConfigError(
            f"`train.devices` must be at most {available}, the number that {backend.NAME} can use "
            f"here. Received: train.devices={requested}.{hint}"
        )
    count = resolve_device_count(train, available)
    return Devices(train, count, backend.make_replication_scope(1 if user_count else count))


@contextlib.contextmanager
def distributed_context(local_devices: int | None = None) -> Iterator[None]:
    """Joins the launcher's process group, if any, and silences all but the main process.

    Each process uses `local_devices` devices, or all for None.
    """
    backend.initialize_distributed()
    with runtime_settings(), parallel.process_group(local_devices), contextlib.ExitStack() as stack:
        if not parallel.is_main_process():
            null_file = stack.enter_context(Path(os.devnull).open("w"))
            stack.enter_context(contextlib.redirect_stdout(null_file))
            stack.enter_context(contextlib.redirect_stderr(null_file))
        try:
            yield
        except KzooError:
            raise
        except Exception as error:
            is_peer_failure = any(text in repr(error) for text in backend.PEER_FAILURE_PATTERNS)
            if parallel.get_process_info()[1] == 1 or not is_peer_failure:
                raise
            raise RunError(
                "Another process of this run has exited or is unreachable. Restart all processes "
                f"to resume from the last checkpoint. {backend.NAME} reported: {str(error)[:200]}"
            ) from None


@contextlib.contextmanager
def use_devices(train: Train) -> Iterator[Devices]:
    """Enters `distributed_context` with the devices that `train` selects, and yields them."""
    backend.initialize_distributed()
    process_count = backend.get_process_info()[1]
    devices = _select_devices(train, process_count)
    with distributed_context(devices.count // process_count), contextlib.ExitStack() as stack:
        distribution = keras.distribution.distribution()
        if distribution is not None:  # each process of a run reads only its shard
            previous = distribution.auto_shard_dataset
            stack.callback(setattr, distribution, "auto_shard_dataset", previous)
            distribution.auto_shard_dataset = False
        yield devices
