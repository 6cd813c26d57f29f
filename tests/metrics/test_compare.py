"""Computing named metrics from images, with a small feature network."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from kzoo.cli import main
from kzoo.core.errors import DataError
from kzoo.metrics import KerasFeatures, Statistics, compare, networks, statistics_of
from tests.metrics.test_formulas import compute_frechet_by_svd
from tests.toys import build_feature_model

SHAPE = (8, 8, 3)


def make_images(count, seed=0, shape=SHAPE):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), "uint8")


def write_directory(name, images):
    Path(name).mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{name}/{index:03}.png")


@pytest.fixture(scope="module")
def network():
    return KerasFeatures(build_feature_model(SHAPE))


def test_metric_names_record_and_values(network):
    a, b = make_images(1000), make_images(70, 1) // 2
    actual = compare(a, b, network)
    metric_names = ["fd", "kid", "kid_std", "precision", "recall"]
    assert list(actual) == [f"{name}_tiny_1k" for name in metric_names]
    assert actual.record["protocol"]["resize"] == "TF1 bilinear to 8x8"
    assert [actual.record[operand]["count"] for operand in ("samples", "reference")] == [1000, 70]
    x, y = (build_feature_model(SHAPE).predict(z.astype("float32"), verbose=0) for z in (a, b))
    expected = compute_frechet_by_svd(x.astype("float64"), y.astype("float64"))
    assert actual["fd_tiny_1k"] == pytest.approx(expected, rel=1e-4)


def test_features_are_independent_of_value_range(network):
    x = make_images(16)
    expected = statistics_of(x, network).features
    for values, value_range in ((x / 255, (0, 1)), (x / 127.5 - 1, (-1, 1)), (x * 1.0, (0, 255))):
        np.testing.assert_equal(
            statistics_of(values, network, value_range=value_range).features, expected
        )


@pytest.mark.once
class TestBackendIndependent:
    @pytest.mark.parametrize(
        ("values", "value_range", "message"),
        [
            (make_images(9) / 255, None, "`value_range` is required"),
            (make_images(9) / 127.5 - 1, (0, 1), "must match the stated range"),
            (make_images(9) / 255, (-1, 1), "must match the stated range"),
            (make_images(9) / 255, (0, 255), "must match the stated range"),
            (make_images(9) * np.nan, (0, 255), "must match the stated range"),
            (make_images(9).transpose(0, 3, 1, 2), None, "channels come first"),
            (make_images(1), None, "at least 2"),
        ],
    )
    def test_invalid_images_are_rejected(self, network, values, value_range, message):
        with pytest.raises(DataError, match=message):
            statistics_of(values, network, value_range=value_range)

    def test_statistics_are_independent_of_batch_size(self, network, monkeypatch):
        expected = statistics_of(make_images(21), network, kept=5)
        monkeypatch.setattr(network, "batch_size", 4)
        actual = statistics_of(make_images(21), network, kept=5)
        assert (actual.count, actual.features.shape) == (21, (5, 6))
        np.testing.assert_allclose(actual.features, expected.features, atol=1e-6)
        np.testing.assert_allclose(
            actual.gaussian.covariance, expected.gaussian.covariance, atol=1e-6
        )

    def test_memory_does_not_grow_with_the_count(self):
        wide = KerasFeatures(build_feature_model((1, 1, 1), 512))
        wide.batch_size = 256

        def measure_peak_memory(count):
            x = make_images(count, shape=(1, 1, 1))
            tracemalloc.start()
            statistics_of(x, wide, kept=100)
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return peak_bytes

        assert measure_peak_memory(6_000) < 1.2 * measure_peak_memory(1_200)

    def test_distance_increases_with_blur(self, network):
        real = make_images(300)
        blurred = (ndimage.gaussian_filter(real, (0, s, s, 0)) for s in (0, 0.5, 1, 2))
        distances = [compare(x, real, network)["fd_tiny_300"] for x in blurred]
        assert distances[0] < 1e-6
        assert distances == sorted(set(distances))

    def test_small_set_warns(self, network):
        with pytest.warns(UserWarning, match="too few"):
            assert compare(make_images(3), make_images(30), network).keys() >= {"kid_tiny_3"}

    def test_reference_cache_hits_and_invalidation(self, network, monkeypatch):
        write_directory("real", make_images(20))
        samples, resize_calls = statistics_of(make_images(20, 1), network), []
        resize = networks.resize_tf1_bilinear
        monkeypatch.setattr(
            networks, "resize_tf1_bilinear", lambda *args: resize_calls.append(1) or resize(*args)
        )

        def compare_and_detect_miss(network=network):
            resize_calls.clear()
            return compare(samples, "real", network), len(resize_calls) > 20

        first, first_is_computed = compare_and_detect_miss()
        second, second_is_computed = compare_and_detect_miss()
        assert (first, first_is_computed, second_is_computed) == (second, True, False)
        Image.fromarray(make_images(1, 2)[0]).save("real/007.png")
        assert compare_and_detect_miss()[1]
        for path in Path("cache").rglob("*.npz"):
            path.write_bytes(path.read_bytes()[:200])
        assert compare_and_detect_miss()[1]
        assert compare_and_detect_miss(
            KerasFeatures(build_feature_model(SHAPE, activation="relu"))
        )[1]

    def test_mismatched_protocols_are_rejected(self, network):
        statistics = statistics_of(make_images(20), network)
        statistics.save("saved.npz")
        with pytest.raises(DataError, match="scaling is from 0 to 255 for an array, and from -1"):
            compare(
                "saved.npz",
                make_images(20),
                KerasFeatures(build_feature_model(SHAPE), None, (-1, 1)),
            )

        saved = np.load("saved.npz")
        np.savez("foreign.npz", mu=saved["mu"], sigma=saved["sigma"])
        with pytest.raises(DataError, match=r"foreign\.npz does not record"):
            compare(statistics, "foreign.npz")
        actual = compare(statistics, "foreign.npz", assume_protocol=True)
        assert actual == {"fd_tiny_20": pytest.approx(0, abs=1e-9)}
        assert actual.record["protocol_assumed"]
        assert list(compare("foreign.npz", "foreign.npz")) == ["fd"]

    def test_only_standard_network_is_named_fid(self, network):
        statistics = statistics_of(make_images(20), network)
        standard = Statistics(statistics.gaussian, "x", 50_000, {"network": "inception"}, (9, 1))
        assert list(compare(standard, standard)) == ["fid_50k", "is_50k", "is_std_50k"]
        assert KerasFeatures(build_feature_model(SHAPE), "inception").name == "inception_custom"

    def test_fid_command(self, network, capsys):
        build_feature_model(SHAPE).save("tiny.keras")
        mixed = [*make_images(10), *make_images(10, shape=(5, 11, 3))]
        write_directory("a/any/depth", mixed)
        write_directory("b/train", make_images(30, 1))
        write_directory("b/test", make_images(9, 2))
        np.save("b.npy", make_images(30, 1) / 255)

        def run_command(command):
            assert main(["fid", *command.split(), "--json", "--network", "tiny.keras"]) == 0
            return json.loads(capsys.readouterr().out)

        report = run_command("a b --out a.npz")
        assert report["scores"] == pytest.approx(compare("a", make_images(30, 1), network))
        assert report["reference"]["source"].endswith("b, train split")
        assert run_command("a.npz b.npy --range 0 1")["scores"] == pytest.approx(report["scores"])

        Path("a/truncated.png").write_bytes(Path("b/test/000.png").read_bytes()[:60])
        for command, message in [
            ("a b", "truncated.png"),
            ("a missing", "no such file"),
            ("a b --out a.npz", "already exists"),
            ("a", "second set"),
        ]:
            assert main(["fid", *command.split(), "--network", "tiny.keras"]) == 1
            assert message in capsys.readouterr().err
