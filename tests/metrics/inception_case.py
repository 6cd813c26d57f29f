"""Seeded weights and images for the Inception graph.

`inception.npz` contains each weight's shape, and the features and logits that torch-fidelity 0.4.0
computes from these weights and images.
"""

import json
import zlib
from pathlib import Path

import numpy as np

REFERENCE_PATH = Path(__file__).with_name("inception.npz")


def make_weights(shapes=None):
    shapes = shapes or json.loads(str(np.load(REFERENCE_PATH)["shapes"]))
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        if len(shape) > 1:
            value = noise * np.sqrt(6 / np.prod(shape[1:]))
        else:
            value = 0.2 * noise + name.endswith(("bn.weight", "running_var"))
        weights[name] = value.astype("float32")
    return weights


def make_images():
    rng = np.random.RandomState(0)
    sizes = [(32, 32), (5, 9), (417, 310)]
    return [rng.randint(0, 256, (*size, 3), "uint8") for size in sizes]
