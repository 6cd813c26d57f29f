"""The fast paths of the input pipeline give the same batches as direct implementations."""

import dataclasses
import io
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin

from kzoo.core.errors import DataError
from kzoo.data import Data, cubes, images, read_image, sources
from kzoo.data.dataset import compute_digest
from kzoo.data.loader import PrefetchIterator, generate_shuffled_indices
from kzoo.data.plain_images import decode_plain_image

pytestmark = pytest.mark.once

PIXELS = np.random.default_rng(0).integers(0, 256, (37, 50, 3), "uint8")


def encode_image(image_format, **options):
    Image.fromarray(PIXELS).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def assert_matches_general_path(data, shape):
    def read_pixels_or_error():
        try:
            return read_image(io.BytesIO(data), shape)
        except DataError as error:
            return type(error)

    actual = read_pixels_or_error()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "decode_plain_image", lambda *args: None)
        np.testing.assert_equal(actual, read_pixels_or_error())


@pytest.mark.parametrize("shape", [None, (37, 50, 3), (5, 5, 3), (4, 4, 3), (9, 16, 1)])
@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("PNG", {}),
        ("JPEG", {"quality": 5}),
        ("JPEG", {"subsampling": 0, "optimize": True}),
        ("JPEG", {"subsampling": 1, "restart_marker_blocks": 2}),
    ],
)
def test_plain_image_matches_pillow(image_format, options, shape):
    data = encode_image(image_format, **options)
    actual = decode_plain_image(io.BytesIO(data), np.inf)
    np.testing.assert_array_equal(actual, np.array(Image.open(io.BytesIO(data))), strict=True)
    assert_matches_general_path(data, shape)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
@given(start=st.floats(0, 1), length=st.integers(0, 9000), replacement=st.binary(max_size=3))
def test_corrupt_image_matches_pillow(image_format, start, length, replacement):
    data = encode_image(image_format)
    offset = int(start * len(data))
    assert_matches_general_path(data[:offset] + replacement + data[offset + length :], None)


def test_orientation_after_png_pixels_is_applied():
    exif, chunk, data = Image.Exif(), io.BytesIO(), encode_image("PNG")
    exif[ExifTags.Base.Orientation] = 2
    PngImagePlugin.putchunk(chunk, b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
    actual = read_image(io.BytesIO(data[:-12] + chunk.getvalue() + data[-12:]))
    np.testing.assert_equal(actual, PIXELS[:, ::-1])


def test_crops_match_a_new_generator_for_each_epoch_and_crop():
    photos = np.stack([PIXELS, PIXELS[::-1], 255 - PIXELS])
    split = dataclasses.replace(sources.read_source(Data(source=photos), None).train, crop_size=8)
    expected = []
    for epoch in range(40):
        rng = np.random.RandomState([7, epoch])
        for index, seed in zip(rng.permutation(3), rng.randint(2**31, size=3), strict=True):
            top, left = np.random.RandomState(seed).randint([30, 43])
            expected.append(photos[index, top : top + 8, left : left + 8])
    with PrefetchIterator(split, generate_shuffled_indices(split, 4, 7, 0), slice(None)) as batches:
        np.testing.assert_equal(
            np.concatenate([x for (x,) in itertools.islice(batches, 30)]), expected
        )


@pytest.mark.parametrize(
    ("source", "size", "expected"),
    [
        ("cubes", 64, "bcc92d66596179f6"),
        ("cubes:antialias=true", 16, "3e8f7bce0453d803"),
        ("cubes:parts=12,colours=3", 33, "ec00774a8a54eda4"),
    ],
)
def test_cube_pixels_are_stable(source, size, expected):
    """A run resumes exactly only if each scene renders to the same pixels."""
    rendered, _ = cubes.Cubes.named(source).draw(np.arange(6), size, np.tile(np.arange(6), (6, 1)))
    assert compute_digest([rendered.tobytes()]) == expected


def test_shadow_culling_changes_no_pixel(monkeypatch):
    arguments = np.arange(20), 32, np.tile(np.arange(6), (20, 1))
    actual = cubes.Cubes(parts=9).draw(*arguments)
    monkeypatch.setattr(cubes, "_find_shadowable_faces", lambda centers: True)
    np.testing.assert_equal(actual, cubes.Cubes(parts=9).draw(*arguments))
