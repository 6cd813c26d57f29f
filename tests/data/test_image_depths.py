"""Pixel values are independent of the container, and valid files are not reported as corrupt."""

import io
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from kzoo.core.errors import DataError
from kzoo.data.images import UnsupportedImageError, decode_image, infer_bit_depth, read_image
from tests.data.test_images import write_png

pytestmark = pytest.mark.once

INTENSITY = np.random.default_rng(0).random((6, 10, 3))
INTENSITY[0, 0], INTENSITY[0, 1] = 0, 1


def quantize(max_value, channel_count=3):
    samples = np.rint(INTENSITY * max_value).astype("uint8" if max_value < 256 else "uint16")
    return samples if channel_count == 3 else samples[..., 0]


def assert_displayed(actual, intensity):
    expected = np.broadcast_to(np.atleast_3d(255 * intensity), actual.shape)
    assert actual.dtype == np.uint8
    np.testing.assert_allclose(actual, expected, atol=0.501)


def write_packed_tiff(path, samples, bit_depth, photometric):
    """Writes an uncompressed TIFF from the specification, without a TIFF library."""
    height, width, channel_count = np.atleast_3d(samples).shape
    bits = samples.reshape(height, -1, 1) >> np.arange(bit_depth)[::-1] & 1
    strip = np.packbits(bits.reshape(height, -1), axis=1).tobytes()
    tags = {256: width, 257: height, 258: bit_depth, 259: 1, 262: photometric, 273: 122}
    tags |= {277: channel_count, 278: height, 279: len(strip)}
    entries = b"".join(struct.pack(">HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    Path(path).write_bytes(b"MM\0*" + struct.pack(">IH", 8, 9) + entries + bytes(4) + strip)


def write_netpbm(path, samples, max_value, is_ascii=False):
    grayscale_magic = 2 if is_ascii else 5
    magic = grayscale_magic if samples.ndim == 2 else grayscale_magic + 1
    header = f"P{magic}\n# comment\n{samples.shape[1]} {len(samples)}\n{max_value}\n".encode()
    binary = samples.astype(samples.dtype.newbyteorder(">")).tobytes()
    Path(path).write_bytes(
        header + (" ".join(map(str, samples.flat)).encode() if is_ascii else binary)
    )


def encode_tiff(samples, **options):
    tifffile.imwrite(buffer := io.BytesIO(), samples, **options)
    return buffer.getvalue()


def encode_with_pillow(format):
    Image.fromarray(quantize(255)).resize((32, 32)).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


@pytest.mark.parametrize("bit_depth", [1, 2, 4, 6, 8, 10, 12, 14, 16])
@pytest.mark.parametrize("photometric", [0, 1, 2])
def test_tiff_depth_and_polarity(bit_depth, photometric):
    max_value = 2**bit_depth - 1
    samples = quantize(max_value, 3 if photometric == 2 else 1)
    write_packed_tiff("a.tif", samples, bit_depth, photometric)
    actual, max_sample = decode_image("a.tif", bit_depth=None if bit_depth == 16 else 8)
    assert_displayed(actual, samples / max_value if photometric else 1 - samples / max_value)
    assert max_sample == (65535 if bit_depth == 16 else None)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_float_tiff(dtype):
    samples = INTENSITY.astype(dtype)
    tifffile.imwrite("gray.tif", samples[..., 0], photometric="miniswhite")
    tifffile.imwrite("rgb.tif", samples, photometric="rgb")
    assert_displayed(read_image("gray.tif"), 1 - samples[..., 0].astype(float))
    assert_displayed(read_image("rgb.tif"), samples.astype(float))


@pytest.mark.parametrize(("tag_value", "max_value"), [(4095, 4095), (1000, 65535), (255, 65535)])
def test_max_sample_value_applies_only_if_it_is_a_depth(tag_value, max_value):
    tifffile.imwrite("a.tif", quantize(1000, 1), extratags=[(281, "H", 1, tag_value)])
    assert_displayed(read_image("a.tif"), quantize(1000, 1) / max_value)


@pytest.mark.parametrize("max_value", [1, 15, 255, 1000, 4095, 65535])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("is_ascii", [False, True])
def test_netpbm_max_value(max_value, channel_count, is_ascii):
    write_netpbm("a.pnm", samples := quantize(max_value, channel_count), max_value, is_ascii)
    actual, max_sample = decode_image("a.pnm")
    assert_displayed(actual, samples / max_value)
    assert max_sample == (65535 if max_value == 65535 else None)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_data_depth_in_16_bit_containers(bit_depth, channel_count):
    max_value = 2**bit_depth - 1
    samples = quantize(max_value, channel_count).astype("uint16")
    for name, alpha in [("full_alpha.png", 65535), ("data_alpha.png", max_value)]:
        with_alpha = np.dstack([samples, np.full(samples.shape[:2], alpha, "uint16")])
        imagecodecs.imwrite(name, with_alpha)
    imagecodecs.imwrite("a.png", samples)
    tifffile.imwrite("a.tif", samples, compression="lzw", byteorder=">")
    tifffile.imwrite("int32.tif", samples.astype("int32"), photometric=1 + (channel_count == 3))
    write_netpbm("a.pnm", samples, 65535)
    for path in Path().glob("*.*"):
        actual, max_sample = decode_image(path, bit_depth=bit_depth)
        assert_displayed(actual, samples / max_value)
        assert max_sample == max_value
        assert infer_bit_depth(max_sample) == bit_depth
    assert_displayed(read_image("a.png"), samples / 65535)


def test_interlaced_16_bit_png():
    data = bytearray(
        write_png(Path("a.png"), 1, 1, 16, 2, [struct.pack(">3H", 1023, 0, 341)]).read_bytes()
    )
    data[28] = 1  # one pixel is stored identically with and without interlacing
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert read_image(io.BytesIO(data), bit_depth=10).tolist() == [[[255, 0, 85]]]


def test_bit_depth_clips_and_ignores_8_bit_files():
    Image.fromarray(np.array([[341, 1023, 5000]], "uint16")).save("deep.png")
    Image.fromarray(np.array([[3, 100]], "uint8")).save("shallow.png")
    assert read_image("deep.png", (1, 3, 1), 10).ravel().tolist() == [85, 255, 255]
    actual, max_sample = decode_image("shallow.png", (1, 2, 1), 10)
    assert (actual.ravel().tolist(), max_sample) == ([3, 100], None)
    assert [infer_bit_depth(value) for value in (0, 256, 1024, 4096, 16384)] == [8, 10, 12, 14, 16]
    with pytest.raises(DataError, match="bit_depth=17"):
        read_image("deep.png", bit_depth=17)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("1", "group3"),
        ("1", "group4"),
        ("1", "tiff_ccitt"),
        ("L", "packbits"),
        ("LA", "tiff_adobe_deflate"),
        ("P", "tiff_lzw"),
        ("PA", "raw"),
        ("RGB", "jpeg"),
        ("RGBA", "raw"),
        ("CMYK", "jpeg"),
        ("YCbCr", "jpeg"),
        ("LAB", "raw"),
    ],
)
def test_8_bit_tiff_matches_libtiff(mode, compression):
    image = Image.fromarray(quantize(255))
    image = image.convert("P") if mode == "PA" else image
    image.convert(mode).save("a.tif", compression=compression)
    with Image.open("a.tif") as expected:
        np.testing.assert_allclose(read_image("a.tif"), expected.convert("RGB"), atol=1)


def test_planar_premultiplied_tiff():
    alpha = INTENSITY[..., :1]
    samples = np.rint(65535 * np.dstack([INTENSITY * alpha, alpha])).astype("uint16")
    options = {"photometric": "rgb", "planarconfig": "separate", "extrasamples": ["assocalpha"]}
    tifffile.imwrite("a.tif", np.moveaxis(samples, 2, 0), compression="zstd", **options)
    np.testing.assert_allclose(read_image("a.tif"), 255 * (INTENSITY * alpha + 1 - alpha), atol=1.5)


@pytest.mark.parametrize(
    ("encode", "cause"),
    [
        (lambda: b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64), "HEIC"),
        (lambda: imagecodecs.jpegxl_encode(quantize(255)), "JPEG XL"),
        (lambda: encode_with_pillow("JPEG2000"), "JPEG 2000"),
        (lambda: encode_with_pillow("ICO"), "ICO"),
        (lambda: encode_with_pillow("TGA"), "TGA"),
        (lambda: b'<?xml version="1.0"?>\n<!-- logo -->\n<svg width="1"/>', "SVG"),
        (lambda: b"8BPS\0\1" + bytes(64), "Photoshop"),
        (lambda: imagecodecs.jpeg8_encode(quantize(4095), bitspersample=12), "12-bit JPEG"),
        (lambda: imagecodecs.jpegls_encode(quantize(255)), "JPEG-LS"),
        (lambda: encode_tiff(np.zeros((6, 8, 9), "uint16"), planarconfig="contig"), "9 channels"),
        (lambda: encode_tiff(np.zeros((6, 8), "complex64")), "SampleFormat=6"),
        (lambda: encode_tiff(np.float32([[0, 300]])), r"span 0\.\.300, and only 0\.\.1 "),
        (lambda: encode_tiff(np.int16([[-1000, 300]])), r"span -1000\.\.300"),
        (
            lambda: encode_tiff(quantize(255)).replace(
                struct.pack("<HHIH", 259, 3, 1, 1), struct.pack("<HHIH", 259, 3, 1, 34661)
            ),
            "compression JBIG",
        ),
    ],
)
def test_unsupported_file_is_not_reported_as_corrupt(encode, cause):
    Path("a.jpg").write_bytes(encode())
    with pytest.raises(UnsupportedImageError, match=f"a.jpg: .*{cause}") as raised:
        read_image("a.jpg")
    assert "corrupt" not in str(raised.value)


@pytest.mark.parametrize(
    "encode",
    [
        lambda: encode_with_pillow("JPEG"),
        lambda: encode_with_pillow("AVIF"),
        lambda: encode_with_pillow("TIFF"),
        lambda: encode_tiff(quantize(65535), compression="lzw"),
        lambda: encode_tiff(np.tile(quantize(255), (9, 9, 1)), compression="jpeg"),
        lambda: encode_tiff(
            np.tile(quantize(255), (9, 9, 1)),
            compression="jpeg",
            photometric=2,
            compressionargs={"outcolorspace": "rgb"},
        ),
        lambda: imagecodecs.png_encode(quantize(65535)),
        lambda: b"P6 10 6 1023 " + quantize(1023).astype(">u2").tobytes(),
    ],
)
@pytest.mark.parametrize("fraction", [0.05, 0.8])
def test_truncated_file_is_not_reported_as_unsupported(encode, fraction):
    data = encode()
    Path("a.png").write_bytes(data[: int(fraction * len(data))])
    with pytest.raises(DataError, match=r"a\.png") as raised:
        read_image("a.png")
    assert not isinstance(raised.value, UnsupportedImageError)


def test_short_tiff_strip_is_not_padded(caplog):
    data = encode_tiff(quantize(65535), compression="lzw")
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        (byte_count,) = tiff.pages.first.databytecounts
    entries = (struct.pack("<HHII", 279, 4, 1, count) for count in (byte_count, byte_count // 2))
    with pytest.raises(DataError, match="TIFF data is corrupt"):
        read_image(io.BytesIO(data.replace(*entries)))
    assert not caplog.records
