"""Pairing files, and preserving depth and metadata through inpainting."""

import re
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from kzoo.core.errors import DataError, RunError
from kzoo.data import read_image
from kzoo.data.encoders import choose_suffix, write_stored_image
from kzoo.data.images import read_stored_image, render_stored
from kzoo.data.listing import find_images
from kzoo.models.inpaint.files import FilePair, pair_files
from kzoo.models.inpaint.inference import inpaint_samples
from kzoo.models.inpaint.tiling import inpaint_tiled
from tests.inpaint.test_inference import IMAGE, MASK, MASK_UINT8, save_image

pytestmark = pytest.mark.once

INTENSITY = np.random.default_rng(0).random((*MASK.shape, 4))
PREDICTION = 0.8


def quantize(max_value, channel_count, dtype="uint16"):
    return np.rint(max_value * INTENSITY[..., :channel_count]).astype(dtype).squeeze()


def inpaint_file(input_name, output_name):
    """Runs the command's steps with a network that predicts the intensity `PREDICTION`."""

    def inpaint_rgb(rgb):
        rgb[MASK] = 255 * PREDICTION if rgb.dtype == np.uint8 else PREDICTION

    save_image("mask.png", MASK_UINT8)
    image, mask = FilePair("", Path(input_name), Path("mask.png")).read()
    write_stored_image(Path(output_name), inpaint_samples(image, mask, inpaint_rgb))


def list_pairs(images, masks):
    pairs = pair_files(*find_images(Path(images)), Path(masks))
    return {pair.image_path.as_posix(): pair.mask_path.as_posix() for pair in pairs}


@pytest.mark.parametrize("max_value", [1023, 4095, 65535])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
@pytest.mark.parametrize("output", ["output.png", "output.tif"])
def test_16_bit_samples_are_preserved(max_value, channel_count, output):
    samples = quantize(max_value, channel_count)
    samples[3, 5] = 65535  # a saturated pixel in the mask does not determine the scale
    imagecodecs.imwrite("input.png", samples)
    inpaint_file("input.png", output)
    actual = imagecodecs.imread(output)
    np.testing.assert_array_equal(actual[~MASK], samples[~MASK], strict=True)
    np.testing.assert_allclose(np.atleast_3d(actual)[MASK, :3], PREDICTION * max_value, atol=0.51)


@pytest.mark.parametrize(
    ("samples", "options", "expected_value", "suffix"),
    [
        (quantize(4095, 1), {"bitspersample": 12}, 3276, ".tif"),
        (quantize(1023, 3), {"bitspersample": 10, "photometric": "rgb"}, 818, ".tif"),
        (quantize(15, 1, "uint8"), {"bitspersample": 4}, 12, ".png"),
        (quantize(1, 1, "bool"), {"photometric": "miniswhite"}, 0, ".png"),
        (quantize(255, 1, "uint8"), {"photometric": "miniswhite"}, 51, ".png"),
        (quantize(65535, 1), {"photometric": "miniswhite"}, 13107, ".tif"),
        (quantize(1000, 1), {"extratags": [(281, "H", 1, 4095)]}, 3276, ".tif"),
        (quantize(65535, 1, "int32"), {}, 52428, ".tif"),
        (quantize(255, 4, "uint8"), {"photometric": "separated"}, 51, ".tif"),
        (INTENSITY[..., 0].astype("float32"), {}, PREDICTION, ".tif"),
        (INTENSITY[..., :3], {"photometric": "rgb"}, PREDICTION, ".tif"),
    ],
)
def test_tiff_samples_and_resolution_are_preserved(samples, options, expected_value, suffix):
    tifffile.imwrite("input.tif", samples, resolution=(100, 50), resolutionunit=3, **options)
    assert choose_suffix(read_stored_image("input.tif")) == suffix
    inpaint_file("input.tif", "output.tif")
    with tifffile.TiffFile("input.tif") as before, tifffile.TiffFile("output.tif") as after:
        for name in ("bitspersample", "photometric"):
            assert getattr(after.pages.first, name) == getattr(before.pages.first, name)
        assert after.pages.first.get_resolution("centimeter") == pytest.approx((100, 50))
        actual = after.asarray()
    np.testing.assert_array_equal(actual[~MASK], samples[~MASK], strict=True)
    np.testing.assert_allclose(actual[MASK], expected_value, rtol=1e-6)
    np.testing.assert_equal(read_image("output.tif")[~MASK], read_image("input.tif")[~MASK])

    if samples.dtype.kind == "f":
        with pytest.raises(RunError, match="PNG cannot store float"):
            inpaint_file("input.tif", "output.png")
        return
    inpaint_file("input.tif", "output.png")
    np.testing.assert_equal(read_image("output.png"), read_image("output.tif"))
    with Image.open("output.png") as image:
        assert image.info["dpi"] == pytest.approx((254, 127))


@pytest.mark.parametrize("mode", ["1", "P", "LA", "I;16"])
@pytest.mark.parametrize("output", ["output.png", "output.tif"])
def test_pillow_modes_and_metadata_are_preserved(mode, output):
    image = Image.fromarray(quantize(4095, 1)) if mode == "I;16" else Image.fromarray(IMAGE)
    image.convert(mode).save("input.png", dpi=(600, 300), icc_profile=b"profile")
    inpaint_file("input.png", output)
    with Image.open("input.png") as expected, Image.open(output) as actual:
        assert (actual.mode, actual.info["icc_profile"]) == (mode, b"profile")
        assert actual.info["dpi"] == pytest.approx((600, 300), abs=0.02)
        np.testing.assert_equal(np.asarray(actual)[~MASK], np.asarray(expected)[~MASK])
    np.testing.assert_equal(read_image(output)[~MASK], read_image("input.png")[~MASK])
    if mode == "P":  # the web palette contains 0.8
        np.testing.assert_equal(read_image(output)[MASK], 204)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_stored_image_is_exif_transposed(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(IMAGE[:4, :6]).save("image", format, exif=exif, subsampling="4:4:4")
    actual = render_stored(read_stored_image("image"))
    np.testing.assert_allclose(actual, read_image("image"), atol=2)


def test_10_bit_avif_is_read_at_its_depth():
    Path("a.avif").write_bytes(imagecodecs.avif_encode(quantize(1023, 3), 100, bitspersample=10))
    image = read_stored_image("a.avif")
    assert image.max_value == 1023
    np.testing.assert_equal(image.samples, quantize(1023, 3))


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png", "a.webp"])
def test_multi_page_file_is_rejected(name):
    save_image(name, IMAGE, save_all=True, append_images=[Image.fromarray(255 - IMAGE)])
    with pytest.raises(DataError, match="has 2 pages or frames"):
        inpaint_file(name, "output.tif")


def test_mpo_and_tiff_thumbnail_are_single_images():
    save_image("a.jpg", IMAGE, format="MPO", save_all=True, append_images=[Image.fromarray(IMAGE)])
    tifffile.imwrite("a.tif", IMAGE)
    tifffile.imwrite("a.tif", IMAGE[::2, ::2], append=True, subfiletype=1)
    for name in ("a.jpg", "a.tif"):
        np.testing.assert_equal(read_stored_image(name).samples, read_image(name))


def test_float_image_is_inpainted_at_several_scales():
    region = np.pad(np.ones((100, 100), bool), 20)
    image = np.full((*region.shape, 3), 0.123456, "float32")
    inpaint_tiled(image, region, lambda window, mask: np.full_like(window, window[~mask][0]), 64, 8)
    np.testing.assert_allclose(image, 0.123456, rtol=1e-5)


@pytest.mark.parametrize(
    ("images", "masks", "expected", "other_files"),
    [
        ("d", "d", {"d/a.png": "d/a_mask.png"}, ["d/orphan_mask.png"]),
        ("d", "d", {"d/face_mask.png": "d/face_mask_mask.png"}, []),
        ("d", "d", {"d/images/a.png": "d/masks/a.png"}, []),
        ("d", "d/labels", {"d/a.png": "d/labels/a.png"}, []),
        ("d/images", "d", {"d/images/a.png": "d/a.png"}, []),
        ("d/a.png", "d", {"d/a.png": "d/mask_a.png"}, ["d/a.tif"]),
        ("d", "d/m.png", {"d/a.png": "d/m.png", "d/b.png": "d/m.png"}, []),
        ("d", "m", {"d/a.png": "m/a.png"}, ["d/a_mask.png"]),
        ("d", "m", {"d/face_mask.png": "m/face_mask.png"}, []),
    ],
)
def test_masks_are_not_images(images, masks, expected, other_files):
    for name in [*expected, *expected.values(), *other_files]:
        save_image(name, MASK_UINT8)
    assert list_pairs(images, masks) == expected


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("d", "d"),
        ("d", "."),
        ("d", "d/a.png"),
        ("d/a.png", "d/a.png"),
        ("d/a.png", "d"),
        ("d", "symbolic"),
        ("d", "hard"),
        ("d/a.png", "hard/a.png"),
        ("d", "copy"),
    ],
)
def test_image_is_not_its_own_mask(images, masks):
    save_image("d/a.png", 255 - MASK_UINT8)
    if masks == "symbolic":
        Path(masks).symlink_to("d")
    elif masks.startswith("hard"):
        Path("hard").mkdir()
        Path("hard/a.png").hardlink_to("d/a.png")
    elif masks == "copy":
        shutil.copytree("d", "copy")
    with pytest.raises(DataError, match=f"its own mask|{re.escape('a.png has none')}"):
        pair_files(*find_images(Path(images)), Path(masks))[0].read()
