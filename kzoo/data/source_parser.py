"""Parses a source, such as `cifar10`, `tfds:NAME` or a path, into a typed description."""

import dataclasses
import os
from pathlib import Path
from typing import Literal

from kzoo.core.errors import DataError
from kzoo.core.paths import expand_path
from kzoo.data.arrays import ARRAYS_PREFIX, Arrays

KERAS_NAMES = ("cifar10", "cifar100", "mnist", "fashion_mnist")
BUILTIN_NAMES = (*KERAS_NAMES, "digits", "photos", "cubes")
BUILTIN_PREFIX = "builtin:"

type SplitName = Literal["train", "test"]


@dataclasses.dataclass(frozen=True)
class BuiltinSource:
    """The built-in data set `name`, one of `BUILTIN_NAMES`."""

    text: str  # as written, without the suffix that selects `split`
    name: str
    options: str | None = None  # the text after `cubes:`, such as `parts=7,views=6`
    split: SplitName | None = None


@dataclasses.dataclass(frozen=True)
class PathSource:
    """A directory or a file, which may not exist."""

    text: str  # as written, without the suffix that selects `split`
    path: Path  # absolute, with symbolic links resolved
    split: SplitName | None = None


@dataclasses.dataclass(frozen=True)
class TfdsSource:
    """The TensorFlow data set `name`, written `tfds:NAME`."""

    name: str


@dataclasses.dataclass(frozen=True)
class InlineSource:
    """Arrays passed in Python. `arrays` is None for their placeholder in a saved recipe."""

    arrays: Arrays | None


type Source = BuiltinSource | PathSource | TfdsSource | InlineSource


def parse_source(source: str | os.PathLike[str] | Arrays, *, allow_split: bool = False) -> Source:
    """Classifies `source` without reading it. An `os.PathLike` is always a path.

    With `allow_split`, a `:train` or `:test` suffix selects a split. An existing directory whose
    name has that suffix takes precedence, except over a built-in name.
    """
    if isinstance(source, Arrays):
        return InlineSource(source)
    text = str(source)
    split: SplitName | None = None
    if allow_split and text.endswith((":train", ":test")):
        split = "test" if text.endswith(":test") else "train"
        text = text.removesuffix(f":{split}")
    if isinstance(source, str):
        if (name := text.removeprefix(BUILTIN_PREFIX)) in BUILTIN_NAMES:
            return BuiltinSource(text, name, None, split)
        if text.startswith("cubes:"):
            return BuiltinSource(text, "cubes", text.removeprefix("cubes:"), split)
        if source.startswith("tfds:"):
            return TfdsSource(source.removeprefix("tfds:").strip())
        if source.startswith(ARRAYS_PREFIX):
            return InlineSource(None)
    if split and expand_path(source).is_dir():
        text, split = str(source), None
    return PathSource(text, expand_path(text).resolve(), split)


def get_builtin_name(source: object) -> str | None:
    """Returns the name of the built-in data set that `source` names without options, if any."""
    parsed = parse_source(source) if isinstance(source, str) else None
    return parsed.name if isinstance(parsed, BuiltinSource) and parsed.options is None else None


def validate_unambiguous(source: object) -> None:
    """Raises `DataError` if `source` names both a built-in data set and a local directory."""
    name = get_builtin_name(source)
    if name and name == source and Path(name).is_dir() and not Path(name, "run.json").exists():
        raise DataError(
            f"The source {name!r} is ambiguous: it names a built-in data set and a directory here. "
            f"Write ./{name} for the directory, or {BUILTIN_PREFIX}{name} for the built-in set."
        )
