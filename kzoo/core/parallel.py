"""Distributing work outside the training step over devices and processes.

Inside `process_group`, all processes run the same code, and only the main process writes and logs.
"""

import contextlib
import contextvars
import functools
import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from kzoo.core import backend
from kzoo.core.backend.interface import ContextFactory
from kzoo.core.errors import KzooError
from kzoo.core.micro_batches import make_padded_batches

_MAX_GATHER_WORDS = 2**22  # int32 values per collective


class _Group(NamedTuple):
    local_device_count: int | None = None  # None for all local devices
    spans_processes: bool = False


_LOCAL_GROUP = _Group()
_group = contextvars.ContextVar("group", default=_LOCAL_GROUP)


@contextlib.contextmanager
def process_group(local_devices: int | None = None) -> Iterator[None]:
    """Distributes work over all processes, using `local_devices` devices in each (None: all)."""
    with _group.set(_Group(local_devices, spans_processes=True)):
        yield


def get_process_info() -> tuple[int, int]:
    """Returns this process's index and the process count; `(0, 1)` outside `process_group`."""
    return backend.get_process_info() if _group.get().spans_processes else (0, 1)


def is_main_process() -> bool:
    return get_process_info()[0] == 0


def get_local_batch_slice(batch_size: int) -> slice:
    """Returns the slice of a global training batch that this process must read."""
    index, count = get_process_info() if backend.FEEDS_SHARDS else (0, 1)
    return slice(index * batch_size // count, (index + 1) * batch_size // count)


def all_reduce_max(value: int) -> int:
    """Returns the maximum of `value` over all processes."""
    if get_process_info()[1] == 1:
        return value
    return int(backend.all_gather(np.array([value], "int32")).max())


def all_gather_object[Item](value: Item) -> list[Item]:
    """Returns the picklable `value` of every process, in process order."""
    if get_process_info()[1] == 1:
        return [value]
    serialized = pickle.dumps(value)
    # Pad to a power of two, since each distinct size is compiled separately.
    word_count = 2 ** math.ceil(math.log2(all_reduce_max(len(serialized) // 4 + 1)))
    words = np.frombuffer(serialized.ljust(4 * word_count, b"\0"), "int32")
    chunks = np.split(words, max(word_count // _MAX_GATHER_WORDS, 1))
    gathered = np.hstack([backend.all_gather(chunk) for chunk in chunks])
    return [pickle.loads(row.tobytes()) for row in gathered]


def run_on_all_processes[Result](function: Callable[[], Result]) -> list[Result]:
    """Returns each process's result of `function`. A `KzooError` in any is raised in all."""
    if get_process_info()[1] == 1:
        return [function()]
    outcome: Any
    try:
        outcome = function()
    except KzooError as error:
        outcome = error
    outcomes = all_gather_object(outcome)
    for outcome in outcomes:
        if isinstance(outcome, KzooError):
            raise outcome
    return outcomes


def run_on_main_process(function: Callable[[], Any]) -> Any:
    """Calls `function` in the main process, and broadcasts its result or its `KzooError`."""
    return run_on_all_processes(lambda: function() if is_main_process() else None)[0]


def _get_device_contexts() -> list[ContextFactory]:
    return backend.get_device_contexts()[: _group.get().local_device_count]


def split_across_devices(count: int, limit: int) -> list[np.ndarray]:
    """Returns padded batches of `count` indices, of at most `limit`, enough for every device."""
    device_count = get_process_info()[1] * len(_get_device_contexts())
    return make_padded_batches(count, min(limit, math.ceil(count / device_count)))


def spread[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], threads: bool = True
) -> Iterator[Result]:
    """Maps `work` over `items` in order, running each item on one of the devices.

    Args:
        threads: Whether `work` may run on several threads, one per local device.
    """
    process_index, process_count = get_process_info()
    contexts = _get_device_contexts() if threads else _get_device_contexts()[:1]
    local_count = len(contexts)
    if process_count * local_count == 1:
        yield from map(work, items)
        return

    def run_on_device(device_context: ContextFactory, item: Item) -> Result:
        # A nested `spread` stays on this device.
        with _group.set(_Group(local_device_count=1)), device_context():
            return work(item)

    with ThreadPoolExecutor(local_count) as pool:

        def run_local_items(chunk: tuple[Item, ...]) -> list[Result]:
            local_items = chunk[process_index * local_count :][:local_count]
            map_items = pool.map if local_count > 1 else map
            return list(map_items(run_on_device, contexts, local_items))

        for chunk in itertools.batched(items, process_count * local_count, strict=False):
            results = run_on_all_processes(functools.partial(run_local_items, chunk))
            yield from itertools.chain.from_iterable(results)
