"""Reading the weights that `torch.save` wrote, without torch and without running their pickle."""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from kzoo.core.errors import WeightsError

_DTYPES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


class _Unpickler(pickle.Unpickler):
    """Loads only ordered dicts, and tensors as `(storage key, offset, shape, strides)`."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}  # of each storage read so far, by key

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda key, offset, shape, strides, *_: (key, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _DTYPES:
                return _DTYPES[name]
        raise pickle.UnpicklingError(f"it references {module}.{name}, which is not plain weights")

    def persistent_load(self, storage: Any) -> str:
        _, dtype, key, *_ = storage
        self.dtypes[key] = np.dtype(dtype)
        return str(key)


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors of a state dict by name, from the zip container or the older one."""
    arrays = {}
    try:
        with path.open("rb") as file:
            tensors, storages = _read_zip(file) if file.peek()[:2] == b"PK" else _read_stream(file)
        for name, (key, offset, shape, strides) in tensors.items():
            values = storages[key]
            offset, *strides = (values.itemsize * count for count in (offset, *strides))
            arrays[name] = np.ndarray(shape, values.dtype, values, offset, strides)  # checks bounds
    except Exception as error:  # a corrupt pickle fails in many ways
        raise WeightsError(f"Cannot read {path} as torch weights: {error}") from None
    return arrays


def _read_zip(file: IO[bytes]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        unpickler = _Unpickler(archive.open(f"{root}/data.pkl"))
        tensors, storages = unpickler.load(), {}
        for key, dtype in unpickler.dtypes.items():
            storages[key] = np.frombuffer(archive.read(f"{root}/data/{key}"), dtype)
    return tensors, storages


def _read_stream(file: IO[bytes]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Reads the legacy format: three header pickles, the tensors, storage keys and storages."""
    for _ in range(3):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    tensors, storages = unpickler.load(), {}
    for key in _Unpickler(file).load():
        count, dtype = int.from_bytes(file.read(8), "little"), unpickler.dtypes[key]
        storages[key] = np.frombuffer(file.read(count * dtype.itemsize), dtype)
    return tensors, storages
