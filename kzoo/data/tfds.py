"""TensorFlow Datasets as a source."""

import contextlib
import io
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from kzoo.core.errors import DataError
from kzoo.data.dataset import Dataset, ImageSplit, compute_digest
from kzoo.data.images import Shape, read_image
from kzoo.data.membership import compute_index_keys
from kzoo.data.random_crop import RandomCropSplit


def load_tfds(name: str, shape: Shape | None) -> Dataset:
    """Prepares a data set if necessary, as ArrayRecord files, which allow reading by index."""
    if not find_spec("tensorflow_datasets"):
        raise DataError(f"data.source is 'tfds:{name}', which needs kzoo's `tfds` extra installed.")
    import tensorflow_datasets as tfds

    try:
        builder = _prepare_builder(tfds, name)
    except Exception as error:  # builders raise many exception types
        raise DataError(
            f"TensorFlow Datasets could not prepare {name!r}. Set data.source to a directory of "
            f"images if it cannot be downloaded. TFDS error: {str(error).strip()[:600]}"
        ) from error

    features, splits = builder.info.features, builder.info.splits
    image_keys = [key for key in features if isinstance(features[key], tfds.features.Image)]
    if not image_keys or "train" not in splits:
        raise DataError(
            f"tfds:{name} must have images in a `train` split. Received: splits={list(splits)}."
        )
    key = next(key for key in ("image", "hr", image_keys[0]) if key in image_keys)
    label_feature = features["label"] if shape and "label" in features else None
    has_labels = isinstance(label_feature, tfds.features.ClassLabel)

    def load_split(split: str) -> ImageSplit:
        # The records are `tf.train.Example`s. `read_image` decodes their images, as it does files.
        method = tfds.decode.DeserializeMethod.DESERIALIZE_NO_DECODE
        records = builder.as_data_source(split, deserialize_method=method)

        def fetch_images(ids: np.ndarray) -> np.ndarray:
            # `__getitems__` would start a thread for each shard, on every call.
            files = (records[index].features.feature[key].bytes_list.value[0] for index in ids)
            return np.stack([read_image(io.BytesIO(file), shape) for file in files])

        ids = np.arange(len(records))
        keys = compute_index_keys(f"{builder.info.full_name} {split}", ids)
        if shape is None:
            return RandomCropSplit.from_split(ImageSplit(fetch_images, ids, keys=keys))
        labels = None
        if has_labels:
            chunks = np.array_split(ids, len(ids) // 1024 + 1)
            batches = (records.__getitems__(chunk.tolist()) for chunk in chunks)
            values = (record.features.feature["label"] for batch in batches for record in batch)
            labels = np.array([value.int64_list.value[0] for value in values])
        return ImageSplit(fetch_images, ids, labels, keys=keys).cache_in_memory(shape)

    held_out = next((split for split in ("validation", "val", "test") if split in splits), None)
    train = load_split("train")
    classes = tuple(features["label"].names) if has_labels else ()
    fingerprint = compute_digest([f"{builder.info.full_name} {len(train)}".encode()])
    return Dataset(train, load_split(held_out) if held_out else None, fingerprint, classes)


def _prepare_builder(tfds: Any, name: str) -> Any:
    # TFRecord and ArrayRecord files of one data set cannot be in the same directory.
    root = Path(tfds.core.constants.DATA_DIR)
    builder = tfds.builder(name, data_dir=root / "kzoo", file_format="array_record")
    if builder.name == "lsun":  # its reader needs tensorflow-io, which is no longer released
        builder._generate_examples = _generate_lsun_examples
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    builder.download_and_prepare(download_dir=root / "downloads", download_config=config)
    return builder


def _generate_lsun_examples(extracted_dir: str, file_path: str) -> Iterator[tuple[int, Any]]:
    import lmdb

    database = lmdb.open(str(Path(extracted_dir) / file_path), readonly=True, lock=False)
    with contextlib.closing(database), database.begin() as transaction:
        for index, (key, encoded) in enumerate(transaction.cursor()):
            yield index, {"id": key.decode(), "image": io.BytesIO(encoded)}
