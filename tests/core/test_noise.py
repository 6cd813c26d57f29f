import numpy as np
import pytest
from keras import ops
from scipy import stats

from kzoo.core.compilation import compile_function
from kzoo.core.noise import Noise, make_seed_key


def make_noise(seed=0, examples=range(64)):
    return Noise.of(ops.array(make_seed_key(seed)), ops.array(list(examples), "int32"))


def sample_normal(stream, name="x", size=2000):
    return ops.convert_to_numpy(stream.normal(name, (size,)))


def test_samples_match_expected_distributions():
    assert stats.kstest(sample_normal(make_noise()).ravel(), "norm").pvalue > 0.01
    integers = ops.convert_to_numpy(make_noise(examples=range(6000)).integers("t", 6))
    assert stats.chisquare(np.bincount(integers, minlength=6)).pvalue > 0.01


def test_seeds_steps_names_examples_and_pixels_are_independent():
    base = sample_normal(make_noise())
    neighbors = [
        sample_normal(make_noise(seed=1)),
        sample_normal(make_noise().fold(0)),
        sample_normal(make_noise(), "y"),
        np.roll(base, 1, axis=0),
        np.roll(base, 1, axis=1),
    ]
    steps = [sample_normal(make_noise().fold(a).fold(b)) for a, b in [(0, 1), (1, 0), (1, 1)]]
    rows = np.stack([base, *neighbors, *steps]).reshape(9, -1)
    for values in (rows, np.abs(rows)):
        assert np.abs(np.corrcoef(values) - np.eye(9)).max() < 4.5 / np.sqrt(rows.shape[1])


def test_example_noise_is_independent_of_batch():
    np.testing.assert_array_equal(
        sample_normal(make_noise(examples=[5, 9])), sample_normal(make_noise())[[5, 9]]
    )


def test_every_backend_computes_the_hash_in_exact_32_bit_arithmetic():
    def hash_word(x, salt):
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32 ^ salt
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    golden, keys = 0x9E3779B9, make_seed_key(7).view("uint32").tolist()
    for label in (3, 2**31 - 1):
        keys = [hash_word((key + label * golden) % 2**32, golden) for key in keys]
    fold = compile_function(lambda label: make_noise(7, [3]).fold(label).keys)
    actual = ops.convert_to_numpy(fold(ops.array(2**31 - 1, "int32")))
    assert actual.view("uint32").tolist() == [keys]


def test_dropout_is_unbiased_and_independent():
    def apply_dropout(x):
        return Noise.of(ops.array(make_seed_key(0)), ops.arange(4, dtype="int32")).dropout(
            "a", x, 0.2
        )

    y = ops.convert_to_numpy(compile_function(apply_dropout)(ops.ones((4 * 500, 200))))
    assert set(np.unique(y)) == {0, 1.25}
    assert stats.binomtest(int((y == 0).sum()), y.size, 0.2).pvalue > 1e-3
    z = (y.reshape(4, 500, 200) - 1) / 0.5
    for axis in range(3):
        assert abs(np.mean(z * np.roll(z, 1, axis))) < 4 / np.sqrt(z.size)
    assert np.std((y == 0).sum(1)) == pytest.approx(np.sqrt(200 * 0.2 * 0.8), rel=0.1)
