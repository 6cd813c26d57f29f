"""Decoding gives the same image for every format, orientation and color space."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms
from skimage import transform

from kzoo.core.errors import DataError
from kzoo.data import read_image
from kzoo.data.images import fit_image
from kzoo.visualization import make_grid

pytestmark = pytest.mark.once

ROWS, COLUMNS = np.mgrid[:24, :40]
GRADIENT = np.stack([ROWS * 10, COLUMNS * 6, 250 - ROWS * 4 - COLUMNS * 3], -1).astype("uint8")


def write_png(path, width, height, depth, color_type, rows, color_key=b""):
    """Writes the PNG variants that Pillow cannot write."""

    def make_chunk(chunk_type, body):
        checksum = zlib.crc32(chunk_type + body)
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", checksum)

    chunks = [
        make_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, 0)),
        make_chunk(b"tRNS", color_key) if color_key else b"",
        make_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))),
        make_chunk(b"IEND", b""),
    ]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    return path


@pytest.mark.parametrize(
    ("format", "mode", "options", "tolerance"),
    [
        ("PNG", "RGB", {}, 0),
        ("BMP", "RGB", {}, 0),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}, 0),
        ("TIFF", "CMYK", {}, 0),
        ("WEBP", "RGBA", {"lossless": True}, 0),
        ("JPEG", "RGB", {"quality": 98, "subsampling": 0, "progressive": True}, 4),
        ("JPEG", "CMYK", {"quality": 98, "subsampling": 0}, 4),
        ("GIF", "RGB", {}, 16),
        ("PNG", "RGB", {"icc_profile": b"not a profile"}, 0),
        ("JPEG", "RGB", {"quality": 98, "subsampling": 0, "exif": b"Exif\0\0II*\0\xff\xff"}, 4),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_format_is_detected_from_content(tmp_path, format, mode, options, tolerance):
    Image.fromarray(GRADIENT).convert(mode).save(tmp_path / "a.jpg", format, **options)
    image = read_image(tmp_path / "a.jpg")
    assert image.dtype == np.uint8
    np.testing.assert_allclose(image, GRADIENT, atol=tolerance)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, format, orientation):
    transposed = GRADIENT.swapaxes(0, 1)
    stored = [
        GRADIENT,
        GRADIENT[:, ::-1],
        GRADIENT[::-1, ::-1],
        GRADIENT[::-1],
        transposed,
        transposed[::-1],
        transposed[::-1, ::-1],
        transposed[:, ::-1],
    ][orientation - 1]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    options = {} if format == "TIFF" else {"quality": 98, "subsampling": 0, "lossless": True}
    Image.fromarray(stored).save(tmp_path / "a", format, exif=exif, **options)
    np.testing.assert_allclose(read_image(tmp_path / "a"), GRADIENT, atol=5)


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (np.array([0, 32896, 65535], "<u2"), "a.png"),
        (np.array([0, 32896, 65535], ">u2"), "a.tif"),
        (np.array([0, 32896, 65535], "int32"), "a.tif"),
        (np.array([0, 0.502, 1], "float32"), "a.tif"),
    ],
)
def test_high_depth_grayscale_is_scaled_without_clipping(values, name):
    Image.fromarray(values[None]).save(name)
    assert read_image(name)[0].tolist() == [[0] * 3, [128] * 3, [255] * 3]


def test_transparency_is_composited_over_white(tmp_path):
    Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 128]]], "uint8")).save("rgba.png")
    Image.fromarray(np.array([[[0, 0], [0, 128]]], "uint8")).save("la.png")
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([0, 0, 0, 127, 127, 127])
    palette.save("palette.gif", transparency=0, optimize=False)
    palette.save("palette.png", transparency=0)
    write_png(tmp_path / "gray16.png", 2, 1, 16, 0, [b"\x10\0\x7f\x7f"], b"\x10\0")
    write_png(tmp_path / "rgb16.png", 2, 1, 16, 2, [b"\x10\0" * 3 + b"\x7f\x7f" * 3], b"\x10\0" * 3)
    for path in tmp_path.iterdir():
        assert read_image(path)[0].tolist() == [[255] * 3, [127] * 3], path.name
    gray4 = write_png(tmp_path / "gray4.png", 2, 1, 4, 0, [b"\x37"], b"\0\3")
    assert read_image(gray4)[0, :, 0].tolist() == [255, 7 * 17]


def test_color_profile_is_converted_to_srgb():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    renamed = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    Image.fromarray(GRADIENT).save("a.png", icc_profile=renamed)
    np.testing.assert_allclose(read_image("a.png"), GRADIENT[..., ::-1], atol=1)


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda b: b"", "empty"),
        (lambda b: b[: len(b) - 60], "truncated"),
        (lambda b: b"<html>", "not an image"),
    ],
)
def test_corrupt_file_error_names_the_file(tmp_path, corrupt, reason):
    path = tmp_path / "holiday.jpg"
    Image.fromarray(GRADIENT).save(path)
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(DataError, match=f"holiday.jpg: .*{reason}"):
        read_image(path)


@pytest.mark.parametrize("size", [16_000, 100_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_rejects_over_250_megapixels_before_decoding(tmp_path, size):
    with pytest.raises(DataError, match=r"huge\.png: it is over 250 megapixels"):
        read_image(write_png(tmp_path / "huge.png", size, size, 1, 0, []))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_downsampling_is_antialiased(name):
    stripes = np.tile(np.array([0, 255], "uint8"), (1000, 500))
    Image.fromarray(stripes).save(name)
    np.testing.assert_allclose(read_image(name, (7, 7, 1)), 127.5, atol=3)


def test_celeba_center_crop_removes_20_rows_at_each_end():
    face = transform.resize(GRADIENT, (218, 178), preserve_range=True).astype("uint8")
    expected = transform.resize(face[20:-20], (32, 32), anti_aliasing=True, preserve_range=True)
    face[:20] = face[-20:] = 255
    np.testing.assert_allclose(fit_image(face, (32, 32, 3)), expected, atol=2)


@given(*[st.integers(1, 40)] * 4, st.sampled_from([(1, 3), (3, 1), (4, 3), (1, 1), (3, 3), (5, 5)]))
def test_constant_image_resizes_to_any_shape(height, width, new_height, new_width, channels):
    image = np.full((height, width, channels[0]), 90, "uint8")
    if channels[0] == 4:
        image[..., 3] = 255
    shape = (new_height, new_width, channels[1])
    np.testing.assert_array_equal(fit_image(image, shape), np.full(shape, 90, "uint8"), strict=True)


def test_grid_contains_every_image():
    grid = make_grid(np.arange(5, dtype="uint8").reshape(5, 1, 1, 1))
    assert grid[30::66, 30::66, 0].tolist() == [[0, 1, 2], [3, 4, 255]]
