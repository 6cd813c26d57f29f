"""Metrics depend on pixel values and the stated range, never on the dtype or the key names."""

import numpy as np
import pytest
from skimage import metrics as skimage_metrics

from kzoo.core.errors import ConfigError, DataError
from kzoo.metrics import FeatureNetwork, compare, ms_ssim, psnr, ssim, statistics_of
from kzoo.metrics.image_source import open_sampler

pytestmark = pytest.mark.once

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 2, 2, 1), "uint8")
BINARY = PIXELS // 128
INTEGER_DTYPES = ["uint8", "int16", "uint16", "int64"]


class PixelFeatures(FeatureNetwork):
    """Returns its input, so that the features are the pixels that a network would receive."""

    def __init__(self):
        super().__init__("pixels", (2, 2, 1), "", "")

    def run(self, pixels):
        return pixels.reshape(len(pixels), -1)


def get_pixels(source, value_range=None):
    features = statistics_of(source, PixelFeatures(), value_range=value_range, cache=True).features
    return features.reshape(-1, 2, 2, 1)


@pytest.mark.parametrize("dtype", [*INTEGER_DTYPES, "bool", "float16", "float64"])
@pytest.mark.parametrize(
    ("value_range", "scale"), [(None, 255), ((0, 1), 255), ((-1, 1), 255), ((0, 255), 1)]
)
def test_binary_images(dtype, value_range, scale):
    images = BINARY.astype(dtype)
    np.testing.assert_equal(get_pixels(images, value_range), scale * BINARY)
    samples = open_sampler(lambda count, seed: images, len(images), 0, value_range)
    np.testing.assert_equal(get_pixels(samples), scale * BINARY)


@pytest.mark.parametrize("dtype", [*INTEGER_DTYPES, "float32"])
def test_stated_range_applies_to_every_dtype(dtype):
    images = (PIXELS // 16).astype(dtype)
    np.testing.assert_equal(get_pixels(images, (0, 15)), PIXELS // 16 * 17)
    np.testing.assert_equal(get_pixels(images), PIXELS // 16)
    with pytest.raises(DataError, match=r"stated range \[0, 15\]"):
        get_pixels(PIXELS.astype(dtype), (0, 15))
    with pytest.raises(DataError, match="finite"):
        get_pixels(images, (15, 0))


@pytest.mark.parametrize(
    ("value_range", "dtype"),
    [((-1, 1), "uint8"), ((0, 1), "uint8"), ((-1, 1), "int64"), ((0, 4095), "uint8")],
)
def test_range_of_samples_is_not_applied_to_8_bit_reference(value_range, dtype):
    samples = np.interp(PIXELS, (0, 255), value_range)
    actual = compare(samples, PIXELS.astype(dtype), PixelFeatures(), value_range=value_range)
    assert actual["fd_pixels_12"] == pytest.approx(0, abs=1e-6)


def test_range_is_not_applied_to_built_in_set():
    np.testing.assert_equal(get_pixels("digits", (0, 16)), get_pixels("digits"))


def test_feature_network_validates_images():
    network = PixelFeatures()
    (features,) = network.features(12, PIXELS.astype("int64").__getitem__)
    np.testing.assert_equal(features, PIXELS.reshape(12, 4))
    with pytest.raises(DataError, match="integers from 0 to 255"):
        list(network.features(12, (PIXELS / 255).__getitem__))


def test_sample_count_is_limited():
    with pytest.raises(ConfigError, match="at most 10,000,000"):
        open_sampler(None, 10**13, 0, None)


@pytest.mark.parametrize(
    "keys",
    [
        ("mean", "cov"),
        ("Mean", "Covariance"),
        ("m", "s"),
        ("mu_real", "sigma_real"),
        ("mu", "sigma", "mu_s", "sigma_s"),
    ],
)
def test_statistics_key_names(keys):
    arrays = [np.zeros(2), np.eye(2), np.ones(2), 9 * np.eye(2)]
    np.savez("a.npz", **dict(zip(keys, arrays, strict=False)))
    np.savez("b.npz", mu=[3, 4], sigma=4 * np.eye(2))
    assert compare("a.npz", "b.npz")["fd"] == pytest.approx(3**2 + 4**2 + 2 * (2 - 1) ** 2)


def test_image_file_with_mean_is_not_statistics():
    np.savez("a.npz", images=PIXELS, mean=[0.5], s=[0.2])
    np.testing.assert_equal(get_pixels("a.npz"), PIXELS)


def test_several_statistics_pairs_are_ambiguous():
    np.savez("a.npz", mu1=[0], sigma1=[[1]], mu2=[0], sigma2=[[1]])
    with pytest.raises(DataError, match="one pair"):
        compare("a.npz", "a.npz")


@pytest.mark.parametrize(
    ("max_value", "dtypes"), [(255, INTEGER_DTYPES), (5, INTEGER_DTYPES), (1, ["uint8", "bool"])]
)
def test_fidelity_is_independent_of_dtype(max_value, dtypes):
    first, second = np.random.default_rng(0).integers(0, max_value + 1, (2, 161, 161))
    second[:100] = first[:100]
    data_range = 1 if max_value == 1 else 255
    floats = first / data_range, second / data_range
    options = {"data_range": 1, "gaussian_weights": True, "use_sample_covariance": False}
    expected = [
        skimage_metrics.peak_signal_noise_ratio(*floats, data_range=1),
        skimage_metrics.structural_similarity(*floats, **options),
        ms_ssim(*floats),
    ]
    for dtype in dtypes:
        images = first.astype(dtype), second.astype(dtype)
        assert [metric(*images) for metric in (psnr, ssim, ms_ssim)] == pytest.approx(expected)
    with pytest.raises(DataError, match="integers from 0 to 255"):
        psnr(first * 256, second)
