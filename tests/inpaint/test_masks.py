"""Labels and faint scratches are masked. Soft edges, noise and ringing are not."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from kzoo.models.inpaint.files import FilePair
from kzoo.models.inpaint.masks import binarize_mask

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:.*(transparency|context)")]

SIZE = (48, 64)
LABELS = np.zeros(SIZE, "uint8")
LABELS[4:14, 4:14], LABELS[8:20, 14:30], LABELS[30, 5:50], LABELS[40, 60] = 1, 2, 3, 1
ROWS, COLUMNS = np.indices(SIZE)
DISC = np.hypot(ROWS - 21, COLUMNS - 19) < 11


def read_mask_file(mask, name="mask.png", invert=False, **options):
    Image.fromarray(np.full((*SIZE, 3), 90, "uint8")).save("image.png")
    (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(name, **options)
    return FilePair("", Path("image.png"), Path(name)).read(invert)[1]


def render_resized_scratch(line, factor, resample):
    """Returns a downsampled disc and scratch, and the pixels that the scratch mostly crosses."""
    scratch = Image.new("L", (factor * SIZE[1], factor * SIZE[0]))
    ImageDraw.Draw(scratch).line([factor * value + 1 for value in line], fill=255)
    coverage = np.asarray(scratch).reshape(SIZE[0], factor, -1, factor).sum((1, 3)) / 255
    mask = np.maximum(scratch, np.kron(DISC, np.full((factor, factor), 255, "uint8")))
    return np.asarray(Image.fromarray(mask).resize(SIZE[::-1], resample)), coverage > factor / 2


@pytest.mark.parametrize(
    "values",
    [
        np.uint8([0, 1, 2, 3]),
        np.uint8([0, 1, 255, 20]),
        np.uint8([0, 85, 170, 255]),
        np.uint16([0, 1, 300, 65535]),
        np.int64([0, 26001, 7, 10**6]),
        np.float32([0, 0.1, 0.4, 1]),
        np.uint8([[0, 0, 0], [0, 0, 9], [128, 0, 0], [224, 224, 192]]),
        np.uint8([[0, 0, 0, 0], [0, 0, 9, 255], [128, 0, 0, 255], [224, 224, 192, 255]]),
    ],
)
def test_every_label_is_masked(values):
    np.testing.assert_equal(binarize_mask(values[LABELS], SIZE), LABELS > 0)
    np.testing.assert_equal(binarize_mask(values[LABELS], SIZE, invert=True), LABELS == 0)


def test_labels_with_void_border_may_cover_most_of_the_mask():
    labels = np.pad(np.pad(np.ones((40, 56), "uint8"), 1, constant_values=255), 3)
    np.testing.assert_equal(binarize_mask(labels, SIZE), labels > 0)


@pytest.mark.parametrize(
    "palette",
    [
        [0, 0, 0, 128, 0, 0, 0, 0, 20, 224, 224, 192],
        [68, 1, 84, 49, 104, 142, 53, 183, 121, 253, 231, 37],
        [0] * 12,
    ],
)
def test_palette_label_file(palette):
    mask = Image.fromarray(LABELS)
    mask.putpalette(palette)
    np.testing.assert_equal(read_mask_file(mask), LABELS > 0)


@pytest.mark.parametrize("name", ["mask.png", "mask.tif", "mask.pgm"])
def test_16_bit_label_file(name):
    np.testing.assert_equal(read_mask_file(np.uint16([0, 1, 2, 900])[LABELS], name), LABELS > 0)


@pytest.mark.parametrize("line", [(33, 12, 33, 30), (19, 21, 62, 44), (55, 2, 60, 45)])
@pytest.mark.parametrize("factor", [4, 10])
@pytest.mark.parametrize("resample", ["BOX", "BILINEAR", "LANCZOS"])
def test_faint_scratch_next_to_bright_blob(line, factor, resample):
    mask, scratch = render_resized_scratch(line, factor, Image.Resampling[resample])
    transparent = np.dstack([np.zeros_like(mask), mask])
    for actual in (
        binarize_mask(mask, SIZE),
        binarize_mask(255 - mask, SIZE, invert=True),
        binarize_mask(transparent, SIZE),
    ):
        assert actual[scratch | DISC].all()
        assert not actual[~ndimage.maximum_filter(scratch | DISC, 5)].any()


@pytest.mark.parametrize("quality", [30, 75, 95, 100])
@pytest.mark.parametrize("expected", [DISC, LABELS > 0, (COLUMNS > 10) & (COLUMNS < 27)])
def test_jpeg_ringing_is_not_masked(quality, expected):
    np.testing.assert_equal(
        read_mask_file(expected * np.uint8(255), "mask.jpg", quality=quality), expected
    )


@pytest.mark.parametrize("quality", [30, 75, 90])
def test_ringing_is_recognized_in_a_decoded_array(quality):
    Image.fromarray(DISC * np.uint8(255)).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    np.testing.assert_equal(binarize_mask(Image.open(buffer), SIZE), DISC)


def test_faint_scratch_in_jpeg():
    mask, scratch = render_resized_scratch((33, 12, 36, 40), 4, Image.Resampling.BOX)
    actual = read_mask_file(mask, "mask.jpg")
    assert actual[scratch].all()
    assert not actual[~ndimage.maximum_filter(scratch | DISC, 3)].any()


def test_background_noise_is_not_masked():
    noisy = np.random.default_rng(0).normal(255 * DISC, 3).clip(0, 255).astype("uint8")
    np.testing.assert_equal(binarize_mask(noisy, SIZE), DISC)
