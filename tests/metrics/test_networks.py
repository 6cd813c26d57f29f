"""The Inception graph and its resize, and reading and downloading weights."""

import collections
import dataclasses
import functools
import http.server
import pickle
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy
from keras import ops

from kzoo.core.errors import WeightsError
from kzoo.io.downloads import PretrainedWeights, compute_file_hash
from kzoo.io.torch_weights import read_state_dict
from kzoo.metrics import feature_network, inception, networks
from tests.metrics import inception_case
from tests.parity import relative_error


def test_inception_matches_torch_fidelity_under_any_policy(monkeypatch):
    safetensors.numpy.save_file(inception_case.make_weights(), "copy.bin")
    weights = PretrainedWeights("seeded.safetensors", compute_file_hash(Path("copy.bin")), ())
    monkeypatch.setitem(networks.WEIGHTS, "tv_in1k", weights)
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        network, images = feature_network("copy.bin"), inception_case.make_images()
        network.batch_size = 4  # the smallest that uses every convolution algorithm
        (features,) = network.features(3, images.__getitem__)
    finally:
        keras.config.set_dtype_policy("float32")
    expected = np.load(inception_case.REFERENCE_PATH)
    assert network.protocol["network"] == "tv_in1k"
    assert relative_error(features, expected["features"]) < 1e-5
    assert relative_error(features @ network.classifier, expected["logits"]) < 1e-5


def test_average_pool_excludes_padding():
    pooled = inception._apply_average_pool(
        ops.reshape(ops.arange(9, dtype="float32"), (1, 3, 3, 1))
    )
    np.testing.assert_allclose(ops.convert_to_numpy(pooled).ravel(), np.arange(2, 6.5, 0.5))


@pytest.mark.once
@pytest.mark.parametrize("size", [(1, 1), (32, 32), (299, 299), (7, 1000), (641, 480)])
def test_resize_matches_tensorflow_1(size):
    import tensorflow as tf

    row = networks.resize_tf1_bilinear(np.array([[[0], [100]]], "uint8"), 1, 4)
    assert row.ravel().tolist() == [0, 50, 100, 100]
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), "uint8")
    expected = tf.compat.v1.image.resize_bilinear(image[None], (299, 299))[0]
    np.testing.assert_allclose(networks.resize_tf1_bilinear(image, 299, 299), expected, atol=1e-3)


@pytest.mark.once
@pytest.mark.parametrize("zipped", [True, False])
class TestTorchFiles:
    def test_state_dict_round_trip(self, zipped):
        import torch

        layers = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3))
        base = torch.arange(24.0).reshape(4, 6)
        state = layers.state_dict()
        state |= {"view": base[1:, ::2].T, "same storage": base, "half": base.half()}
        state |= {"parameter": layers[0].weight, "empty": torch.zeros(0, 3)}
        torch.save(state, "weights.pth", _use_new_zipfile_serialization=zipped)
        actual = read_state_dict(Path("weights.pth"))
        assert list(actual) == list(state)
        for name, tensor in state.items():
            np.testing.assert_array_equal(actual[name], tensor.detach().numpy(), strict=True)

        Path("truncated.pth").write_bytes(Path("weights.pth").read_bytes()[:-9])
        with pytest.raises(WeightsError, match=r"truncated\.pth"):
            read_state_dict(Path("truncated.pth"))

    def test_pickled_code_is_not_executed(self, zipped):
        import torch

        class Marker:
            def __reduce__(self):
                return open, ("ran", "w")

        state = collections.OrderedDict(weight=Marker())
        torch.save(state, "weights.pth", _use_new_zipfile_serialization=zipped)
        Path("bare.pth").write_bytes(pickle.dumps(state))
        for name in ("weights.pth", "bare.pth"):
            with pytest.raises(WeightsError, match="not plain weights"):
                read_state_dict(Path(name))
        assert not Path("ran").exists()


@pytest.mark.once
class TestDownloads:
    @pytest.fixture
    def address(self, tmp_path):
        Path("valid").write_bytes(b"the weights")
        Path("invalid").write_bytes(b"other weights")
        files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
        with http.server.HTTPServer(("127.0.0.1", 0), files) as server:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            yield f"http://127.0.0.1:{server.server_port}"
            server.shutdown()

    def test_download_tries_mirrors_and_is_cached(self, address):
        urls = tuple(f"{address}/{name}" for name in ("missing", "invalid", "valid"))
        weights = PretrainedWeights("a.pth", compute_file_hash(Path("valid")), urls)
        weights.fetch("--network").write_bytes(b"corrupt cache file")
        assert weights.fetch("--network").read_bytes() == b"the weights"
        Path("valid").unlink()
        assert weights.fetch("--network").read_bytes() == b"the weights"

    @pytest.mark.parametrize("name", ["missing", "invalid"])
    def test_failed_download_has_no_fallback_weights(self, address, monkeypatch, name):
        standard = dataclasses.replace(networks.WEIGHTS["inception"], urls=(f"{address}/{name}",))
        monkeypatch.setitem(networks.WEIGHTS, "inception", standard)
        with pytest.raises(WeightsError, match=f"{address}/{name} .* pass the file as `network`"):
            feature_network()
        with pytest.raises(WeightsError, match="not a valid copy"):
            feature_network("invalid")
        assert not list(Path().rglob("*.pth"))
