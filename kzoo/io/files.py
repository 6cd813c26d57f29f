"""Atomic file writes: a killed process or a full disk leaves the previous file intact."""

import contextlib
import os
import secrets
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from kzoo.core.errors import DataError, RunError

TEMPORARY_PREFIX = ".unfinished-"
"""The name prefix of a file while it is being written."""

ARCHIVE_ERRORS = OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error
"""The exceptions that reading a missing or corrupt `.npy`, `.npz` or zip file raises."""


@contextlib.contextmanager
def translate_read_errors(path: object, format_name: str) -> Iterator[None]:
    """Turns `ARCHIVE_ERRORS` into a `DataError` that names `path` and its expected format."""
    try:
        yield
    except ARCHIVE_ERRORS as error:
        raise DataError(f"Cannot read {path} as {format_name}: {error}") from None


@contextlib.contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Turns a failure of the file system into a `RunError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise RunError(f"Could not write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, then syncs it and renames it to `path`."""
    temporary_path = path.parent / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}{path.suffix}"
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Deletes the temporary files that a killed `atomic_write` left in `directory`."""
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        path.unlink(missing_ok=True)


def validate_output_path(path: Path, overwrite: bool, *suffixes: str) -> None:
    """Raises `RunError` if `path` has none of `suffixes`, or exists without `overwrite`."""
    if path.suffix not in suffixes:
        raise RunError(f"Cannot write {path}: the name must end in {' or '.join(suffixes)}.")
    if path.exists() and not overwrite:
        raise RunError(f"{path} already exists. Choose another name, or ask to overwrite it.")


def escape_csv_cell(text: str) -> str:
    """Escapes `text` so that a spreadsheet does not evaluate it as a formula."""
    text = text.encode(errors="backslashreplace").decode()  # a file's name need not be Unicode
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text
