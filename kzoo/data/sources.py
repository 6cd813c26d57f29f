"""Loads `data.source` as a `Dataset`, by dispatching on the type of the parsed source."""

import dataclasses
import difflib
from pathlib import Path

import numpy as np

from kzoo.core.config import ModelConfig
from kzoo.core.errors import DataError
from kzoo.core.startup import require_backend
from kzoo.data import source_parser as parser
from kzoo.data.arrays import Arrays, load_arrays, read_array_file
from kzoo.data.classes import encode_string_labels
from kzoo.data.config import Data
from kzoo.data.cubes import Cubes
from kzoo.data.dataset import Dataset, validate_grayscale_or_rgb
from kzoo.data.directory import load_directory
from kzoo.data.images import Shape
from kzoo.data.membership import identify_examples, split_dataset
from kzoo.data.tfds import load_tfds

_CUBE_IMAGE_COUNT, _CUBE_IMAGE_SIZE = 5_000, 64
_PHOTOS_TRAIN_WIDTH = 512
_CLASS_NAMES = {
    "cifar10": "airplane,automobile,bird,cat,deer,dog,frog,horse,ship,truck",
    "fashion_mnist": "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot",
}


def load_dataset(data: Data, shape: Shape | None, batch_size: int = 1) -> Dataset:
    """Like `read_source`, with a held-out split that leaves at least `batch_size` examples."""
    return split_dataset(read_source(data, shape), data.held_out_share, batch_size)


def read_model_source(model: ModelConfig, data: Data) -> Dataset:
    """Loads `data` with the `read_data` hook of `model`, or as images if that returns None."""
    if dataset := model.read_data(data):
        return identify_examples(dataset)
    return read_source(data, None if model.takes_photos else model.image_shape)


def read_source(data: Data, shape: Shape | None) -> Dataset:
    """Loads a source with the splits that it defines. `shape=None` gives `RandomCropSplit`s."""
    source, builtin_name = parser.parse_source(data.source), parser.get_builtin_name(data.source)
    if isinstance(source, parser.TfdsSource):
        validate_grayscale_or_rgb(shape)
        dataset = load_tfds(source.name, shape)
    elif isinstance(source, parser.PathSource) and source.path.is_dir():
        validate_grayscale_or_rgb(shape)
        dataset = load_directory(source.path, shape, data.skip_damaged, data.bit_depth)
    else:
        train, held_out = read_source_arrays(source, "data.source")
        if builtin_name == "photos" and shape is None:
            # There are only two images, so the rightmost columns of each are held out.
            train, held_out = map(Arrays, np.split(train.images, [_PHOTOS_TRAIN_WIDTH], axis=2))
        dataset = load_arrays(train, held_out, shape, data.bit_depth)
    dataset = identify_examples(encode_string_labels(dataset))
    if builtin_name in _CLASS_NAMES:
        return dataclasses.replace(dataset, classes=tuple(_CLASS_NAMES[builtin_name].split(",")))
    return dataset


def read_source_arrays(source: parser.Source, parameter_name: str) -> tuple[Arrays, Arrays | None]:
    """Returns the training and any held-out arrays of `source`, whose `split` is ignored."""
    match source:
        case parser.InlineSource(Arrays() as arrays):
            return arrays, None
        case parser.InlineSource():
            message = "This run's images were arrays passed in Python. Set data.source again."
            raise DataError(message)
        case parser.BuiltinSource(name=name) if name in parser.KERAS_NAMES:
            return _download_keras_dataset(name)
        case parser.BuiltinSource():
            return _load_offline_dataset(source), None
        case parser.PathSource():
            _validate_array_file(source, parameter_name)
            return read_array_file(source.path)
    raise DataError(
        f"{parameter_name} must be a built-in name, a directory, a .npy or .npz file, or arrays. "
        f"Received: 'tfds:{source.name}'."
    )


def _validate_array_file(source: parser.PathSource, parameter_name: str) -> None:
    path = source.path
    if not path.exists():
        matches = difflib.get_close_matches(path.name.lower(), parser.BUILTIN_NAMES, 1)
        hint = f" Did you mean the built-in {matches[0]!r}?" if matches else ""
        raise DataError(
            f"{parameter_name} is {source.text!r}, and there is no such file or directory.{hint}"
        )
    if not {path.suffix.lower(), Path(source.text).suffix.lower()} & {".npy", ".npz"}:
        raise DataError(
            f"{parameter_name} must be a directory of images (unpack an archive first), or a "
            f".npy or .npz file. Received: the file {path}."
        )


def _load_offline_dataset(source: parser.BuiltinSource) -> Arrays:
    if source.name == "cubes":
        first_views = np.zeros((_CUBE_IMAGE_COUNT, 1), int)
        cubes = Cubes.from_options(source.options)
        images, _ = cubes.draw(np.arange(_CUBE_IMAGE_COUNT), _CUBE_IMAGE_SIZE, first_views)
        return Arrays(images[:, 0])

    from sklearn import datasets

    if source.name == "photos":
        return Arrays(np.stack(datasets.load_sample_images().images))
    digits = datasets.load_digits()
    return Arrays(np.rint(digits.images * 255 / 16).astype("uint8"), digits.target)


def _download_keras_dataset(name: str) -> tuple[Arrays, Arrays]:
    require_backend()
    import keras

    try:
        train, test = getattr(keras.datasets, name).load_data()
    except Exception as error:  # Keras raises a bare Exception when a download fails
        raise DataError(
            f"Could not download {name} through keras.datasets; is there no network? Set "
            f"data.source to a directory of images or a .npz file instead. Keras error: {error}"
        ) from None
    return Arrays(*train), Arrays(*test)
