"""Input pipelines alone, on synthetic data.

`directory-*` is one pass over JPEG files at 32x32, by kzoo and by Keras' own loader.
`loader-RECIPE` reads a recipe's training batches from a stand-in that has the file format and the
image size of its real source. `loader-cubes` renders the batches of `shepard_metzler5_gqn`.
"""

import contextlib
import functools
import io
import itertools
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from kzoo import recipes
from kzoo.data import Data, dataset, random_crop, sources
from kzoo.data.loader import PrefetchIterator, generate_shuffled_indices
from kzoo.data.membership import split_dataset
from tests.benchmarks.measure import measure

DIRECTORIES = {
    "small": (50_000, (32, 32)),
    "huge": (500_000, (32, 32)),
    "large": (1_000, (1600, 1200)),
}
# The file format, the (width, height), and whether the real data set is small enough to be cached.
TFDS_SOURCES = {
    "tfds:celeb_a": ("JPEG", (178, 218), True),
    "tfds:lsun/church_outdoor": ("WEBP", (341, 256), False),
    "tfds:lsun/bedroom": ("WEBP", (341, 256), False),
    "tfds:imagenet_resized/32x32": ("PNG", (32, 32), False),
    "tfds:imagenet_resized/64x64": ("PNG", (64, 64), False),
    "tfds:places365_small": ("JPEG", (256, 256), False),
    "tfds:div2k": ("PNG", (2040, 1356), True),
}
# The number of JPEG frames in a scene, and their size.
SCENE_SOURCES = {
    "gqn-dataset/shepard_metzler_5_parts": (15, 64),
    "gqn-dataset/shepard_metzler_7_parts": (15, 64),
    "gqn-dataset/rooms_ring_camera": (10, 64),
    "gqn-dataset/rooms_free_camera_no_object_rotations": (10, 64),
    "gqn-dataset/rooms_free_camera_with_object_rotations": (10, 128),
    "gqn-dataset/jaco": (11, 64),
    "gqn-dataset/mazes": (300, 84),
}
ARRAY_SOURCES = ("cifar10", "cifar100", "mnist", "fashion_mnist")
BATCHES_PER_CALL = 20


def encode_images(image_format, size, count=20):
    rng, files = np.random.default_rng(0), []
    for _ in range(count):
        coarse = rng.integers(0, 256, (size[1] // 4, size[0] // 4, 3), "uint8")
        Image.fromarray(coarse).resize(size).save(file := io.BytesIO(), image_format)
        files.append(file.getvalue())
    return files


def write_directory(root, count, size):
    files = encode_images("JPEG", size)
    for index in range(count):
        directory = root / str(index % 10)
        directory.mkdir(exist_ok=True)
        (directory / f"{index}.jpg").write_bytes(files[index % 20])


def read_with_kzoo(root):
    split = sources.load_dataset(Data(source=root, held_out_share=0), (32, 32, 3)).train
    order = np.random.default_rng(0).permutation(len(split))
    with PrefetchIterator(split, np.array_split(order, len(order) // 256)) as batches:
        return sum(len(batch[0]) for batch in batches)


def read_with_keras(root):
    import keras

    batches = keras.utils.image_dataset_from_directory(
        root, image_size=(32, 32), batch_size=256, crop_to_aspect_ratio=True, verbose=False
    )
    return sum(len(batch[0]) for batch in batches)


def time_reading(read, count, size):
    with tempfile.TemporaryDirectory() as root:
        write_directory(Path(root), count, size)
        return measure(lambda: read(Path(root)), repeats=1)


def write_shards(root, frame_count, size):
    """Writes more shards than the cache holds, so that the timing includes loading them."""
    import tensorflow as tf

    rng, frames = np.random.default_rng(0), itertools.cycle(encode_images("JPEG", (size, size)))
    for index in range(8):
        with tf.io.TFRecordWriter(f"{root}/{index}.tfrecord") as writer:
            for _ in range(100):
                example = tf.train.Example()
                features = example.features.feature
                features["frames"].bytes_list.value.extend(itertools.islice(frames, frame_count))
                features["cameras"].float_list.value.extend(rng.random(5 * frame_count))
                writer.write(example.SerializeToString())


def register_tfds_stand_in(image_format, size):
    """Registers a builder of 1,000 images, or of 16 large ones, and returns its source name."""
    import tensorflow_datasets as tfds

    files = encode_images(image_format, size, 4)

    class StandIn(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(num_classes=4),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, download_manager):
            count = 16 if size[0] > 1000 else 1000
            return {"train": self._generate_examples(count), "test": self._generate_examples(1)}

        def _generate_examples(self, count):
            for index in range(count):
                yield index, {"image": io.BytesIO(files[index % 4]), "label": index % 4}

    return f"tfds:{StandIn.name}"


def load_stand_in(recipe, root):
    """Returns the training split of `recipe`, read from a stand-in that is written to `root`."""
    source, rng = recipe.data.source, np.random.default_rng(0)
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, KZOO_CACHE=f"{root}/.cache"))
        if source in ARRAY_SOURCES:
            images = rng.integers(0, 256, (50_000, *recipe.model.image_shape), "uint8")
            source = images, np.arange(len(images)) % 10
        elif source in SCENE_SOURCES:
            write_shards(root, *SCENE_SOURCES[source])
            source = root
        elif source in TFDS_SOURCES:
            image_format, size, is_cached = TFDS_SOURCES[source]
            source = register_tfds_stand_in(image_format, size)
            patches.enter_context(contextlib.redirect_stdout(sys.stderr))  # TFDS prints progress
            patches.enter_context(mock.patch("tensorflow_datasets.core.constants.DATA_DIR", root))
            if not is_cached:
                patches.enter_context(mock.patch.object(dataset, "MEMORY_BYTES", 0))
                patches.enter_context(mock.patch.object(random_crop, "_MAX_CACHED_SPLIT_SIZE", 0))
        loaded = sources.read_model_source(recipe.model, Data(source=source))
    return recipe.model.prepare_data(split_dataset(loaded, 0.05, 1), 0).train


def time_loader(name, overrides=None):
    recipe = recipes.get(name).override(overrides or {})
    with tempfile.TemporaryDirectory() as root:
        split, batch_size = load_stand_in(recipe, root), recipe.train.batch_size
        indices = generate_shuffled_indices(split, batch_size, 0, 0)
        with PrefetchIterator(split, indices, slice(None)) as batches:
            result = measure(lambda: list(itertools.islice(batches, BATCHES_PER_CALL)), repeats=5)
    return result | {"examples_per_second": BATCHES_PER_CALL * batch_size / result["seconds"]}


WORKLOADS = {
    f"directory-{name}{suffix}": functools.partial(time_reading, read, *directory)
    for name, directory in DIRECTORIES.items()
    for suffix, read in (("", read_with_kzoo), ("-keras", read_with_keras))
}
WORKLOADS |= {f"loader-{name}": functools.partial(time_loader, name) for name in recipes.names()}
WORKLOADS["loader-cubes"] = lambda: time_loader("shepard_metzler5_gqn", {"data.source": "cubes"})
