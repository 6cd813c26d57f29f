"""Real-world images and masks, through `inpaint` and the command line."""

import csv
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms
from scipy import ndimage

import kzoo
from kzoo.cli import main
from kzoo.core.errors import DataError
from kzoo.data import Data, sources
from kzoo.data.dataset import Dataset, ImageSplit
from kzoo.models.inpaint.examiner import InpaintExaminer
from kzoo.models.inpaint.masks import binarize_mask
from kzoo.models.inpaint.tiling import inpaint_tiled
from tests.test_contract import REDUCED_MODELS

pytestmark = pytest.mark.once

IMAGE = np.random.default_rng(0).integers(0, 256, (21, 30, 3), "uint8")
MASK = np.zeros((21, 30), bool)
MASK[3:11, 5:13] = True
MASK_UINT8 = MASK * np.uint8(255)


def make_rgba(colors, alpha):
    return np.dstack([np.broadcast_to(np.atleast_3d(colors), IMAGE.shape), alpha]).astype("uint8")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    overrides = {"train.steps": 2, "train.batch_size": 2, "monitor.samples": 0}
    recipe = kzoo.recipes.photo_inpaint().override(REDUCED_MODELS["photo_inpaint"] | overrides)
    return recipe.fit(tmp_path_factory.mktemp("inpaint") / "run")


@pytest.mark.parametrize(
    "mask",
    [
        MASK,
        MASK.tolist(),
        MASK.astype(int),
        MASK[..., None].astype("float32"),
        MASK_UINT8,
        MASK * np.uint16(65535),
        np.where(MASK, 250, 6),
        np.maximum(MASK_UINT8, ndimage.gaussian_filter(MASK_UINT8, 1)),
        MASK[..., None] * np.uint8([128, 0, 0]),
        make_rgba(MASK_UINT8, 255 + 0 * MASK_UINT8),
        make_rgba(MASK_UINT8, MASK_UINT8),
    ],
)
def test_unambiguous_masks_are_binarized_without_warning(mask):
    with warnings.catch_warnings(action="error"):
        np.testing.assert_equal(binarize_mask(mask, MASK.shape), MASK)


@pytest.mark.parametrize(
    ("mask", "part"),
    [
        (make_rgba(0, MASK_UINT8), "opaque"),
        (make_rgba(255, MASK_UINT8 // 2), "opaque"),
        (make_rgba(0, 255 - MASK_UINT8), "transparent"),
        (make_rgba(IMAGE, 255 - MASK_UINT8), "transparent"),
    ],
)
def test_alpha_masks_warn_with_their_polarity(mask, part):
    with pytest.warns(UserWarning, match=f"Its {part} part"):
        actual = binarize_mask(mask, MASK.shape)
    assert actual.sum() == actual[MASK].sum() == 64


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (IMAGE, "not a bright shape on black"),
        (np.full(MASK.shape, 128), "not a bright shape on black"),
        (255 - MASK[..., None] * np.uint8([0, 255, 255]), "not a bright shape on black"),
        (make_rgba(MASK_UINT8, 255 - MASK_UINT8[::-1, ::-1]), "both its colors and its alpha"),
        (make_rgba(0, 255 * (np.indices(MASK.shape)[1] < 15)), "50% of it is opaque"),
        (MASK.T, "30x21 pixels. Received: 21x30. One of them has been rotated"),
        (np.where(MASK, np.nan, 0), "NaN"),
        (np.array("mask.png"), "must be numeric"),
    ],
)
def test_invalid_masks_are_rejected(mask, message):
    with pytest.raises(DataError, match=message):
        binarize_mask(mask, MASK.shape)


def test_empty_full_and_inverted_masks(run):
    with pytest.warns(UserWarning, match="is empty"):
        np.testing.assert_equal(run.model.inpaint(IMAGE, 0 * MASK_UINT8), IMAGE)
    with pytest.warns(UserWarning, match="100% of the image"):
        run.model.inpaint(IMAGE, MASK | True)
    np.testing.assert_equal(run.model.inpaint(IMAGE, ~MASK, True), run.model.inpaint(IMAGE, MASK))


@pytest.mark.parametrize(
    "image", [IMAGE, IMAGE[..., 0], IMAGE[..., :2], make_rgba(IMAGE, IMAGE[..., 0])]
)
def test_inpaint_preserves_shape_and_unmasked_pixels(run, image):
    before = image.copy()
    actual = run.model.inpaint(image, MASK)
    np.testing.assert_equal(image, before)
    np.testing.assert_equal(actual[~MASK], image[~MASK])
    before[MASK] = 0
    np.testing.assert_equal(run.model.inpaint(before, MASK), actual)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 99), st.sampled_from([3, 30, 200]))
def test_tiling_covers_mask_with_bounded_windows(height, width, seed, max_size):
    rng, mask = np.random.default_rng(seed), np.zeros((height, width), bool)
    for top, left, size in rng.integers(0, (height, width, max_size), (4, 3)):
        mask[top : top + size + 1, left : left + size + 1] = True
    mask[:16, :16] = False

    def predict_constant(window, mask):
        assert max(mask.shape) <= 64
        assert mask.shape[0] % 8 == mask.shape[1] % 8 == 0
        assert (window[~mask] == 200).all()
        assert not mask.all()
        return np.full_like(window, 200)

    image = np.where(mask[..., None], 7, np.full((height, width, 3), 200, "uint8"))
    inpaint_tiled(image, mask, predict_constant, 64, 8)
    assert (image == 200).all()


def save_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def test_command_pairs_by_name_and_applies_exif_orientation(run, capsys):
    exif = Image.Exif()
    exif[0x0112] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for name in ("viewed", "stored"):
        save_image(f"images/{name}.JPG", np.rot90(IMAGE), exif=exif, icc_profile=profile)
    save_image("images/trip/gray.png", IMAGE[..., 0])
    save_image("images/masks/Viewed_mask.png", MASK_UINT8)
    save_image("images/masks/stored.png", np.rot90(MASK))
    save_image("images/masks/gray.jpg", MASK_UINT8)
    command = ["inpaint", str(run.directory), "images", "images/masks", "--out", "images/output"]
    assert main(command) == 0
    assert capsys.readouterr().out.count(": 64 pixels") == 3
    for name in ("viewed.JPG", "stored.JPG", "trip/gray.png"):
        image = kzoo.data.read_image(f"images/{name}")
        actual = kzoo.data.read_image(Path("images/output", name).with_suffix(".png"))
        np.testing.assert_equal((actual != image).any(axis=2) & ~MASK, False)
    with Image.open("images/output/viewed.png") as output:
        assert output.info["icc_profile"] == profile
    assert main(command) == 1
    assert "already exists" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in/a.png masks/a.png --out in/a.png --overwrite", "one of the inputs"),
        ("in/a.png masks/a.png --out masks --overwrite", "one of the inputs"),
        ("in/a.png masks/a.png --out a.jpg", "only .png and .tif"),
        ("in/a.png in/b.png", "ambiguous"),
        ("in masks", "b.png has none"),
        ("in/a.png missing", "no file or directory"),
    ],
)
def test_invalid_arguments_write_no_files(run, capsys, arguments, message):
    for path, pixels in [("in/a.png", IMAGE), ("in/b.png", IMAGE), ("masks/a.png", MASK_UINT8)]:
        save_image(path, pixels)
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert main(["inpaint", str(run.directory), *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_evaluation_with_mask_directory(run):
    save_image("images/=a.png", IMAGE)
    save_image("masks/=a.png", MASK_UINT8)
    flags = "--data.source images --model.evaluation_masks masks --out metrics --monitor.samples 0"
    assert main(["evaluate", str(run.directory), *flags.split()]) == 0
    (row,) = csv.DictReader(next(Path("metrics").glob("*.csv")).read_text().splitlines())
    actual = run.model.inpaint(IMAGE, MASK)
    assert row["photo"] == "'=a.png"
    assert float(row["ssim"]) == pytest.approx(kzoo.metrics.ssim(actual, IMAGE))
    assert float(row["mae"]) == pytest.approx(np.abs(actual / 255 - IMAGE / 255).mean())


def test_evaluation_pairs_and_reads_like_the_command(run, monkeypatch):
    def evaluate_directory(images, masks):  # `run.evaluate` would compile a new model each time
        config = run.model.config.override({"evaluation_masks": masks})
        monkeypatch.setattr(run.model, "config", config)
        split = sources.read_source(Data(source=f"./{images}"), None).train
        return InpaintExaminer(run.model, Dataset(split, split, ""), 1).examine().scores

    exif = Image.Exif()
    exif[0x0112] = 6
    save_image("images/a.png", IMAGE)
    save_image("masks/a.png", MASK_UINT8)
    save_image("shared/a.png", np.rot90(IMAGE), exif=exif)
    save_image("shared/a_mask.png", np.rot90(MASK_UINT8))
    save_image("nested/a.png", IMAGE)
    save_image("nested/labels/a.png", MASK * np.uint16(3))
    expected = evaluate_directory("images", "masks")
    with pytest.warns(UserWarning, match="rotated too"):
        assert evaluate_directory("shared", "shared") == expected
    assert evaluate_directory("nested", "nested/labels") == expected
    with pytest.raises(DataError, match="has none"):
        evaluate_directory("images", "images")

    save_image("gray/a.png", IMAGE[..., 0])
    save_image("deep/a.png", np.rint(IMAGE[..., 0] * (4095 / 255)).astype("uint16"))
    save_image("deep/a_mask.png", MASK * np.uint16(65535))
    assert evaluate_directory("deep", "deep") == pytest.approx(
        evaluate_directory("gray", "masks"), rel=0.01
    )


def test_command_chooses_a_format_that_preserves_samples(run):
    images = {"a.png": IMAGE[..., 0] * np.uint16(16), "b.tif": IMAGE[..., 0] / np.float32(255)}
    for name, samples in images.items():
        save_image(f"scans/{name}", samples)
    save_image("mask.png", MASK_UINT8)
    assert main(["inpaint", str(run.directory), "scans", "mask.png"]) == 0
    for name, samples in images.items():
        with Image.open(f"inpainted/{name}") as actual:
            np.testing.assert_array_equal(actual, run.model.inpaint(samples, MASK), strict=True)


@pytest.mark.parametrize(
    ("dtype", "max_value"),
    [("int64", 255), ("uint16", 255), ("uint16", 4095), ("uint16", 65535), ("float64", 1)],
)
def test_result_has_the_dtype_and_scale_of_the_image(run, dtype, max_value):
    image = IMAGE / 255 if max_value == 1 else np.rint(IMAGE * (max_value / 255)).astype(dtype)
    image[MASK] = np.nan if max_value == 1 else 65535
    actual = run.model.inpaint(image, MASK)
    np.testing.assert_array_equal(actual[~MASK], image[~MASK], strict=True)
    np.testing.assert_allclose(actual * (255 / max_value), run.model.inpaint(IMAGE, MASK), atol=1)


def test_binary_image_is_independent_of_dtype(run):
    expected = run.model.inpaint(IMAGE > 127, MASK)
    for dtype in ("uint8", "int64"):
        np.testing.assert_equal(run.model.inpaint((IMAGE > 127).astype(dtype), MASK), expected)


def test_every_method_validates_images(run):
    model, images, masks = run.model, IMAGE[None, :16, :16], MASK[None, :16, :16]
    for method in [
        lambda batch: model([batch, masks]),
        lambda batch: model.call([batch, masks]),
        lambda batch: model.check_call_inputs((batch, masks)),
        lambda batch: model.inpaint(batch[0], masks[0]),
        lambda batch: model.pictures(1, 0, batch),
        model.preview,
    ]:
        with pytest.raises(DataError, match="floats from 0 to 1"):
            method(images.astype("float32"))
    for inputs, message in [
        (images, "a pair"),
        ((images // 128, masks), "all 0 or 1"),
        ((images, masks[:, 1:]), "masks of shape"),
        ((images, images[..., 0]), "0 at known pixels"),
    ]:
        with pytest.raises(DataError, match=message):
            model.check_call_inputs(inputs)
    labels = masks * np.where(np.arange(16) < 9, 2, 255)
    model.check_labels(labels, images)
    np.testing.assert_equal(*(model.predict_on_batch([images, mask]) for mask in (labels, masks)))


def test_validation_logs_the_loss(run):
    model = run.recipe.override({"model.stages": ["coarse"], "model.l1_weight": 3}).build()
    split = ImageSplit(np.stack([IMAGE[:8, :8], IMAGE[8:16, :8]]).__getitem__, np.arange(2))
    logs = InpaintExaminer(model, Dataset(split, split, ""), 2).validate()
    assert logs.keys() == {"val_loss", "val_l1", "val_psnr", "val_hole_psnr"}
    outputs = model.preview(split.read_evenly_spaced(2))
    assert logs["val_loss"] == pytest.approx(
        3 * np.abs(outputs["result"] - outputs["target"]).mean(), rel=1e-4
    )
