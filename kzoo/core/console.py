"""The default handler of the `kzoo` logger."""

import contextlib
import logging
import sys

from tqdm.auto import tqdm


class ConsoleHandler(logging.Handler):
    """Writes above any progress bar: warnings to stderr, and other records to stdout."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        message = self.format(record).encode(encoding, "backslashreplace").decode(encoding)
        with contextlib.suppress(OSError):  # a closed pipe must not end a run
            tqdm.write(message, stream)
            stream.flush()


def configure_logger() -> None:
    """Shows kzoo's messages on the console, unless the program has configured the logger."""
    logger = logging.getLogger("kzoo")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(ConsoleHandler())
        logger.propagate = False
