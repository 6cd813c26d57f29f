"""TFRecord files, read by TensorFlow on every Keras backend."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from kzoo.core.errors import DataError


def read_records(path: Path) -> list[bytes]:
    """Returns all records of the file at `path`, after verifying their checksums."""
    try:  # unlike `tf.data`, this initializes no device, so it allocates no GPU memory
        return list(tf.compat.v1.io.tf_record_iterator(str(path)))
    except tf.errors.OpError as error:
        raise DataError(f"The file is truncated, corrupt or compressed: {error.message}.") from None


def parse_example(record: bytes) -> Any:
    """Returns the features of a `tf.train.Example`, by name. A missing feature is empty."""
    try:
        return tf.train.Example.FromString(record).features.feature
    except DecodeError:
        raise DataError("The records are not of the type tf.train.Example.") from None
