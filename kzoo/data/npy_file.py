"""Reading the rows of a `.npy` file that may be larger than memory."""

import copy
import os
import threading
import weakref
from pathlib import Path
from typing import Any, Self

import numpy as np

from kzoo.core.errors import DataError


class NpyFile:
    """A read-only, C-ordered array that is indexed along its first axis.

    It uses `read`, since a memory map kills the process with SIGBUS once its file is truncated.
    Of the memory map `header`, only the metadata is used.
    """

    def __init__(self, path: Path, header: np.memmap) -> None:
        self.shape, self.ndim, self.dtype = header.shape, header.ndim, header.dtype
        self.size, self.nbytes = header.size, header.nbytes
        self._path, self._offset, self._lock = path, header.offset, threading.Lock()
        self._file = path.open("rb")
        self._version = self._get_version()
        weakref.finalize(self._lock, self._file.close)  # reshaped views share the lock

    def _get_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: int) -> Self:
        view = copy.copy(self)
        view.shape, view.ndim = np.broadcast_to(0, self.size).reshape(shape).shape, len(shape)
        return view

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        indices = np.array(range(len(self))[key] if isinstance(key, slice) else key, int)
        if ((indices < 0) | (indices >= len(self))).any():
            raise IndexError(f"Indices must be from 0 to {len(self) - 1}. Received: {key}.")
        rows = np.empty((*indices.shape, *self.shape[1:]), self.dtype)
        if rows.size:
            self._read_rows(indices.ravel(), rows.reshape(indices.size, -1).view("uint8"))
        return rows

    def _read_rows(self, indices: np.ndarray, buffer: np.ndarray) -> None:
        starts = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1)]  # of runs of consecutive rows
        try:
            with self._lock:
                for start, stop in zip(starts, [*starts[1:], len(indices)], strict=True):
                    self._file.seek(self._offset + int(indices[start]) * buffer.shape[1])
                    self._file.readinto(buffer[start:stop].data)
            if self._get_version() != self._version:
                raise DataError(f"{self._path} was modified while it was being read. Retry.")
        except OSError as error:
            raise DataError(f"Cannot read {self._path}: {error.strerror}.") from None
