"""TensorBoard events, with the `tensorboard` extra."""

import time
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from kzoo.io.files import translate_write_errors

if _HAS_TENSORBOARD := bool(find_spec("tensorboardX")):
    from tensorboardX import summary
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog


class EventWriter:
    """Writes events for a run that has completed `step` steps.

    Writes are synchronous: tensorboardX's `SummaryWriter` hangs if its thread fails on a full disk.
    """

    def __init__(self, directory: Path, step: int) -> None:
        self.directory = directory.absolute()
        with translate_write_errors(directory):
            directory.mkdir(exist_ok=True)
            self._file = EventsWriter(str(self.directory / "events"), f".{step}")

    def purge_after(self, step: int) -> None:
        """Makes TensorBoard discard the events after `step`, which a killed run may have logged."""
        self._write_event(step + 1, session_log=SessionLog(status=SessionLog.START))

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [summary.scalar(name, x).value[0] for name, x in values.items()]
        self._write_event(step, summary=summary.Summary(value=scalars))

    def write_image(self, step: int, name: str, image: np.ndarray) -> None:
        self._write_event(step, summary=summary.image(name, image, dataformats="HWC"))

    def _write_event(self, step: int, **fields: Any) -> None:
        with translate_write_errors(self.directory):
            self._file.write_event(Event(wall_time=time.time(), step=step, **fields))
            self._file.flush()

    def close(self) -> None:
        with translate_write_errors(self.directory):
            self._file.close()


def open_event_writer(directory: Path, step: int) -> EventWriter | None:
    """Returns a writer for `directory/tensorboard`, or None without the `tensorboard` extra."""
    return EventWriter(directory / "tensorboard", step) if _HAS_TENSORBOARD else None
