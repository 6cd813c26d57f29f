"""The real TensorFlow Datasets builders, on tiny raw files instead of their downloads."""

import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kzoo
from kzoo.core.errors import DataError
from kzoo.data import Data, dataset, sources

pytestmark = pytest.mark.once


@pytest.fixture
def mock_download(tmp_path, monkeypatch):
    """Returns a setter for the download result: a value, an exception or a function of URLs."""
    import tensorflow_datasets as tfds

    def set_result(result):
        def download(self, urls):
            if isinstance(result, Exception):
                raise result
            return result(urls) if callable(result) else result

        for name in ("download", "download_and_extract"):
            monkeypatch.setattr(tfds.download.DownloadManager, name, download)

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    set_result(OSError("no network"))
    return set_result


def encode_bordered_jpeg(height, width, value):
    """Encodes a JPEG that has `value` in its largest central square, and is white elsewhere."""
    image, size = np.full((height, width, 3), 255, "uint8"), min(height, width)
    image[(height - size) // 2 :][:size, (width - size) // 2 :][:, :size] = value
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "JPEG", quality=100)
    return encoded.getvalue()


def assert_constant_images(split, expected_values):
    images = split.read(slice(None))
    images = images[np.argsort(images.mean(axis=(1, 2, 3)))]
    np.testing.assert_allclose(images - np.reshape(expected_values, (-1, 1, 1, 1)), 0, atol=2)


def test_cifar10_images_match_their_labels(tmp_path, mock_download):
    raw = tmp_path / "cifar-10-batches-bin"
    raw.mkdir()
    planar = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), "uint8")
    for label, name in enumerate([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]):
        (raw / f"{name}.bin").write_bytes(bytes([label]) + planar[label].tobytes())
    (raw / "batches.meta.txt").write_text("\n".join("abcdefghij"))
    mock_download(tmp_path)
    data = sources.load_dataset(Data(source="tfds:cifar10"), (32, 32, 3))
    assert (len(data.train), data.held_out.labels.tolist(), data.classes[0]) == (5, [5], "a")
    np.testing.assert_array_equal(
        data.train.read(slice(None)), planar[data.train.labels].transpose(0, 2, 3, 1)
    )

    mock_download(OSError("no network"))  # once prepared, it needs no download
    assert len(sources.load_dataset(Data(source="tfds:cifar10"), (8, 8, 1)).train) == 5


def test_imagenet_32_is_read_without_loss(tmp_path, mock_download):
    planar = np.random.default_rng(0).integers(0, 256, (2, 1, 3, 32, 32), "uint8")
    for name, images in zip(("train", "val"), planar, strict=True):
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as archive:
            np.savez("part.npz", data=images.reshape(1, -1), labels=[1])
            archive.write("part.npz")
    mock_download([tmp_path / "train.zip", tmp_path / "val.zip"])
    data = sources.load_dataset(kzoo.recipes.imagenet32_axial().data, (32, 32, 3))
    for split, images in zip((data.train, data.held_out), planar, strict=True):
        np.testing.assert_array_equal(split.read(slice(None)), images.transpose(0, 2, 3, 1))


def test_celeba_is_cropped_to_its_central_square(tmp_path, mock_download):
    from tensorflow_datasets.datasets.celeb_a import celeb_a_dataset_builder as celeba

    names = [f"{i}.jpg" for i in range(4)]
    with zipfile.ZipFile(tmp_path / "faces.zip", "w") as archive:
        for i, name in enumerate(names):
            archive.writestr(f"img_align_celeba/{name}", encode_bordered_jpeg(218, 178, 40 * i))

    def format_table(headings):
        rows = "".join(f"{name}{' 1' * len(headings)}\n" for name in names)
        return f"4\n{' '.join(headings)}\n{rows}"

    texts = {
        "list_eval_partition": "0.jpg 0\n1.jpg 0\n2.jpg 1\n3.jpg 2\n",
        "list_attr_celeba": format_table(celeba.ATTR_HEADINGS),
        "landmarks_celeba": format_table(celeba.LANDMARK_HEADINGS),
        "identity_celeba": "".join(f"{name} 1\n" for name in names),
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    mock_download(
        {name: tmp_path / name for name in texts} | {"img_align_celeba": tmp_path / "faces.zip"}
    )
    data = sources.load_dataset(Data(source="tfds:celeb_a"), (32, 32, 3))
    assert_constant_images(data.train, [0, 40])
    assert_constant_images(data.held_out, [80])


def test_lsun_streams_its_largest_central_squares(tmp_path, mock_download, monkeypatch):
    import lmdb

    for split, sizes in {"train": [(96, 128), (160, 96)], "val": [(96, 96)]}.items():
        with (
            lmdb.open(str(tmp_path / f"church_outdoor_{split}_lmdb")) as database,
            database.begin(write=True) as transaction,
        ):
            for i, size in enumerate(sizes):
                transaction.put(b"%d" % i, encode_bordered_jpeg(*size, 50 * i))
    mock_download({"train": tmp_path, "val": tmp_path})
    monkeypatch.setattr(dataset, "MEMORY_BYTES", 0)
    assert_constant_images(
        sources.load_dataset(Data(source="tfds:lsun/church_outdoor"), (64, 64, 3)).train, [0, 50]
    )


def test_div2k_images_have_full_resolution(tmp_path, mock_download):
    rng, images = np.random.default_rng(0), {}
    for split, size in {"train": (24, 40), "valid": (36, 20)}.items():
        images[split] = Image.fromarray(rng.integers(0, 256, (*size, 3), "uint8"))
        for name in (f"DIV2K_{split}_HR", f"{split}_lr_url"):
            Path(name).mkdir()
        images[split].save(f"DIV2K_{split}_HR/0001.png")
        images[split].reduce(2).save(f"{split}_lr_url/0001x2.png")
    mock_download(lambda urls: {name: tmp_path / (name if "_lr_" in name else "") for name in urls})
    data = sources.read_source(kzoo.recipes.div2k_inpaint().data, None)
    np.testing.assert_array_equal(data.train.read_full_image(0), images["train"])
    np.testing.assert_array_equal(data.held_out.read_full_image(0), images["valid"])


def test_places365_holds_out_its_validation_split(tmp_path, mock_download):
    files = {
        "train": ("data_256/a/0.jpg", "train_standard", "/a/0.jpg 3"),
        "validation": ("val_256/1.jpg", "val", "1.jpg 3"),
        "test": ("test_256/2.jpg", "test", "2.jpg"),
    }
    for index, (split, (member, listing, line)) in enumerate(files.items()):
        Path("image").write_bytes(encode_bordered_jpeg(256, 256, 50 * index))
        Path(f"places365_{listing}.txt").write_text(line)
        with tarfile.open(f"{split}.tar", "w") as archive:
            archive.add("image", member)
    archives = {split: tmp_path / f"{split}.tar" for split in files}
    mock_download(lambda urls: archives if isinstance(urls, dict) else tmp_path)
    data = sources.read_source(kzoo.recipes.places_inpaint_coarse().data, None)
    for examples, value in ((data.train, 0), (data.held_out, 50)):
        np.testing.assert_array_equal(examples.read_full_image(0), np.full((256, 256, 3), value))


@pytest.mark.parametrize(("name", "cause"), [("mnist", "no network"), ("cifar11", "not found")])
def test_unavailable_data_set_reports_cause(mock_download, name, cause):
    with pytest.raises(DataError, match=rf"(?s)data\.source.*{cause}"):
        sources.load_dataset(Data(source=f"tfds:{name}"), (8, 8, 1))
