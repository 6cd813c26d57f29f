"""Saving a sparse network as a compressed `.keras` file."""

import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np

from kzoo.core.paths import expand_path
from kzoo.data.classes import METADATA_FILE_NAME
from kzoo.io.files import atomic_write, validate_output_path
from kzoo.ops.keras_overrides import patch_attributes

_RATIO_CHECK_BYTES = 2**26  # Keras rejects a larger member whose compression ratio exceeds 100


def export(network: keras.Model, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Saves `network` as a compressed `.keras` file, without its optimizer.

    `keras.saving.load_model` loads the file without kzoo. Zeros take almost no space in the file,
    but the loaded network has dense tensors, and is no faster.
    """
    path = expand_path(path)
    validate_output_path(path, overwrite, ".keras")
    with atomic_write(path) as temporary_path:
        save_compressed(network, temporary_path)


def save_compressed(network: keras.Model, path: Path) -> None:
    """Writes `network` to `path` with deflate compression, and with any `class_names`."""
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        uncompressed_path = Path(directory, "uncompressed.keras")
        with patch_attributes(network, compiled=False, optimizer=None):
            network.save(uncompressed_path)
        with (
            zipfile.ZipFile(uncompressed_path) as source,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target,
        ):
            for member in source.infolist():
                if member.filename == METADATA_FILE_NAME and hasattr(network, "class_names"):
                    metadata = json.loads(source.read(member))
                    metadata["class_names"] = list(network.class_names)
                    target.writestr(METADATA_FILE_NAME, json.dumps(metadata))
                else:
                    _copy_member(source, target, member)


def _copy_member(source: zipfile.ZipFile, target: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    with (
        source.open(member) as reader,
        target.open(member.filename, "w", force_zip64=member.file_size > 2**30) as writer,
    ):
        shutil.copyfileobj(reader, writer)
        if member.filename.endswith(".h5") and member.file_size > _RATIO_CHECK_BYTES:
            # Incompressible padding bounds the ratio. HDF5 ignores trailing bytes.
            writer.write(np.random.default_rng(0).bytes(member.file_size // 98))
