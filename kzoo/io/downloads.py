"""Published weights, identified by checksum: downloaded on first use, or read from a local file."""

import dataclasses
import hashlib
from pathlib import Path

import h5py
import numpy as np
import pooch
import safetensors

from kzoo.core.errors import WeightsError
from kzoo.core.paths import get_cache_directory
from kzoo.io.torch_weights import read_state_dict


def compute_file_hash(path: Path, algorithm: str = "sha256") -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest()
    except OSError as error:
        raise WeightsError(f"Cannot read {path}: {error.strerror}.") from None


@dataclasses.dataclass(frozen=True)
class PretrainedWeights:
    """One file of weights."""

    file_name: str  # in the cache. It ends in `.safetensors`, `.pth` or `.h5`
    checksum: str  # the SHA-256, or `ALGORITHM:HASH`
    urls: tuple[str, ...]  # mirrors, tried in order

    def fetch(self, option: str) -> Path:
        """Returns the verified file, downloaded if necessary. Errors suggest passing `option`."""
        directory = get_cache_directory() / "weights"
        for url in self.urls:
            try:
                pooch.retrieve(url, self.checksum, self.file_name, directory, progressbar=True)
                return directory / self.file_name
            except ValueError:
                reason = "the download has the wrong hash"
            except OSError as error:
                reason = error.strerror or f"{type(error).__name__}; is there no network?"
        raise WeightsError(
            f"Could not get {self.urls[0]} ({reason}). Download it elsewhere, and pass the file "
            f"as {option} or save it as {directory / self.file_name}"
        )

    def matches(self, path: Path) -> bool:
        algorithm, _, expected = self.checksum.rpartition(":")
        return compute_file_hash(path, algorithm or "sha256") == expected

    def read(self, path: Path, prefix: str = "") -> dict[str, np.ndarray]:
        """Returns the arrays in `path`, a copy of this file, without executing any code.

        Of a `.safetensors` file, it reads only the arrays whose names begin with `prefix`.
        """
        if self.file_name.endswith(".safetensors"):
            with safetensors.safe_open(path, "numpy") as file:
                names = file.keys()
                return {name: file.get_tensor(name) for name in names if name.startswith(prefix)}
        if self.file_name.endswith(".pth"):
            return read_state_dict(path)
        with h5py.File(path) as layers:  # as Keras 1 and 2 saved weights
            return {
                f"{name}/{index}": layer[key][()]
                for name, layer in layers.items()
                for index, key in enumerate(layer.attrs["weight_names"])
            }
