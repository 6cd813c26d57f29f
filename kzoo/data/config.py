"""The `data` section of a recipe."""

import os
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PlainValidator

from kzoo.core.config import Config, Fraction
from kzoo.core.paths import expand_path
from kzoo.data.arrays import Arrays
from kzoo.data.source_parser import PathSource, parse_source


def _validate_source(value: Any) -> str | Arrays:
    if isinstance(value, os.PathLike):
        return str(expand_path(value).absolute())
    if isinstance(value, Arrays) or (isinstance(value, str) and value.strip()):
        return value
    arrays = value if isinstance(value, tuple) and len(value) == 2 else (value,)
    if not (hasattr(arrays[0], "__array__") and np.ndim(arrays[0]) and np.ndim(arrays[-1])):
        raise ValueError("it should be a name, a path, an array, or a pair (images, labels)")
    return Arrays(*map(np.asarray, arrays))


class Data(Config):
    """The source of a run's images, which are converted to the model's size and channels."""

    source: Annotated[str | Arrays, PlainValidator(_validate_source)]
    """A directory, a `.npy` or `.npz` file, arrays, `tfds:NAME`, or a name such as `cifar10`."""
    held_out_share: Fraction = 0.05
    """The fraction of examples held out from training, if `source` has no `test` or `val` split."""
    skip_damaged: bool = False
    """Whether to skip corrupt files. By default a file that cannot be decoded stops the run."""
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    """The bit depth of the data in 16-bit files and arrays. None infers it from their maximum."""

    @property
    def path(self) -> Path | None:
        """The absolute path of `source`, or None if `source` is a name or arrays."""
        source = parse_source(self.source)
        return source.path if isinstance(source, PathSource) else None
