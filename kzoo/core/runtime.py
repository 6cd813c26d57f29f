"""Process-wide settings that apply while kzoo computes, instead of from the time of import.

The backend's settings (jax's compilation cache, warning and log filters) are restored afterwards.
There are two exceptions:

- glibc's allocator keeps its settings after the first use. It cannot report the previous values,
  and any `mallopt` call permanently disables its adaptive thresholds.
- jax reads its dispatch mode once, at its first computation, which may precede kzoo's.
  `kzoo.core.backend.jax` therefore sets the mode when it is imported.
"""

import contextlib
import ctypes
import functools
import os
import platform
import threading
from collections.abc import Iterator

from kzoo.core import backend

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h
_MAX_RETAINED_BYTES = 2**31 - 1

_lock = threading.Lock()
_active_count = 0  # contexts that are open, over all threads
_backend_settings = contextlib.ExitStack()


@contextlib.contextmanager
def runtime_settings(retain_memory: bool = False) -> Iterator[None]:
    """Applies kzoo's process-wide settings. Reentrant, thread-safe and usable as a decorator.

    Args:
        retain_memory: Whether, on a CPU, the heap retains any amount of freed memory instead of
            2 GiB. All free memory is then returned to the operating system on exit.
    """
    global _active_count
    with _lock:
        glibc = _configure_allocator()
        if not _active_count:
            _backend_settings.enter_context(backend.apply_settings())
        _active_count += 1
    try:
        if glibc and retain_memory and backend.is_cpu():
            with _disable_heap_trimming(glibc):
                yield
        else:
            yield
    finally:
        with _lock:
            _active_count -= 1
            if not _active_count:
                _backend_settings.close()


@functools.cache
def _configure_allocator() -> ctypes.CDLL | None:
    """Makes glibc reuse freed blocks. Returns the library, or None if it is left unchanged.

    By default glibc unmaps each large block when it is freed, so every step page-faults its working
    memory again, which takes up to half of a CPU step. Only the main thread's arena is affected:
    sharing that arena with other threads would cost XLA more in locks than it saves.
    """
    is_tuned_by_user = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    allocates_on_main_thread = backend.NAME != "tensorflow"
    if is_tuned_by_user or not allocates_on_main_thread or platform.libc_ver()[0] != "glibc":
        return None
    glibc = ctypes.CDLL(None)
    glibc.mallopt(_M_MMAP_MAX, 0)
    glibc.mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)
    return glibc


@contextlib.contextmanager
def _disable_heap_trimming(glibc: ctypes.CDLL) -> Iterator[None]:
    glibc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        glibc.mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)
        glibc.malloc_trim(0)
