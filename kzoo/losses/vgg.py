"""The published ImageNet weights of VGG (Simonyan and Zisserman, 2015)."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kzoo.core.errors import WeightsError
from kzoo.io.downloads import PretrainedWeights

_VGG19_FILE = "vgg19_weights_tf_dim_ordering_tf_kernels_notop.h5"
_VGG16_PATH = "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f/model.safetensors"


@dataclasses.dataclass(frozen=True)
class VGGSpec:
    """A weights file, and the input normalization of its training: `(pixels - mean) / std`."""

    file: PretrainedWeights
    depths: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool

    def list_layer_names(self) -> list[str]:
        blocks = enumerate(self.depths, 1)
        return [f"block{block}_conv{i + 1}" for block, depth in blocks for i in range(depth)]


NETWORKS = {
    "vgg19": VGGSpec(
        PretrainedWeights(
            _VGG19_FILE,
            "md5:253f8cb515780f3b799900260a226db6",  # the only hash that Keras publishes
            (f"https://storage.googleapis.com/tensorflow/keras-applications/vgg19/{_VGG19_FILE}",),
        ),
        depths=(2, 2, 4, 4, 4),
        mean=(123.68 / 255, 116.779 / 255, 103.939 / 255),
        std=(1 / 255,) * 3,
        bgr=True,
    ),
    "vgg16": VGGSpec(
        PretrainedWeights(
            "vgg16.tv_in1k.safetensors",
            "57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
            (f"https://huggingface.co/timm/vgg16.tv_in1k/resolve/{_VGG16_PATH}",),
        ),
        depths=(2, 2, 3, 3, 3),
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        bgr=False,
    ),
}

Weights = Mapping[str, np.ndarray]
"""Arrays in Keras' layout, by Keras name: `block1_conv1/kernel`, `block1_conv1/bias`, and so on."""


def load_weights(network: str, path: Path | None, option: str) -> Weights:
    """Reads the copy at `path`, or downloads the file. `option` names `path` in error messages."""
    file = NETWORKS[network].file
    if path is not None and not file.matches(path):
        raise WeightsError(f"{option} is {path}, which is not a valid copy of {file.urls[0]}")
    return _read_arrays(network, path or file.fetch(option))


@functools.lru_cache(1)
def _read_arrays(network: str, path: Path) -> Weights:
    spec = NETWORKS[network]
    stored = spec.file.read(path, prefix="" if network == "vgg19" else "features.")
    weights: dict[str, np.ndarray] = {}
    for index, name in enumerate(spec.list_layer_names()):
        if network == "vgg19":
            kernel, bias = stored[f"{name}/0"], stored[f"{name}/1"]
        else:
            pool_count = int(name.removeprefix("block")[0]) - 1
            module = f"features.{2 * index + pool_count}"  # torchvision numbers ReLUs and pools too
            kernel = stored[f"{module}.weight"].transpose(2, 3, 1, 0).copy()
            bias = stored[f"{module}.bias"]
        weights |= {f"{name}/kernel": kernel, f"{name}/bias": bias}
    return weights
