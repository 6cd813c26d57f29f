"""Resolving user-provided paths and the cache directory."""

import os
from pathlib import Path

import platformdirs

from kzoo.core.errors import ConfigError


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~`. As in a shell, `~name` is unchanged unless `name` is a user."""
    if "\0" in os.fspath(path):
        raise ConfigError(f"A path must not contain a null character. Received: {path!r}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` raises for `~name`)


def get_cache_directory() -> Path:
    """Returns the directory of downloads, statistics and compiled code: `KZOO_CACHE`, if set."""
    return expand_path(os.environ.get("KZOO_CACHE") or platformdirs.user_cache_dir("kzoo"))
