"""Benchmarking a recipe's training step."""

import dataclasses
import itertools
import logging
import statistics
import sys
import time
from typing import Any

import keras
import numpy as np
import psutil

from kzoo.core import backend, parallel
from kzoo.core.log_queue import LogQueue, allow_delay
from kzoo.core.model import Model
from kzoo.training import hardware
from kzoo.training.recipe import Recipe
from kzoo.training.stages import plan_remaining_stages

logger = logging.getLogger(__name__)

_BUDGET_SECONDS = 10  # for all stages, without compilation


@dataclasses.dataclass(frozen=True)
class Timing:
    """The time and memory of a recipe's training step on this machine."""

    seconds: float  # the median after the warm-up, averaged over stages by step count
    first_call_seconds: float  # the warm-up steps, with compilation, summed over stages
    peak_mb: float  # the process's peak memory on the host
    device_peak_mb: float | None  # None on a CPU
    flops_per_second: float | None  # of matrix products and convolutions, over all devices


def time_steps(recipe: Recipe) -> Timing:
    """Times each stage on random data, for at least one step after the warm-up."""
    seconds = first_seconds = flops = 0.0
    peak_bytes = None
    with hardware.use_devices(recipe.train) as devices:
        stages = plan_remaining_stages(recipe)
        for stage in stages:
            model = devices.build_model(stage.recipe)
            if stage is stages[0]:
                logger.warning(devices.format_summary(model))
            rows = parallel.get_local_batch_slice(recipe.train.batch_size)
            batch = _make_batch(model, rows.stop - rows.start)
            first_time, *times = measure_step_times(model, batch, 1, _BUDGET_SECONDS / len(stages))
            fraction = stage.recipe.train.steps / recipe.train.steps
            seconds += statistics.median(times) * fraction
            first_seconds += first_time
            peak_bytes = backend.get_peak_device_bytes()
            shard_count = recipe.train.batch_size // (rows.stop - rows.start)
            flops += (backend.count_step_flops(model, batch) or 0) * shard_count * fraction
    device_mb = peak_bytes / 1e6 if peak_bytes else None
    return Timing(seconds, first_seconds, get_peak_memory_mb(), device_mb, flops / seconds or None)


def _make_batch(model: Model, size: int) -> tuple[Any, ...]:
    """Returns the config's random batch, adding class labels as a labeled data set would."""
    batch = model.config.random_batch(size)
    if len(batch) > 1 or model.config.takes_photos:  # random crops never have labels
        return batch
    return *batch, np.arange(size, dtype="int32") % max(model.config.class_count, 1)


def measure_step_times(
    model: Model, batch: Any, min_steps: int, budget_seconds: float
) -> list[float]:
    """Returns the seconds of the warm-up in a `fit` on `batch`, and then those of each step.

    Steps whose logs are fetched together get equal times.
    """
    times: list[float] = []
    warmup_steps, start = backend.WARMUP_STEPS, time.perf_counter()
    queue = LogQueue(needs_fetch=lambda: len(times) < warmup_steps)

    @allow_delay
    def record_times(batch: int, logs: object) -> None:
        nonlocal start
        if queue.pending:
            return
        count, now = batch + 1 - len(times), time.perf_counter()
        times.extend([(now - start) / count] * count)
        start, timed = now, times[warmup_steps:]
        is_finished = len(timed) >= min_steps and sum(timed) > budget_seconds
        model.stop_training = bool(parallel.all_reduce_max(is_finished))

    model.finishes_fit = False
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=record_times), queue]
    batches = itertools.repeat(batch)
    model.fit(batches, steps_per_epoch=200, shuffle=False, verbose=0, callbacks=callbacks)
    return [sum(times[:warmup_steps]), *times[warmup_steps:]]


def get_peak_memory_mb() -> float:
    """Returns the peak resident memory of this process, in MB."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
