"""The logs of every step of a run."""

import csv
import math
from array import array
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kzoo.io.files import atomic_write, escape_csv_cell, translate_write_errors

_NUMBER_TYPES = float, int, np.number


class History(Mapping[Any, Any]):
    """Logs by step. `history[7]` is a dict of step 7's logs; `history["loss"]` is an array.

    Steps count from 1. In an array, NaN marks a step that did not report that log.
    """

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self._columns = {name: array("f", values.tobytes()) for name, values in columns.items()}

    @property
    def names(self) -> list[str]:
        """The names of the logs."""
        return list(self._columns)

    def __len__(self) -> int:
        return max(map(len, self._columns.values()), default=0)

    def __iter__(self) -> Iterator[int]:
        return iter(range(1, len(self) + 1))

    def __getitem__(self, key: int | str) -> Any:
        if isinstance(key, str):
            return np.array(self._columns[key], "float32")
        if not 1 <= key <= len(self):
            raise KeyError(key)
        row = {name: values[key - 1] for name, values in self._columns.items()}
        return {name: value for name, value in row.items() if not math.isnan(value)}

    def __repr__(self) -> str:
        return f"<History of {len(self)} steps: {', '.join(self.names)}>"

    def record_logs(self, step: int, logs: Mapping[str, Any]) -> None:
        """Adds the numbers in `logs` to `step`, which must be the newest step or the next."""
        if step > len(self):
            for values in self._columns.values():
                values.append(math.nan)
        for name, value in logs.items():
            if isinstance(value, _NUMBER_TYPES):
                if name not in self._columns:
                    self._columns[name] = array("f", [math.nan]) * step
                self._columns[name][step - 1] = float(value)

    def compute_means(self, after_step: int, last_step: int | None = None) -> dict[str, float]:
        """Returns the mean of each log over the steps after `after_step`, up to `last_step`."""
        steps = slice(after_step, last_step)
        windows = {name: np.array(x[steps], float) for name, x in self._columns.items()}
        windows = {name: x[~np.isnan(x)] for name, x in windows.items()}
        return {name: float(x.mean()) for name, x in windows.items() if len(x)}

    def get_latest(self, names: Collection[str]) -> dict[str, float]:
        """Returns the most recent value of each of `names` that has been logged."""
        columns = {name: self[name] for name in self.names if name in names}
        logged = {name: values[~np.isnan(values)] for name, values in columns.items()}
        return {name: float(values[-1]) for name, values in logged.items() if len(values)}

    def get_columns(self, after_step: int = 0) -> dict[str, np.ndarray]:
        """Returns a float32 array for each log, as a checkpoint stores them."""
        return {name: np.array(x[after_step:], "float32") for name, x in self._columns.items()}


class MetricsFile:
    """A CSV copy of `history`. The checkpoints store the history itself."""

    def __init__(self, path: Path, history: History) -> None:
        self.path, self.history = path, history
        self._names: list[str] | None = None
        self._row_count = self._file_size = 0

    def update(self) -> None:
        """Appends the new steps. Rewrites the file after new columns or an external edit."""
        names = self.history.names
        with translate_write_errors(self.path):
            is_unedited = self.path.exists() and self._file_size == self.path.stat().st_size
            if is_unedited and self._names == names:
                self._append_rows(self.path)
                return
        self._names, self._row_count = None, 0
        with atomic_write(self.path) as temporary_path:
            with temporary_path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerow(["step", *map(escape_csv_cell, names)])
            self._append_rows(temporary_path)
        self._names = names

    def _append_rows(self, path: Path) -> None:
        with path.open("a", newline="", encoding="utf-8") as file:
            rows = zip(*self.history.get_columns(self._row_count).values(), strict=True)
            csv.writer(file).writerows(
                [step, *("" if math.isnan(x) else f"{x:.7g}" for x in map(float, row))]
                for step, row in enumerate(rows, self._row_count + 1)
            )
        self._row_count, self._file_size = len(self.history), path.stat().st_size
