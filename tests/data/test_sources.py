"""Loading directories, arrays and built-in data sets, and the order of batches."""

import itertools
import os
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kzoo.core.errors import ConfigError, DataError
from kzoo.data import Data, arrays, dataset, directory, sources
from kzoo.data.dataset import ImageSplit
from kzoo.data.loader import PrefetchIterator, generate_shuffled_indices

pytestmark = pytest.mark.once

SHAPE = (4, 4, 3)
IMAGES = np.random.default_rng(0).integers(0, 256, (6, *SHAPE), "uint8")


def write_images(*names):
    """Saves image `i` with the constant value `10 * i`, each at a different size."""
    for index, name in enumerate(names):
        path = Path("images", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5 + index, 9), (10 * index,) * 3).save(path, "PNG")


def load_source(source="images", batch_size=1, **fields):
    return sources.load_dataset(Data(source=source, **fields), SHAPE, batch_size)


def read_image_numbers(split):
    """Returns the `i` with which `write_images` saved each image of `split`."""
    return (split.read(slice(None))[:, 0, 0, 0] // 10).tolist()


def make_split(count):
    return ImageSplit(None, np.arange(count))


def test_system_files_are_skipped_and_reported():
    write_images(
        "A.JPG", "deep/er/b.Tiff", "café 猫 😀.webp", "._A.JPG", "__MACOSX/c.png", ".cache/d.png"
    )
    for name in ("Thumbs.db", "notes.txt", "IMG_1.HEIC"):
        Path("images", name).write_bytes(b"?")
    data = load_source()
    assert (read_image_numbers(data.train), data.train.labels) == ([0, 2, 1], None)
    for expected in ("3 images", "skipped 4 (hidden", "notes.txt", ".heic is not supported"):
        assert expected in data.format_report()


def test_classes_and_splits_are_found_inside_wrapper_directories():
    write_images(
        *(
            f"set/v1/{name}.png"
            for name in ("Train/dog/a", "Train/cat/x/a", "val/dog/a", "test/cat/a", "b")
        )
    )
    data = load_source()
    assert data.classes == ("cat", "dog")
    assert (read_image_numbers(data.train), data.train.labels.tolist()) == ([1, 0], [0, 1])
    assert (read_image_numbers(data.held_out), data.held_out.labels.tolist()) == ([2], [1])
    assert "skipped 2 (outside train/ and val/)" in data.format_report()


@pytest.mark.parametrize(
    ("first", "second", "is_split"),
    [
        ("train_32x32", "valid_32x32", True),
        ("DIV2K_train_HR", "DIV2K_valid_HR", True),
        ("train2017", "val2017", True),
        ("train", "test_tube", False),
        ("trainers", "testers", False),
    ],
)
def test_split_word_is_found_within_directory_name(first, second, is_split):
    write_images(f"{first}/a.png", f"{first}/b.png", f"{second}/a.png")
    data = load_source()
    assert (len(data.train), len(data.classes)) == ((2, 0) if is_split else (3, 2))


def test_held_out_fraction_leaves_one_training_batch():
    write_images(*(f"{index:02}.png" for index in range(20)))
    data = load_source(held_out_share=0.25)
    assert len(data.held_out) == 5
    assert sorted(read_image_numbers(data.train) + read_image_numbers(data.held_out)) == list(
        range(20)
    )
    assert read_image_numbers(load_source(held_out_share=0.25).held_out) == read_image_numbers(
        data.held_out
    )
    assert len(load_source(batch_size=19, held_out_share=0.25).train) == 19
    with pytest.raises(DataError, match=r"20 images.*batch of 21.*train\.batch_size"):
        load_source(batch_size=21)


def test_random_crops_allow_a_batch_larger_than_the_split():
    assert len(sources.load_dataset(Data(source=IMAGES), None, batch_size=64).train) == len(IMAGES)


def test_links_are_followed_without_looping():
    write_images("a/1.png", "b/1.png")
    Path("images/b").rename("elsewhere")
    Path("images/b").symlink_to(Path("elsewhere").absolute())
    Path("images/a/loop").symlink_to("..")
    Path("images/a/parent").symlink_to("../..")
    os.mkfifo("images/a/pipe.png")
    assert read_image_numbers(load_source().train) == [0, 1]


@pytest.mark.parametrize("streamed", [False, True])
def test_corrupt_files_are_all_reported_or_skipped(monkeypatch, streamed):
    monkeypatch.setattr(dataset, "MEMORY_BYTES", 0 if streamed else 2**20)
    write_images("a.png", "b.png", "c.png")
    Path("images/b.png").write_bytes(Path("images/b.png").read_bytes()[:45])
    Path("images/gone.png").symlink_to("nowhere")
    with pytest.raises(DataError, match=r"(?s)2 of 4 .*b\.png.*gone\.png"):
        load_source()
    data = load_source(skip_damaged=True)
    assert read_image_numbers(data.train) == [0, 2]
    assert "skipped 2 (unreadable): b.png, gone.png" in data.format_report()


def test_small_sets_are_decoded_once_and_large_ones_on_demand(monkeypatch):
    write_images("a.png", "b.png")
    cached = load_source()
    monkeypatch.setattr(dataset, "MEMORY_BYTES", 0)
    load_source()
    monkeypatch.setattr(directory, "_scan_all", None)  # an unchanged directory is not checked again
    streamed = load_source()
    assert streamed.fingerprint == cached.fingerprint
    assert read_image_numbers(streamed.train) == [0, 1]
    Path("images/b.png").unlink()
    assert read_image_numbers(cached.train) == [0, 1]
    with (
        pytest.raises(DataError, match=r"b\.png"),
        PrefetchIterator(streamed.train, [np.arange(2)]) as batches,
    ):
        next(batches)


def test_process_pool_decodes_images_in_order(monkeypatch):
    write_images(*(f"{index:02}.png" for index in range(20)))
    monkeypatch.setattr(directory, "_MIN_FILES_FOR_PROCESSES", 1)
    assert read_image_numbers(load_source(held_out_share=0).train) == list(range(20))


def test_fingerprint_depends_on_content_and_not_path():
    write_images("a.png", "b.png")
    before = load_source().fingerprint
    Path("images").rename("moved")
    assert load_source("moved").fingerprint == before
    write_images("b.png", "a.png")
    assert load_source().fingerprint != before


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("empty", "directory is empty"),
        ("cifar-10", "Did you mean the built-in 'cifar10'"),
        ("a.zip", "unpack"),
        ("a.npz", "Cannot read"),
    ],
)
def test_source_without_images_reports_cause(source, cause):
    Path("empty").mkdir()
    Path("a.zip").touch()
    Path("a.npz").write_text("hello")
    with pytest.raises(DataError, match=cause):
        load_source(source)


@pytest.mark.parametrize(
    "array",
    [
        IMAGES,
        IMAGES.astype("int64"),
        IMAGES / 255,
        IMAGES.astype("float32"),
        np.pad(IMAGES, [(0, 0)] * 3 + [(0, 1)], constant_values=255),
    ],
)
def test_supported_array_ranges_give_the_same_images(array):
    np.save("a.npy", array)
    for source in (array, "a.npy"):
        np.testing.assert_array_equal(
            load_source(source).train.read(slice(None)), IMAGES, strict=True
        )


@pytest.mark.parametrize(
    "names",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("train_images", "train_labels", "val_images", "val_labels"),
        ("images", "labels"),
        ("X", "y"),
        ("arr_0", "arr_1"),
    ],
)
@pytest.mark.parametrize("memory_bytes", [0, 2**20])
def test_npz_members_are_found_by_conventional_names(monkeypatch, names, memory_bytes):
    monkeypatch.setattr(arrays, "MEMORY_BYTES", memory_bytes + 1)
    content = [IMAGES, np.arange(6)[:, None], 255 - IMAGES[:2], np.arange(2)]
    np.savez_compressed("a.npz", **dict(zip(names, content, strict=False)))
    data = load_source("a.npz")
    np.testing.assert_array_equal(data.train.read(slice(None)), IMAGES)
    assert data.train.labels.tolist() == list(range(6))
    assert len(data.held_out) == len(names) - 2


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (IMAGES / 127.5 - 1, "in the range \\[-"),
        (IMAGES * 257.0, "in the range"),
        (IMAGES / 200, "in the range"),
        (np.where(IMAGES > 9, 0.5, np.nan), "nan"),
        (np.zeros((6, 3, 8, 8)), "channels come first"),
        (np.zeros((8, 8, 3)), "one color image"),
        (np.zeros((6, 64)), r"shape \(6, 64\)"),
        (IMAGES[:0], "empty"),
        ((IMAGES, np.arange(5)), r"6 images.*labels\.shape=\(5,\)"),
    ],
)
def test_invalid_arrays_report_cause(source, cause):
    with pytest.raises(DataError, match=cause):
        load_source(source)


def test_rejects_ambiguous_or_pickled_arrays():
    np.savez("two.npz", first=IMAGES, second=IMAGES)
    with pytest.raises(DataError, match=r"\['first', 'second'\]"):
        load_source("two.npz")
    np.savez("objects.npz", images=np.array([print], object))
    with pytest.raises(DataError, match="pickle"):
        load_source("objects.npz")
    with pytest.raises(ConfigError, match="source=3"):
        Data(source=3)


def test_offline_data_sets_load():
    digits = load_source("digits", held_out_share=0)
    assert (len(digits.train), set(digits.train.labels)) == (1797, set(range(10)))
    assert load_source("photos").train.read(slice(None)).shape == (2, *SHAPE)


def test_keras_names_load_through_keras_or_point_to_data_source(monkeypatch):
    splits = [(images, np.zeros((6, 1), "uint8")) for images in (IMAGES, 255 - IMAGES)]
    monkeypatch.setattr(keras.datasets.cifar10, "load_data", lambda: splits)
    data = load_source("cifar10")
    assert (len(data.held_out), data.classes[3]) == (6, "cat")

    def fail_download():
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.datasets.cifar10, "load_data", fail_download)
    with pytest.raises(DataError, match=r"no network.*data\.source"):
        load_source("cifar10")


@given(st.integers(1, 30), st.integers(0, 30), st.integers(0, 50))
def test_batch_depends_only_on_seed_and_step(size, extra_count, step):
    count = size + extra_count
    uninterrupted = list(
        itertools.islice(generate_shuffled_indices(make_split(count), size, 3, 0), step + 2 * count)
    )
    np.testing.assert_array_equal(
        next(generate_shuffled_indices(make_split(count), size, 3, step)), uninterrupted[step]
    )
    for epoch in np.concatenate(uninterrupted)[: 2 * count].reshape(2, count):
        assert sorted(epoch) == list(range(count))


def test_order_differs_by_epoch_and_seed():
    orders = [
        batch
        for seed in (0, 1)
        for batch in itertools.islice(generate_shuffled_indices(make_split(20), 20, seed, 0), 2)
    ]
    assert len({order.tobytes() for order in orders}) == 4
