"""Pixel values do not depend on the dtype or the container."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kzoo
from kzoo.core.errors import DataError
from kzoo.data import Data, arrays, dataset, sources
from kzoo.data.directory import reject_corrupt_files
from tests.test_contract import REDUCED_MODELS, SHORT_RUN
from tests.toys import make_toy_recipe

pytestmark = [pytest.mark.once, pytest.mark.usefixtures("no_curves")]

BINARY = np.random.default_rng(0).integers(0, 2, (6, 4, 4))


def make_images(bit_depth, count=6):
    return np.random.default_rng(0).integers(0, 2**bit_depth, (count, 4, 4), "uint16")


def read_all_images(source, **fields):
    split = sources.read_source(Data(source=source, **fields), (4, 4, 1)).train
    return split.read(slice(None))[..., 0]


def save_directory(name, images):
    Path(name).mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{name}/{index}.png")
    return name


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "uint16", "int64", "float16"])
def test_binary_arrays_scale_to_full_range(dtype):
    np.testing.assert_equal(read_all_images(BINARY.astype(dtype)), 255 * BINARY)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16"])
def test_binary_files_scale_to_full_range(dtype):
    np.testing.assert_equal(
        read_all_images(save_directory("data", BINARY.astype(dtype))), 255 * BINARY
    )


def test_splits_use_the_same_scale():
    np.savez("data.npz", x_train=200 * BINARY, x_test=BINARY)
    held_out = sources.read_source(Data(source="data.npz"), (4, 4, 1)).held_out
    assert held_out.read(slice(None)).max() == 1


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("memory_bytes", [0, 2**20])
def test_depth_is_inferred_per_data_set(bit_depth, memory_bytes, monkeypatch):
    monkeypatch.setattr(dataset, "MEMORY_BYTES", memory_bytes)
    images = make_images(bit_depth)
    images[0] //= 16  # a dark image stays dark
    expected = np.rint(images / (2**bit_depth - 1) * 255)
    for source in (save_directory("data", images), images):
        np.testing.assert_equal(read_all_images(source), expected)
    np.testing.assert_equal(read_all_images(images.astype(float), bit_depth=bit_depth), expected)
    assert reject_corrupt_files(Path("data"), ["0.png", "1.png"]) == bit_depth


def test_run_reads_new_data_at_its_stored_depth():
    images = make_images(12, count=8)
    source = save_directory("data", images)
    run = make_toy_recipe({"data.source": source, "train.steps": 1}).fit("run")
    dark = images // 8
    expected = run.evaluate({"data.source": np.rint(dark / 4095 * 255).astype("uint8")})
    assert kzoo.load_run("run").evaluate({"data.source": save_directory("dark", dark)}) == expected
    with pytest.raises(DataError, match="exceeds the 12 bits"):
        run.evaluate({"data.source": save_directory("deep", images * 16)})


def test_two_value_axial_model_takes_binary_images_at_any_scale():
    config = kzoo.recipes.digits_axial().model.override({"num_values": 2, "image_size": 4})
    for source in (BINARY, BINARY.astype("uint8"), BINARY > 0, 255 * BINARY):
        prepared = config.prepare_data(sources.load_dataset(Data(source=source), (4, 4, 1)), 0)
        np.testing.assert_equal(prepared.train.read(slice(None))[..., 0], BINARY)


@pytest.mark.parametrize("name", ["digits_ebm", "digits_axial", "digits_safe"])
def test_every_method_validates_images(name):
    model = kzoo.recipes.get(name).override(SHORT_RUN | REDUCED_MODELS[name]).build()
    images, *labels = model.config.random_batch(2)
    invalid_inputs = [300.5 * images, images.astype(int) - 128]
    for x in invalid_inputs + ([] if name == "digits_axial" else [images // 128]):
        for method in (model, model.predict, model.predict_on_batch):
            with pytest.raises(DataError, match="ixels"):
                method(x)
        for method in (model.fit, model.evaluate, model.train_on_batch, model.test_on_batch):
            with pytest.raises(DataError, match="ixels"):
                method(x, *labels)
        with pytest.raises(DataError, match="ixels"):
            model.mean_logs([(x, *labels)])


def test_gqn_predict_validates_images():
    model = kzoo.recipes.cubes_gqn().override(REDUCED_MODELS["cubes_gqn"]).build()
    images, viewpoints = model.config.random_batch(2)
    assert model.predict([images, viewpoints, viewpoints[:, 0]], verbose=0).shape == (2, 4, 4, 3)
    with pytest.raises(DataError, match="integers from 0 to 255"):
        model.predict([images / 255, viewpoints, viewpoints[:, 0]])


@pytest.mark.parametrize("order", "CF")
def test_large_npy_file_is_read_by_rows_and_detects_rewriting(order, monkeypatch):
    monkeypatch.setattr(arrays, "MEMORY_BYTES", 1)
    images = make_images(8, count=9)
    np.save("data.npy", np.asarray(images, order=order))
    split, indices = sources.read_source(Data(source="data.npy"), (4, 4, 1)).train, [7, 2, 3, 4, 0]
    np.testing.assert_equal(split.read(np.array(indices))[..., 0], images[indices])
    np.save("data.npy", images[:1])
    if order == "F":  # it was copied
        np.testing.assert_equal(split.read(slice(None))[..., 0], images)
    else:
        with pytest.raises(DataError, match=r"data\.npy was modified"):
            split.read(slice(None))
